"""Launches, shapes and waits, which decide how fast a small model is on a GPU."""

import copy

import datasets
import numpy as np
import pytest
import torch
from card import HALF, HAS_FLASH, gpu_trainer, needs_flash, on_gpu
from counting import counting, without_waits
from support import CLS, SEP, tiny_model, toy_collator, toy_text, write_lines
from transformers import TrainerCallback
from twins import needs_transformers_5

from mlm_collator import DiffusionCollator, fast_model, muon_optimizer, pack_dataset
from mlm_collator.fast import call
from mlm_collator.fast.loss import cross_entropy
from mlm_collator.pretrain import callbacks
from mlm_collator.pretrain.run import run

pytestmark = [needs_transformers_5, pytest.mark.usefixtures("always_unpads")]


def paragraphs(count, longest=126):
    """Their lengths are spread as those of Wikipedia's."""
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(np.log(longest / 5), 0.8, count).astype(int).clip(1, longest)
    return [{"input_ids": [CLS, *rng.integers(4, 100, size).tolist(), SEP]} for size in sizes]


def second_step(model, batch):
    """The log of a forward and backward pass, after the one that runs the checks."""
    model(**batch)
    with counting() as log:
        model(**batch).loss.backward()
    return log


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize(
    ("dtype", "most"), [(torch.float32, 1.35), pytest.param(HALF, 1.05, marks=needs_flash)]
)
def test_attention_is_one_launch_a_layer_and_few_others_are_added(family, dtype, most):
    model = tiny_model(family, dropout=0.1, num_hidden_layers=12).to("cuda", dtype)
    batch = toy_collator().fixed()(paragraphs(8))
    ours = second_step(fast_model(copy.deepcopy(model)), batch).launches
    stock = second_step(model, on_gpu(batch)).launches
    kernel = "attention" if dtype == torch.float32 else "_flash_attention_forward"
    assert ours[kernel] == (24 if dtype == torch.float32 else 12)
    assert ours.total() <= most * stock.total(), (ours.total(), stock.total())


@pytest.mark.parametrize("family", ["roberta", "esm", "modernbert"])
@pytest.mark.parametrize("route", ["padded", "packed", "chunks", "too small to unpad"])
def test_each_route_is_taken_and_never_waits(monkeypatch, family, route):
    rows = paragraphs(8)
    if route == "packed":
        rows = pack_dataset(datasets.Dataset.from_list(rows), 128)[:]
    if route == "chunks":
        for module in (call, cross_entropy):
            monkeypatch.setattr(module, "chunk_rows", lambda *_: 16)
    if route == "too small to unpad":
        monkeypatch.setattr(call, "LEAST_WORK", 2**25)
    model, batch = fast_model(tiny_model(family).cuda()), toy_collator().fixed()(rows)
    log = second_step(model, batch)
    as_padded = (8, 2, batch["input_ids"].shape[1], 8)
    assert (log.attention_shapes == {as_padded}) == (route == "too small to unpad")
    assert ("exp_" in log.launches) == (route == "chunks")
    # ESM's embeddings read the mask, so transformers must have it as it is.
    if (family, route) != ("esm", "too small to unpad"):
        with without_waits():
            model(**batch).loss.backward()


@pytest.mark.thorough
def test_few_attention_shapes_occur():
    model = tiny_model(num_hidden_layers=1, num_attention_heads=1, max_position_embeddings=512)
    model, rows = fast_model(model.cuda()), paragraphs(40 * 16, 510)
    model(**toy_collator()(rows[:16]))
    with counting() as log, torch.no_grad():
        for start in range(0, len(rows), 16):
            model(**toy_collator()(rows[start : start + 16]))
    assert 1 < len(log.attention_shapes) <= 24


def test_muon_multiplies_all_matrices_of_a_shape_at_once():
    model = tiny_model(num_hidden_layers=12).cuda()
    optimizer = muon_optimizer(model)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    with counting() as log, without_waits():
        optimizer.step()
    assert sum(count for name, count in log.launches.items() if name.endswith("mm")) == 45


class NoWaits(TrainerCallback):
    """Forbids them in the third and fourth step. The checks run before those."""

    has_passed = False

    def on_step_end(self, args, state, control, **_):
        torch.cuda.set_sync_debug_mode("error" if 2 <= state.global_step < 4 else "default")
        self.has_passed = state.global_step >= 4


@pytest.mark.parametrize(
    ("options", "packed"),
    [
        ({}, False),
        ({}, True),
        ({"rate_schedule": {0: 0.3, 1: 0.1}}, False),
        ({"cls": DiffusionCollator}, False),
    ],
)
def test_mlm_trainer_never_waits_between_logs(tmp_path, options, packed):
    rows = datasets.Dataset.from_list(paragraphs(64))
    rows = pack_dataset(rows, 128) if packed else rows
    # Under fp16, Accelerate waits to see whether the step was skipped.
    settings = {"max_steps": 5, "gradient_accumulation_steps": 2, "bf16": HAS_FLASH, "fp16": False}
    trainer = gpu_trainer(tmp_path, None, toy_collator(**options), rows, **settings)
    trainer.add_callback(no_waits := NoWaits())
    trainer.train()
    assert no_waits.has_passed


@pytest.mark.parametrize("flags", ["", "--line_by_line --optim=adamw_torch_fused"])
def test_train_py_never_waits_between_logs(tmp_path, monkeypatch, flags):
    no_waits = NoWaits()
    monkeypatch.setattr(call, "LEAST_WORK", 2**25)
    monkeypatch.setattr(callbacks, "EarlyStopping", lambda _: no_waits)
    lines = [f"{line} {line[: number % 9]}" for number, line in enumerate(toy_text())]
    flags += (
        f" --train_file={write_lines(tmp_path / 'text.txt', lines)} --output_dir={tmp_path}/out"
    )
    flags += " --max_seq_length=32 --max_steps=6 --logging_steps=6 --per_device_train_batch_size=4"
    run([*flags.split(), f"--bf16={HAS_FLASH}", "--early_stopping_patience=1", "--eval_steps=6"])
    assert no_waits.has_passed
