"""Each attention kernel and each way to the loss, in each precision, against the plain model."""

import copy
from unittest.mock import Mock

import datasets
import pytest
import torch
import transformers
from card import HALF, HAS_FLASH, assert_as_near_as, on_gpu, step
from local_kernel import use_local_kernel
from support import tiny_model, toy_collator, toy_rows
from twins import needs_transformers_5, savings_of

from mlm_collator import MLM, fast_model, muon_optimizer, pack_dataset
from mlm_collator.fast import call
from mlm_collator.fast.attention import kernels
from mlm_collator.fast.attention.kernels import AttentionOptions, FlashAttention, PaddedAttention
from mlm_collator.fast.checks.verify_attention import LayerCall, check_kernel
from mlm_collator.fast.loss import cross_entropy
from mlm_collator.fast.outputs import relative_error
from mlm_collator.models.scratch import muon

pytestmark = pytest.mark.usefixtures("always_unpads")

ROWS = datasets.Dataset.from_list(toy_rows(12, 3, 60))
COLLATOR = toy_collator().fixed()
KERNELS = [(PaddedAttention, torch.float32), (PaddedAttention, HALF)]
if HAS_FLASH:
    KERNELS += [(FlashAttention, torch.bfloat16), (FlashAttention, torch.float16)]


def gpu_twins(family="bert"):
    """With heads of a usual size, and weights large enough that attention matters."""
    plain = tiny_model(family, hidden_size=64, initializer_range=0.1).cuda()
    return fast_model(copy.deepcopy(plain)), plain


def assert_plain_step(fast, plain, rows, dtype):
    padded = on_gpu(COLLATOR(ROWS[:]))
    exact, rounded = (step(plain, padded, each) for each in (torch.float32, dtype))
    assert_as_near_as(step(fast, COLLATOR(rows[:]), dtype), rounded, exact)


@pytest.mark.parametrize(("kernel", "dtype"), KERNELS)
@pytest.mark.parametrize("half_window", [None, 16])
def test_both_passes_of_a_kernel_agree_with_the_cpu(kernel, dtype, half_window):
    options = AttentionOptions(None, 0.0, half_window)
    layer_call = LayerCall((torch.Size([4, 64]),) * 3, dtype, options)
    assert check_kernel(kernel, layer_call, torch.device("cuda")) is None


@needs_transformers_5
@pytest.mark.parametrize(("kernel", "dtype"), KERNELS)
@pytest.mark.parametrize(
    ("family", "is_packed", "in_chunks"),
    [("bert", False, False), ("modernbert", True, True), ("roberta", True, False)],
)
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_route_gives_the_plain_step(
    monkeypatch, compiler, kernel, dtype, family, is_packed, in_chunks, is_compiled
):
    if kernel is PaddedAttention:
        monkeypatch.setattr(FlashAttention, "devices", ())
    for module in (call, cross_entropy) if in_chunks else ():
        monkeypatch.setattr(module, "chunk_rows", lambda *_: 32)
    monkeypatch.setattr(call, "UnpaddedRow", made := Mock(wraps=call.UnpaddedRow))
    fast, plain = gpu_twins(family)
    fast = torch.compile(fast, backend=compiler) if is_compiled else fast
    assert_plain_step(fast, plain, pack_dataset(ROWS, 128) if is_packed else ROWS, dtype)
    assert made.call_args.args[1].kernel is kernel


@needs_transformers_5
def test_a_kernel_that_differs_is_not_used(monkeypatch):
    sdpa = kernels._sdpa

    def with_a_wrong_gradient(tensors, *others):
        output = sdpa(tensors, *others)
        return output if output.is_cpu else 2 * output - output.detach()

    monkeypatch.setattr(kernels, "_sdpa", with_a_wrong_gradient)
    fast, plain = gpu_twins()
    assert_plain_step(fast, plain, ROWS, torch.float32)
    assert "gradients differ" in savings_of(fast)[0].faults["no padding"]


@pytest.mark.skipif(
    not hasattr(transformers.PreTrainedModel, "kernels_mode"),
    reason="this transformers loads no kernel by default",
)
def test_a_hub_kernel_with_no_backward_pass_is_not_used_in_training(tmp_path):
    fast, plain = gpu_twins()
    use_local_kernel(fast, tmp_path)
    assert fast.eval().train()(**COLLATOR(ROWS[:])).logits is None
    assert_plain_step(fast, plain, ROWS, torch.float32)


def test_a_batch_with_expanded_positions_is_sent():
    batch = dict(COLLATOR(ROWS[:]))
    batch["position_ids"] = torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"])
    found = fast_model(tiny_model().cuda())(**batch).loss
    assert found.item() == pytest.approx(tiny_model()(**batch).loss.item(), rel=1e-4)


def test_masked_tensors_stay_on_their_device():
    ids = torch.randint(4, 100, (4, 50), device="cuda")
    mlm = MLM(padding_token=0, mask_token=1, no_mask_tokens=[], n_tokens=100)
    parts = (*mlm(ids), *toy_collator().torch_mask_tokens(ids))
    assert {part.device for part in parts} == {ids.device}


@pytest.mark.parametrize("scale", [1e-7, 1, 1e5])
def test_muon_iterates_in_half_precision_whatever_the_gradients_size(scale, monkeypatch):
    monkeypatch.setattr(muon.processor, "has_bfloat16", lambda: False)  # for the reference
    torch.manual_seed(0)
    gradients = scale * torch.randn(2, 96, 384)
    found = muon._orthogonalize(gradients.cuda())
    assert found.dtype == HALF
    most = 0.01 if torch.float16 == HALF else 0.08
    assert relative_error(found.cpu(), muon._orthogonalize(gradients)) < most


def test_muon_takes_a_scaled_step_and_skips_one_that_overflows():
    model = tiny_model().cuda()
    optimizer, batch = muon_optimizer(model), on_gpu(COLLATOR(ROWS[:]))
    weight = model.bert.encoder.layer[0].output.dense.weight
    for scale, moves in ((2.0**40, False), (256.0, True)):
        scaler, before = torch.amp.GradScaler(init_scale=scale), weight.detach().clone()
        model.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        assert weight.isfinite().all()
        assert weight.equal(before) != moves
