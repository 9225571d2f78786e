"""The attention kernels and the chunked cross-entropy, against their plain definitions."""

from unittest.mock import Mock

import flash_operator
import numpy as np
import pytest
import torch
from flash_operator import by_definition
from support import gradients, rows_through, toy_rows
from torch.nn.functional import cross_entropy
from twins import assert_same_step, needs_transformers_5, padded, savings_of, twins

from mlm_collator.fast import call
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
@pytest.mark.parametrize("fault", [None, *flash_operator.FAULTS])
def test_the_flash_operator_is_used_only_if_both_its_passes_agree(monkeypatch, fault):
    """On the CPU, with stand-ins for the operator's two kernels."""
    monkeypatch.setattr(FlashAttention, "devices", ("cpu",))
    (fast, ordinary), batch = twins("modernbert"), padded()
    with flash_operator.flash_kernels(fault) as calls:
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
    with flash_operator.flash_kernels():
        with torch.autocast("cpu", torch.bfloat16):
            losses = [m(**padded()).loss for m in (torch.compile(fast, backend=backend), ordinary)]
        found, expected = map(flat_gradients, (fast, ordinary), losses)
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert any("_flash_attention_forward" in graph for graph in graphs)
    assert "_flash_attention_forward" in graphs[0] or torch.__version__ < "2.7"  # which splits it
    assert "exp_" in graphs[-1]  # the softmax of a chunk


def flat_gradients(model, loss):
    return torch.cat([each.flatten() for each in gradients(model, loss).values()])


@pytest.mark.parametrize("in_chunks", [False, True])
def test_a_compiled_loss_meets_few_shapes(monkeypatch, in_chunks):
    monkeypatch.setattr("mlm_collator.fast.call.GRAPH_FOR_EACH_SHAPE", ("cpu",))
    monkeypatch.setattr(call.Call, "_chunks_pay", lambda *_: in_chunks)
    name = "score_in_chunks" if in_chunks else "score_logits"
    monkeypatch.setattr(call, name, scorer := Mock(wraps=getattr(call, name)))
    fast, ordinary = twins(num_hidden_layers=1)
    assert_same_step(fast, ordinary, padded())
    scorer.reset_mock()
    batches = [padded(toy_rows(32, 3, 120, seed)) for seed in range(60)]
    for batch in batches:
        fast(**batch)
    assert len({int((batch["labels"] != -100).sum()) for batch in batches}) > 30
    assert len({each.kwargs["labels"].shape for each in scorer.call_args_list}) <= 8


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
