"""Tests on the counting device. test_on_device.py runs them in a process of their own."""

import copy

import datasets
import numpy as np
import pytest
import torch
from counting_device import DEVICE, NAME, counting
from stand_ins import flash_kernels
from support import CLS, SEP, tiny_model, toy_collator, toy_text, toy_trainer, write_lines
from transformers import TrainerCallback
from twins import savings_of

from mlm_collator import DiffusionCollator, fast_model, muon_optimizer, pack_dataset
from mlm_collator.fast import batch_layout, call
from mlm_collator.fast.attention import kernels
from mlm_collator.fast.loss import cross_entropy
from mlm_collator.pretrain import callbacks
from mlm_collator.pretrain.run import run


@pytest.fixture(autouse=True)
def like_a_gpu(monkeypatch):
    monkeypatch.setattr(batch_layout, "PINNING", (NAME,))
    monkeypatch.setattr(kernels.FlashAttention, "devices", (NAME,))
    monkeypatch.setattr("mlm_collator.models.scratch.muon.FUSING_DEVICES", (NAME,))
    monkeypatch.setattr(call, "LEAST_WORK", 0)  # counts do not depend on a model's width
    with flash_kernels():
        yield


def paragraphs(count, longest=126):
    """Their lengths are spread as those of Wikipedia's."""
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(np.log(longest / 5), 0.8, count).astype(int).clip(1, longest)
    return [{"input_ids": [CLS, *rng.integers(4, 100, size).tolist(), SEP]} for size in sizes]


def step(model, batch):
    """The log of a forward and backward pass, after the one that runs the checks."""
    for _ in range(2):
        model.zero_grad()
        with counting() as log:
            loss = model(**batch).loss
            loss.backward()
    return log, [loss, *(each.grad for each in model.parameters() if each.grad is not None)]


def both_steps(model, rows, packed=None):
    batch = dict(toy_collator().fixed()(rows))
    fast, ordinary = fast_model(copy.deepcopy(model).to(DEVICE)), model.to(DEVICE)
    ours = step(fast, batch if packed is None else toy_collator().fixed()(packed))
    return fast, ours, step(ordinary, {name: batch[name].to(DEVICE) for name in batch})


def assert_same(found, expected):
    on_host = ([each.cpu() for each in tensors] for tensors in (found, expected))
    torch.testing.assert_close(*on_host, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1.35), (torch.bfloat16, 1.05)])
def test_attention_is_one_launch_a_layer_and_few_others_are_added(family, dtype, most):
    model = tiny_model(family, dropout=0.1, num_hidden_layers=12).to(dtype)
    _, (ours, _), (stock, _) = both_steps(model, paragraphs(8))
    kernel = "attention" if dtype == torch.float32 else "_flash_attention_forward"
    assert ours.launches[kernel] == (24 if dtype == torch.float32 else 12)
    assert ours.launches.total() <= most * stock.launches.total()
    assert not ours.waits


@pytest.mark.parametrize("family", ["roberta", "esm", "modernbert"])
@pytest.mark.parametrize("route", ["padded", "packed", "chunks", "too small to unpad"])
def test_each_route_gives_the_ordinary_step_and_never_waits(monkeypatch, family, route):
    rows = paragraphs(8)
    packed = pack_dataset(datasets.Dataset.from_list(rows), 128)[:] if route == "packed" else None
    if route == "chunks":
        for module in (call, cross_entropy):
            monkeypatch.setattr(module, "chunk_rows", lambda *_: 16)
    if route == "too small to unpad":
        monkeypatch.setattr(call, "LEAST_WORK", 2**25)
    model = tiny_model(family, initializer_range=0.3)
    _, (ours, found), (stock, expected) = both_steps(model, rows, packed)
    assert_same(found, expected)
    assert (ours.attention_shapes == stock.attention_shapes) == (route == "too small to unpad")
    assert ("exp_" in ours.launches) == (route == "chunks")
    # ESM's embeddings read the mask, so transformers must have it as it is.
    assert not ours.waits or (family, route) == ("esm", "too small to unpad")


def test_a_padded_kernel_that_differs_is_not_used(monkeypatch):
    sdpa = kernels._sdpa

    def with_a_wrong_gradient(tensors, *others):
        output = sdpa(tensors, *others)
        return output if output.is_cpu else 2 * output - output.detach()

    monkeypatch.setattr(kernels, "_sdpa", with_a_wrong_gradient)
    fast, (_, found), (_, expected) = both_steps(tiny_model(), paragraphs(8))
    assert "gradients differ" in savings_of(fast)[0].faults["no padding"]
    assert_same(found, expected)


def test_few_attention_shapes_occur():
    model = tiny_model(num_hidden_layers=1, num_attention_heads=1, max_position_embeddings=512)
    model, rows = fast_model(model.to(DEVICE)), paragraphs(40 * 16, 510)
    model(**toy_collator()(rows[:16]))
    with counting() as log, torch.no_grad():
        for start in range(0, len(rows), 16):
            model(**toy_collator()(rows[start : start + 16]))
    assert 1 < len(log.attention_shapes) <= 24


def test_muon_multiplies_all_matrices_of_a_shape_at_once():
    model = tiny_model(num_hidden_layers=12).to(DEVICE)
    optimizer = muon_optimizer(model)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    with counting() as log:
        optimizer.step()
    assert sum(count for name, count in log.launches.items() if name.endswith("mm")) == 45
    assert not log.waits


class Counted(Exception):
    """Ends a run, with the log of its third and fourth step. The checks run before those."""


class Counting(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            self.window = counting()
            self.log = self.window.__enter__()
        if state.global_step == 4:
            self.window.__exit__(None, None, None)
            raise Counted(self.log)


def assert_no_waits(train):
    with pytest.raises(Counted) as counted:
        train()
    (log,) = counted.value.args
    assert log.launches["attention"]
    assert not log.waits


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
    settings = {"use_cpu": False, "max_steps": 6, "gradient_accumulation_steps": 2}
    trainer = toy_trainer(tmp_path, None, toy_collator(**options), rows, **settings)
    trainer.add_callback(Counting())
    assert_no_waits(trainer.train)


@pytest.mark.parametrize("flags", ["", "--line_by_line --optim=adamw_torch_fused"])
def test_train_py_never_waits_between_logs(tmp_path, monkeypatch, flags):
    monkeypatch.setattr(call, "LEAST_WORK", 2**25)
    monkeypatch.setattr(callbacks, "AtTrainBegin", lambda _: Counting())
    text = write_lines(
        tmp_path / "text.txt", [f"{x} {x[: n % 9]}" for n, x in enumerate(toy_text())]
    )
    flags += f" --train_file={text} --output_dir={tmp_path}/out --max_seq_length=32 --max_steps=6"
    flags += " --logging_steps=6 --use_cpu=false --dataloader_pin_memory=false"
    assert_no_waits(lambda: run([*flags.split(), "--per_device_train_batch_size=4"]))


def test_a_batch_with_expanded_positions_is_sent():
    batch = dict(toy_collator().fixed()(paragraphs(4)))
    rows, width = batch["input_ids"].shape
    batch["position_ids"] = torch.arange(width).expand(rows, width)
    expected = tiny_model()(**batch).loss
    assert_same([fast_model(tiny_model().to(DEVICE))(**batch).loss], [expected])
