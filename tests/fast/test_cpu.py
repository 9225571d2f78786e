"""The faster operators for a CPU give what torch's own give, on any processor."""

import copy
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import transformers
from support import gradients, tiny_model, toy_rows
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from twins import ROWS, assert_same_step, padded, twins

from mlm_collator import fast_model
from mlm_collator.fast.cpu import attention, dropout, operators, processor, products
from mlm_collator.fast.loss import cross_entropy

ZEN = {"cpu_name": "AMD EPYC", "avx512_f": True, "avx512_bf16": True}
# transformers 4 adds a mask of floats to attention's scores, and that is left to torch.
ATTENDED = toy_rows(4, 30, 30) if transformers.__version__ < "5" else ROWS
pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="they replace MKL's")


@pytest.fixture(autouse=True)
def _on_amd_at_any_size(monkeypatch):
    monkeypatch.setattr(processor, "_features", lambda: ZEN)
    monkeypatch.setattr(products, "_LEAST_WORK", 1)
    monkeypatch.setattr(operators, "_FEWEST_STATES", 1)
    monkeypatch.setattr(dropout, "_FEWEST_VALUES", 1)


@contextmanager
def counting():
    calls = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            is_empty = torch.is_tensor(result) and not result.numel()
            calls[operator.overloadpacket.__name__] += not is_empty
            return result

    with Counting():
        yield calls


def operators_of(model, batch):
    model(**batch)  # with the checks
    with counting() as calls:
        model(**batch).loss.backward()
    return calls


@pytest.mark.parametrize("family", ["bert", "modernbert", "esm", "deberta-v2"])
@pytest.mark.parametrize("rows", [toy_rows(4, 30, 30), toy_rows(20, 3, 90)], ids=["full", "padded"])
def test_a_fast_model_multiplies_by_onednn_and_gives_the_plain_step(monkeypatch, family, rows):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_: 15)
    fast, ordinary = twins(family)
    assert_same_step(fast, ordinary, padded(rows))
    if family == "modernbert" and transformers.__version__ < "5":
        pytest.skip("its compiled methods count as the user's code, which gets torch's operators")
    calls = operators_of(fast, padded(rows))
    assert calls["convolution"] > 12
    assert calls["addmm"] + calls["mm"] <= (family == "esm")  # for its table of rotations


@pytest.mark.parametrize(
    ("features", "draws_cheaply"),
    [({}, False), (ZEN | {"cpu_name": "Intel Xeon"}, False), ({"cpu_name": "AMD Ryzen 7"}, True)],
)
def test_another_processor_gets_only_what_it_gains_from(monkeypatch, features, draws_cheaply):
    monkeypatch.setattr(processor, "_features", lambda: features)
    calls = operators_of(fast_model(tiny_model(dropout=0.1)), padded())
    assert (calls["convolution"], calls["randint"] > 0) == (0, draws_cheaply)


def test_many_unlikely_tokens_count_in_the_loss():
    """Each of them is too small to change a running sum of float32 probabilities."""
    hidden, weight, bias = torch.ones(32, 1), torch.zeros(250_000, 1), torch.zeros(250_000)
    bias[0] = 18
    labels = torch.zeros(32, dtype=torch.long)
    scores = cross_entropy.score_in_chunks(hidden, weight, bias, labels, 0, guess=False)
    exact = F.cross_entropy(bias.double(), labels[0]).item()
    assert scores.losses.tolist() == pytest.approx([exact] * 32, abs=2e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_the_output_layers_gradient_is_summed_in_blocks_of_ids(monkeypatch, dtype, tolerance):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_: 15)
    torch.manual_seed(0)
    hidden, labels = torch.randn(40, 64).to(dtype), torch.randint(20_000, (40,))
    weight, bias = torch.randn(20_000, 64).div(8).requires_grad_(), torch.zeros(20_000)
    with counting() as calls:
        scores = cross_entropy.score_in_chunks(hidden, weight, bias, labels, 0, guess=False)
    plain = F.cross_entropy(F.linear(hidden.float(), weight), labels, reduction="sum")
    (found,), (expected,) = (torch.autograd.grad(each, weight) for each in (scores.total, plain))
    assert (found - expected).norm() < tolerance * expected.norm()
    chunks, blocks = 3, 3
    assert calls["convolution"] + calls["addmm"] + calls["mm"] == chunks * (1 + blocks)


