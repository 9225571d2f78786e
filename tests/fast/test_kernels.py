"""The attention kernels and the chunked cross-entropy, against their plain definitions."""

import datasets
import numpy as np
import pytest
import torch
from checks import ROWS, assert_same_step, needs_transformers_5, padded, savings_of, twins
from support import gpu_test
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from mlm_collator import pack_dataset
from mlm_collator.fast import attention, attention_op
from mlm_collator.fast import cross_entropy as chunked
from mlm_collator.fast.attention import AttentionOptions, Sequences

SIZES, CPU = np.array([20, 17, 16, 9, 9, 2, 1]), torch.device("cpu")


def by_definition(query, key, value, bounds, scale=None, half_window=None):
    places = torch.arange(len(query))
    numbers = torch.bucketize(places, bounds, right=True)
    allowed = numbers[:, None] == numbers
    if half_window is not None:
        allowed &= (places[:, None] - places).abs() <= half_window
    heads = (each.transpose(0, 1) for each in (query, key, value))
    return scaled_dot_product_attention(*heads, allowed, scale=scale, enable_gqa=True).transpose(
        0, 1
    )


def random_inputs(key_heads=4):
    torch.manual_seed(0)
    shapes = [(SIZES.sum(), heads, 8) for heads in (4, key_heads, key_heads)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("half_window", [None, 3])
@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize(
    ("kernel", "fill"),
    [
        (attention.grouped_sdpa, 1),
        (attention.grouped_sdpa, 0.75),
        (attention.grouped_sdpa, 0),
        (attention_op.attend, 1),
    ],
)
def test_attention_stays_within_sequences_however_they_are_grouped(
    half_window, key_heads, kernel, fill
):
    inputs, sequences = random_inputs(key_heads), Sequences(SIZES, CPU, kernel)
    sequences.groups = list(attention.grouped(SIZES, fill, CPU))
    outputs = (
        kernel(*inputs, sequences, AttentionOptions(0.3, 0.0, half_window)),
        by_definition(*inputs, sequences.cu_seqlens, 0.3, half_window),
    )
    torch.testing.assert_close(
        *[(y, torch.autograd.grad(y.square().sum(), inputs)) for y in outputs]
    )


def test_the_opaque_backward_pass_drops_the_weights_that_the_forward_pass_dropped():
    def attend(*inputs):
        torch.manual_seed(1)
        return attention_op.attend(
            *inputs, Sequences(SIZES, CPU, None), AttentionOptions(None, 0.5, None)
        )

    inputs = random_inputs()
    assert not torch.allclose(
        attend(*inputs), by_definition(*inputs, Sequences(SIZES, CPU, None).cu_seqlens)
    )
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("frozen", [False, True])
def test_chunks_give_the_loss_and_gradients_of_all_the_logits(monkeypatch, smoothing, frozen):
    monkeypatch.setitem(chunked.CHUNK, "cpu", 1)
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(s, dtype=torch.float64) for s in ((300, 8), (50, 8), 50))
    learning = [each.requires_grad_() for each in ([hidden] if frozen else [hidden, weight, bias])]
    labels, logits = torch.randint(50, (300,)), hidden @ weight.T + bias
    with torch.profiler.profile(record_shapes=True) as profile:
        scores = chunked.score_in_chunks(hidden, weight, bias, labels, smoothing, guess=True)
    assert not [event for event in profile.events() if [300, 50] in event.input_shapes]
    expected = cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(
        *[(y, torch.autograd.grad(3 * y, learning)) for y in (scores.total, expected)]
    )
    torch.testing.assert_close(scores.losses, cross_entropy(logits, labels, reduction="none"))
    assert scores.guesses.equal(logits.argmax(1))


@needs_transformers_5
@pytest.mark.parametrize("is_right", [True, False])
def test_the_variable_length_kernel_is_used_only_if_it_agrees(monkeypatch, is_right):
    """On the CPU, with a stand-in for torch's kernel."""
    varlen, calls = pytest.importorskip("torch.nn.attention.varlen"), []

    def stand_in(query, key, value, bounds, _, longest, __, *, scale, window_size):
        calls.append(len(query))
        assert bounds.dtype == torch.int32
        assert longest >= bounds.diff().max()
        half_window = window_size[0] if window_size[0] >= 0 and is_right else None
        return by_definition(query, key, value, bounds, scale, half_window)

    monkeypatch.setattr(varlen, "varlen_attn", stand_in)
    monkeypatch.setattr(attention, "has_varlen_attention", lambda _: True)
    assert_same_step(*twins("modernbert"), padded())
    assert (padded()["attention_mask"].sum() in calls) == is_right


@needs_transformers_5
def test_flash_attention_gets_the_bounds_of_packed_sequences(monkeypatch):
    """On the CPU, with a stand-in for the function that calls flash attention."""
    from transformers import AttentionInterface

    def stand_in(layer, query, key, value, mask, *, scaling, cu_seq_lens_q=None, **_):
        if cu_seq_lens_q is None:
            allowed = None if mask is None else mask[:, None, None].bool()
            return scaled_dot_product_attention(query, key, value, allowed).transpose(1, 2), None
        assert mask is None
        flat = (each[0].transpose(0, 1) for each in (query, key, value))
        return by_definition(*flat, cu_seq_lens_q, scaling)[None], None

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", stand_in)
    fast, ordinary = twins()
    fast.config._attn_implementation = "flash_attention_2"
    packed = padded(pack_dataset(datasets.Dataset.from_list(ROWS), 64)[:])
    assert_same_step(fast, ordinary, packed, padded())
    assert all("no padding" in savings for savings in savings_of(fast))


@gpu_test
@needs_transformers_5
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_on_a_gpu_the_variable_length_kernel_is_on_and_agrees_with_the_ordinary_path(family):
    fast, ordinary = (model.cuda() for model in twins(family, hidden_size=128))
    batch = {name: values.cuda() for name, values in padded().items()}
    assert_same_step(fast, ordinary, batch, atol=1e-3, rtol=1e-2)
    with torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(fast(**padded()).loss, ordinary(**batch).loss, atol=0, rtol=0.03)
    assert "variable-length kernel" in savings_of(fast)[-1]
