"""Every masked-LM class under MLMTrainer in half precision, against the plain model."""

import copy
from functools import partial

import datasets
import pytest
import torch
import zoo
from card import ATTENTIONS, HALF, assert_as_near_as, gpu_trainer, gradient_of, on_gpu, step
from transformers import TrainerCallback
from twins import needs_transformers_5

from mlm_collator import pack_dataset
from mlm_collator.fast import call

pytestmark = [needs_transformers_5, pytest.mark.filterwarnings("ignore")]

QUICK = ("bert", "roberta", "modernbert")
CLASSES = [
    pytest.param(name, kind, id=name, marks=[] if kind in QUICK else pytest.mark.thorough)
    for name, kind in zoo.classes("MASKED_LM").items()
]


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(gradient_of(model))


def runs_in_half_precision(plain):
    """Some of transformers' classes do not, such as FNet and Xmod."""
    try:
        step(copy.deepcopy(plain), on_gpu(zoo.collator()(zoo.rows(plain))), HALF)
    except RuntimeError:
        return False
    return True


def trainers_step(folder, model, dtype, rows):
    settings = {"max_steps": 1, "learning_rate": 0, "optim": "sgd", "max_grad_norm": 1e9}
    if dtype == torch.float32:
        settings |= {"bf16": False, "fp16": False}
    trainer = gpu_trainer(folder, model, lambda _: zoo.collator()(rows), [0], **settings)
    trainer.add_callback(gradients := Gradients())
    loss = trainer.train().training_loss
    return torch.tensor(loss, device="cuda"), *gradients.steps


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize(("name", "kind"), CLASSES)
def test_padded_full_and_packed_rows_give_the_plain_step(
    tmp_path, monkeypatch, name, kind, attention
):
    plain = zoo.build(name, kind, "eager").cuda()
    if not zoo.supports(plain, attention):
        pytest.skip(f"it has no {attention}")
    model = zoo.build(name, kind, attention).cuda()
    dtype = HALF if kind in QUICK or runs_in_half_precision(model) else torch.float32
    if dtype == torch.float32 and attention == "flash_attention_2":
        pytest.skip("the plain model fails under autocast")
    ours, padded = partial(trainers_step, tmp_path, model, dtype), zoo.rows(plain)
    full = [row | {"input_ids": (3 * row["input_ids"])[:32]} for row in padded]

    def expected(rows):
        batch = on_gpu(zoo.collator()(rows))
        return step(copy.deepcopy(model), batch, dtype), step(plain, batch, torch.float32)

    assert_as_near_as(ours(full), *expected(full))
    of_padded = expected(padded)
    assert_as_near_as(ours(padded), *of_padded)
    monkeypatch.setattr(call, "LEAST_WORK", 0)
    assert_as_near_as(ours(padded), *of_padded)

    packed = pack_dataset(datasets.Dataset.from_list(padded), 64)[:]
    if kind in zoo.CANNOT_PACK:
        with pytest.raises(ValueError, match="cannot train on packed rows"):
            ours(packed)
    else:
        assert_as_near_as(ours(packed), *of_padded)
