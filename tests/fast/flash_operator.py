"""Attention by its definition, and CPU kernels for torch's flash operator that are made of it."""

from contextlib import contextmanager

import torch
from torch.nn.functional import scaled_dot_product_attention

FAULTS = ["raises", "no window", "wrong gradient", "no dropout", "other dropout backward"]


def by_definition(query, key, value, bounds, scale=None, half_window=None, dropout=0.0):
    places = torch.arange(len(query), device=query.device)
    numbers = torch.bucketize(places, bounds, right=True)
    allowed = numbers[:, None] == numbers
    if half_window is not None:
        allowed &= (places[:, None] - places).abs() <= half_window
    heads = (each.transpose(0, 1) for each in (query, key, value))
    output = scaled_dot_product_attention(*heads, allowed, dropout, scale=scale, enable_gqa=True)
    return output.transpose(0, 1)


@contextmanager
def flash_kernels(fault=None):
    """Yields the number of tokens in each forward call. The kernels may have one of `FAULTS`."""
    calls = []

    def attend(tensors, bounds, dropout, seed, scale=None, window_size_left=None, **_):
        half_window = None if fault == "no window" else window_size_left
        with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            torch.manual_seed(seed)
            dropout *= fault != "no dropout"
            return by_definition(*tensors, bounds, scale, half_window, dropout)

    def forward(query, key, value, bounds, _, longest, __, dropout, causal, ___, **options):
        if fault == "raises" or query.dtype.itemsize != 2:
            raise RuntimeError("FlashAttention only supports fp16 and bf16 on Ampere or newer")
        assert bounds.dtype == torch.int32
        assert longest >= bounds.diff().max()
        assert not causal
        calls.append(len(query))
        seed, tensors = torch.randint(2**31, (2,)), [x.float() for x in (query, key, value)]
        output = attend(tensors, bounds, dropout, int(seed[0]), **options).to(query).contiguous()
        return output, torch.empty(query.shape[1::-1]), seed, seed[0].clone(), query.new_empty(0)

    def backward(gradient, query, key, value, _, __, bounds, *others, **options):
        dropout, seed = others[3], int(others[5][0]) + (fault == "other dropout backward")
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [each.float().detach().requires_grad_() for each in (query, key, value)]
            output = attend(leaves, bounds, dropout, seed, **options)
            of_query, *rest = torch.autograd.grad(output, leaves, gradient.float())
        of_query *= 0.9 if fault == "wrong gradient" else 1
        return tuple(each.to(query).contiguous() for each in (of_query, *rest))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls
