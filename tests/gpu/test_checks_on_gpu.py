"""Our checks leave the device usable, and are not misled by its precision."""

import copy
from contextlib import nullcontext

import datasets
import pytest
import torch
import zoo
from card import HALF, assert_as_near_as, gpu_trainer, needs_flash, on_gpu, step
from support import HUB_NAMES, load_tokenizer, tiny_model, toy_collator, toy_rows
from torch.nn import functional as F
from transformers import AutoModelForMaskedLM
from twins import needs_transformers_5, savings_of

from mlm_collator import DiffusionCollator, MLMCollator, fast_model, pack_dataset
from mlm_collator.fast.checks.dry_run import dry_run

ROWS = datasets.Dataset.from_list(toy_rows(12, 3, 40))
EVERY_SAVING = ("no padding", "logits at targets only", "logits in chunks")


@pytest.mark.parametrize(
    "operation",
    [
        lambda values, index: values[index],
        lambda values, index: values[index.tolist()],
        lambda values, index: values.__setitem__(index, 0),
        lambda values, index: F.embedding(index, values.repeat(1, 2**15)),
        lambda values, index: values.index_select(0, index),
        lambda values, index: torch.gather(values, dim=0, index=index[None]),
        lambda values, index: values.scatter_(0, index[None], 1),
        lambda values, index: F.cross_entropy(values[:1], index),
        lambda values, index: F.one_hot(index, 3),
    ],
)
def test_an_index_out_of_range_raises_in_a_check_and_never_reaches_the_device(operation):
    values, device = torch.ones(3, 3, device="cuda"), torch.device("cuda")
    with dry_run(tiny_model().cuda(), device):
        with pytest.raises((IndexError, RuntimeError), match=r"out of|smaller than"):
            operation(values, torch.tensor([7], device=device))
        operation(values, torch.tensor([2], device=device))


@pytest.mark.parametrize(
    ("collator", "smoothing"), [({"cls": DiffusionCollator}, 0.0), ({}, 0.1)], ids=str
)
def test_half_precision_does_not_hide_that_a_loss_is_the_cross_entropy(
    tmp_path, collator, smoothing
):
    def loss(**settings):
        model = tiny_model(initializer_range=0.3)
        settings |= {"max_steps": 1, "label_smoothing_factor": smoothing}
        trainer = gpu_trainer(tmp_path, model, toy_collator(**collator), ROWS, **settings)
        return trainer.train().training_loss

    assert loss() == pytest.approx(loss(bf16=False, fp16=False), rel=0.01)


def test_nor_does_it_hide_a_small_term_beside_it(tmp_path):
    class WithZLoss(type(tiny_model())):
        def forward(self, input_ids, attention_mask, labels):
            outputs = super().forward(input_ids, attention_mask, labels=labels)
            outputs.loss = outputs.loss + 1e-4 * outputs.logits.logsumexp(2).square().mean()
            return outputs

    trainer = gpu_trainer(tmp_path, WithZLoss(tiny_model().config), label_smoothing_factor=0.1)
    with pytest.raises(ValueError, match="not just the cross-entropy"):
        trainer.train()


@needs_flash
@needs_transformers_5
@pytest.mark.usefixtures("always_unpads")
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_flash_attention_gets_every_saving(family, weights):
    plain = tiny_model(family, initializer_range=0.1).cuda()
    flash = tiny_model(family, "flash_attention_2", initializer_range=0.1).to("cuda", weights)
    collator, fast = toy_collator().fixed(), fast_model(copy.deepcopy(flash))
    padded = on_gpu(collator(ROWS[:]))
    expected = step(flash, padded), step(plain, padded, torch.float32)
    for rows in (ROWS, pack_dataset(ROWS, 64)):
        assert_as_near_as(step(fast, collator(rows[:])), *expected)
    assert all(name in savings for name in EVERY_SAVING for savings in savings_of(fast))


@needs_flash
@needs_transformers_5
@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_flash_attention_keeps_packed_rows_apart_without_the_speed_ups(tmp_path, family):
    model = tiny_model(family, "flash_attention_2", initializer_range=0.3)
    trainer = gpu_trainer(tmp_path, model, extra={"fast_model": False})
    packed, padded = (
        trainer.evaluate(rows)["eval_loss"] for rows in (pack_dataset(ROWS, 64), ROWS)
    )
    assert packed == pytest.approx(padded, rel=1e-3)


def test_longformer_with_its_published_window_trains_and_refuses_packing(tmp_path):
    plain = zoo.build("LongformerForMaskedLM", "longformer", attention_window=512).cuda()
    batch, fast = zoo.collator()(zoo.rows(plain)[:2]), fast_model(copy.deepcopy(plain))
    expected = (step(plain, on_gpu(batch), dtype) for dtype in (HALF, torch.float32))
    assert_as_near_as(step(fast, batch), *expected)
    with pytest.raises(ValueError, match="cannot train on packed rows"):
        fast(**zoo.collator()(pack_dataset(ROWS, 64)[:]))


class EmulatedTF32(torch.overrides.TorchFunctionMode):
    """Cuts the input of a linear layer to TF32's 10 bits, which the stand-in never does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and args[0].is_cuda:
            args = (self.rounded(args[0]), *args[1:])
        return func(*args, **kwargs or {})

    @staticmethod
    def rounded(values):
        cut = (values.detach().contiguous().view(torch.int32) & -(2**13)).view(torch.float32)
        return values + (cut - values.detach())


@pytest.mark.thorough
@needs_flash  # older cards have no TF32
@needs_transformers_5
@pytest.mark.parametrize("name", ["roberta", "modernbert"])
@pytest.mark.parametrize("precision", ["TF32", "half"])
def test_a_published_model_keeps_its_savings_in_reduced_precision(name, precision):
    tokenizer = load_tokenizer(name)
    model = AutoModelForMaskedLM.from_pretrained(HUB_NAMES[name], use_kernels=False)
    fast_model(model.cuda().train())
    rows = datasets.Dataset.from_dict(dict(tokenizer(["the kettle is broken", "no tea"] * 2)))
    if precision == "half":
        model.to(HALF)
    with EmulatedTF32() if precision == "TF32" else nullcontext(), torch.no_grad():
        model(**MLMCollator(tokenizer)(pack_dataset(rows, 32)[:]))
    (savings,) = savings_of(model)
    assert all(saving in savings for saving in EVERY_SAVING), str(savings)
