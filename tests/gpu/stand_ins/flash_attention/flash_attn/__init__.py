"""The functions of `flash_attn` that transformers calls, in plain torch, and as strict."""

import torch
from flash_operator import by_definition

__version__ = "2.8.3"


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
):  # fmt: skip
    if not q.is_cuda or {q.dtype, k.dtype, v.dtype} not in ({torch.float16}, {torch.bfloat16}):
        raise RuntimeError("FlashAttention only supports fp16 and bf16 tensors on CUDA")
    if causal or cu_seqlens_q.dtype != torch.int32 or q.shape[0] != k.shape[0]:
        raise NotImplementedError("The stand-in has only an encoder's self-attention")
    q[cu_seqlens_q[-1:].long() - 1]  # a bound beyond the tokens spoils the device
    half_window = None if window_size[0] < 0 else window_size[0]
    with torch.autocast("cuda", enabled=False):
        tensors = (each.float() for each in (q, k, v))
        return by_definition(*tensors, cu_seqlens_q, softmax_scale, half_window, dropout_p).to(q)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    rows, length = q.shape[:2]
    bounds = length * torch.arange(rows + 1, dtype=torch.int32, device=q.device)
    flat = (each.flatten(0, 1) for each in (q, k, v))
    settings = dropout_p, softmax_scale, causal, window_size
    return flash_attn_varlen_func(*flat, bounds, bounds, length, length, *settings).view(q.shape)


def flash_attn_with_kvcache(q, k_cache, v_cache):
    raise NotImplementedError("An encoder has no cache")