def test_a_second_derivative_and_a_second_backward_pass_are_the_plain_ones():
    results = []
    for model in twins(attention="eager"):
        loss, weights = model(**padded()).loss, list(model.parameters())
        first, again = (torch.autograd.grad(2 * loss, weights, retain_graph=True) for _ in "ab")
        slopes = torch.autograd.grad(loss, weights, create_graph=True)
        results.append(
            (first, again, gradients(model, sum(each.square().sum() for each in slopes)))
        )
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3)


def test_an_adapter_learns_the_same():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    ordinary = peft.get_peft_model(twins()[1], config)
    assert_same_step(fast_model(copy.deepcopy(ordinary)), ordinary, padded())


def by_transformers(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def by_hand(model, reentrant):
    layer = model.bert.encoder.layer[0].output
    forward = layer.forward
    layer.forward = lambda *args: checkpoint(forward, *args, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recompute", [by_transformers, by_hand])
def test_they_step_aside_for_a_layer_that_is_computed_again(monkeypatch, recompute, reentrant):
    def step():
        model = fast_model(tiny_model(dropout=0.3))
        recompute(model, reentrant)
        return gradients(model, model(**padded()).loss)

    found = step()
    monkeypatch.setattr(processor, "_features", dict)
    torch.testing.assert_close(found, step())


@pytest.mark.parametrize("probability", [0.1, 0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(probability, dtype):
    torch.manual_seed(0)
    ones = torch.ones(1001, 3999, dtype=dtype)
    kept, other = (dropout.dropout(ones, probability) for _ in "ab")
    is_dropped = (kept == 0).flatten()
    assert is_dropped.float().mean() == pytest.approx(probability, abs=1e-3)
    for neighbour in (is_dropped.roll(1), is_dropped.roll(4), (other == 0).flatten()):
        assert (is_dropped & neighbour).float().mean() == pytest.approx(probability**2, abs=1e-3)
    assert float(kept.max()) == pytest.approx(float(F.dropout(ones, probability).max()), rel=1e-4)
    torch.manual_seed(0)
    assert dropout.dropout(ones, probability).equal(kept)


def test_a_model_with_dropout_draws_no_float_and_only_in_training():
    model = fast_model(tiny_model(dropout=0.1), keep_logits=True)
    calls = operators_of(model, padded(ATTENDED))
    assert (calls["bernoulli_"], calls["randint"] > 4) == (0, True)
    assert operators_of(model.eval(), padded())["randint"] == 0


@pytest.mark.parametrize("is_masked", [False, True])
def test_attention_is_torchs_even_for_a_query_that_sees_nothing(is_masked):
    torch.manual_seed(0)
    tensors = [torch.randn(2, 3, 9, 4, requires_grad=True) for _ in "qkv"]
    mask = (
        (torch.rand(2, 1, 9, 9) < 0.5).index_fill(2, torch.tensor(4), False) if is_masked else None
    )
    outputs = (
        attention.attend(*tensors, mask, 0.0, 0.3),
        F.scaled_dot_product_attention(*tensors, mask, scale=0.3),
    )
    torch.testing.assert_close(
        *[(each, torch.autograd.grad(each.square().sum(), tensors)) for each in outputs]
    )


def test_in_bfloat16_the_step_is_as_near_to_float32_as_the_plain_one():
    def step(model, enabled):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled), counting() as calls:
            loss = model(**padded(ATTENDED)).loss
        return torch.cat([each.flatten() for each in gradients(model, loss).values()]), calls

    fast, ordinary = twins()
    fast(**padded(ATTENDED))
    (exact, _), (rounded, _), (found, calls) = (
        step(ordinary, False),
        step(ordinary, True),
        step(fast, True),
    )
    assert (found - exact).norm() < 1.5 * (rounded - exact).norm()
    assert calls["_softmax"] >= 2
