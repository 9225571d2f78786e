"""The attention kernels and the chunked cross-entropy, against their plain definitions."""

import datasets
import numpy as np
import pytest
import stand_ins
import torch
from stand_ins import by_definition
from support import gpu_test, gradients, rows_through, toy_rows
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from twins import ROWS, assert_same_step, needs_transformers_5, padded, savings_of, twins

from mlm_collator import pack_dataset
from mlm_collator.fast.attention import compiled
from mlm_collator.fast.attention.kernels import (
    AttentionOptions,
    FlashAttention,
    GroupedAttention,
    PaddedAttention,
)
from mlm_collator.fast.loss import cross_entropy as chunked

SIZES, CPU = np.array([70, 40, 17, 16, 9, 9, 2, 1]), torch.device("cpu")
BOUNDS = torch.tensor([0, *SIZES.cumsum()])


def opaque(*arguments):
    return compiled.attend(GroupedAttention(SIZES, CPU), *arguments)


def random_inputs(key_heads=4):
    torch.manual_seed(0)
    shapes = [(SIZES.sum(), heads, 8) for heads in (4, key_heads, key_heads)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("half_window", [None, 3])
@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize(
    "attend", [GroupedAttention(SIZES, CPU), PaddedAttention(SIZES, CPU), opaque]
)
def test_attention_stays_within_sequences(half_window, key_heads, attend):
    inputs = random_inputs(key_heads)
    outputs = (
        attend(*inputs, AttentionOptions(0.3, 0.0, half_window)),
        by_definition(*inputs, BOUNDS, 0.3, half_window),
    )
    torch.testing.assert_close(
        *[(y, torch.autograd.grad(y.square().sum(), inputs)) for y in outputs]
    )


def test_the_opaque_backward_pass_drops_the_weights_that_the_forward_pass_dropped():
    def attend(*inputs):
        torch.manual_seed(1)
        return opaque(*inputs, AttentionOptions(None, 0.5, None))

    inputs = random_inputs()
    assert not torch.allclose(attend(*inputs), by_definition(*inputs, BOUNDS))
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


def test_one_long_sequence_does_not_multiply_the_padding():
    sizes = np.array([500] + [12] * 300)
    rows, _, width, _ = PaddedAttention(sizes, CPU)._allowed.shape
    assert rows * width < 2 * sizes.sum()


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("frozen", [False, True])
def test_chunks_give_the_loss_and_gradients_of_all_the_logits(monkeypatch, smoothing, frozen):
    monkeypatch.setattr(chunked, "chunk_rows", lambda *_: 128)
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
@pytest.mark.parametrize("fault", [None, *stand_ins.FAULTS])
def test_the_flash_operator_is_used_only_if_both_its_passes_agree(monkeypatch, fault):
    """On the CPU, with stand-ins for the operator's two kernels."""
    monkeypatch.setattr(FlashAttention, "devices", ("cpu",))
    (fast, ordinary), batch = twins("modernbert"), padded()
    with stand_ins.flash_kernels(fault) as calls:
        with torch.autocast("cpu", torch.bfloat16):
            losses = [model(**batch).loss for model in (fast, ordinary)]
        torch.testing.assert_close(*losses, atol=0, rtol=0.02)
        found, expected = map(flat_gradients, (fast, ordinary), losses)
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert (batch["attention_mask"].sum() in calls) == (fault is None)
    (savings,) = savings_of(fast)
    assert "no padding" in savings
    assert "logits at targets only" in savings


@pytest.mark.slow
@needs_transformers_5
def test_the_flash_operator_and_the_loss_compile_with_the_model(monkeypatch):
    monkeypatch.setattr(FlashAttention, "devices", ("cpu",))
    graphs, (fast, ordinary) = [], twins(num_hidden_layers=1)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    with stand_ins.flash_kernels():
        with torch.autocast("cpu", torch.bfloat16):
            losses = [m(**padded()).loss for m in (torch.compile(fast, backend=backend), ordinary)]
        found, expected = map(flat_gradients, (fast, ordinary), losses)
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert any("_flash_attention_forward" in graph for graph in graphs)
    assert "_flash_attention_forward" in graphs[0] or torch.__version__ < "2.7"  # which splits it
    assert "log_softmax" in graphs[-1]


def flat_gradients(model, loss):
    return torch.cat([each.flatten() for each in gradients(model, loss).values()])


@needs_transformers_5
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_flash_attention_gets_the_bounds_of_packed_sequences(monkeypatch, weights):
    """On the CPU, with a stand-in for the function that calls flash attention."""
    from transformers import AttentionInterface

    def stand_in(layer, query, key, value, mask, *, scaling, cu_seq_lens_q=None, **_):
        if query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        if cu_seq_lens_q is None:
            allowed = None if mask is None else mask[:, None, None].bool()
            return scaled_dot_product_attention(query, key, value, allowed).transpose(1, 2), None
        assert mask is None
        flat = (each[0].transpose(0, 1) for each in (query, key, value))
        return by_definition(*flat, cu_seq_lens_q, scaling)[None], None

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", stand_in)
    fast, ordinary = (model.to(weights) for model in twins())
    fast.config._attn_implementation = "flash_attention_2"
    packed = padded(pack_dataset(datasets.Dataset.from_list(ROWS), 64)[:])
    with torch.autocast("cpu", torch.bfloat16, enabled=weights == torch.float32):
        losses = fast(**packed).loss, ordinary(**padded()).loss
    found, expected = map(flat_gradients, (fast, ordinary), losses)
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert all("no padding" in savings for savings in savings_of(fast))


@needs_transformers_5
def test_a_device_that_keeps_a_graph_for_each_shape_meets_few_shapes(monkeypatch):
    monkeypatch.setattr("mlm_collator.fast.call.GRAPH_FOR_EACH_SHAPE", ("cpu",))
    fast, ordinary = twins()
    assert_same_step(fast, ordinary, padded())
    first_layer = fast.bert.encoder.layer[0].intermediate.dense
    with rows_through(first_layer, fast.cls.predictions.transform.dense) as seen:
        for seed in range(100):
            fast(**padded(toy_rows(32, 3, 100, seed)))
    flat_lengths, target_counts = set(seen[::2]), set(seen[1::2])
    assert len(flat_lengths) <= 8
    assert len(target_counts) <= 8


@gpu_test
@needs_transformers_5
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_on_a_gpu_the_flash_operator_is_on_and_agrees_with_the_ordinary_path(monkeypatch, family):
    monkeypatch.setattr("mlm_collator.fast.call.LEAST_WORK", 0)
    fast, ordinary = (model.cuda() for model in twins(family, hidden_size=128))
    batch = {name: values.cuda() for name, values in padded().items()}
    assert_same_step(fast, ordinary, batch, atol=1e-3, rtol=1e-2)
    with torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(fast(**padded()).loss, ordinary(**batch).loss, atol=0, rtol=0.03)
    assert "flash attention" in savings_of(fast)[-1]
