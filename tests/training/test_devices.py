"""MLMTrainer when compiled, and on a GPU."""

import datasets
import pytest
import torch
from support import gpu_test, tiny_model, toy_collator, toy_rows, toy_trainer, weights, with_words
from torch._dynamo.utils import counters

from mlm_collator import MLM, pack_dataset

ROWS = datasets.Dataset.from_list(with_words(toy_rows(64, 5, 60)))


@pytest.fixture
def fresh_compiler(monkeypatch):
    from accelerate.state import AcceleratorState

    for name in ("BACKEND", "MODE"):  # TrainingArguments may leave these for later Trainers
        monkeypatch.setenv(f"ACCELERATE_DYNAMO_{name}", "")
        monkeypatch.delenv(f"ACCELERATE_DYNAMO_{name}")
    torch._dynamo.reset()
    counters.clear()
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("options", "packed"),
    [
        ({"rate_schedule": {0: 0.1, 1: 0.4}}, False),
        ({}, True),
    ],
)
@pytest.mark.slow
def test_compiled_training_reuses_its_graphs_and_learns_the_same(
    tmp_path, fresh_compiler, options, packed
):
    def train(steps, **settings):
        collator = toy_collator(max_length=64, padding="max_length", **options)
        rows = pack_dataset(ROWS, 64) if packed else ROWS
        settings |= {
            "max_steps": steps,
            "dataloader_drop_last": True,
            "optim": "sgd",
            "learning_rate": 0.1,
        }
        trainer = toy_trainer(tmp_path, None, collator, rows, **settings)
        graphs, step = [], trainer.training_step
        trainer.training_step = lambda *a: (
            step(*a),
            graphs.append(counters["stats"]["unique_graphs"]),
        )[0]
        trainer.train()
        return weights(trainer.model), graphs

    plain, _ = train(30)
    compiled, graphs = train(30, torch_compile=True, torch_compile_backend="eager")
    assert graphs[0] > 0
    assert graphs[15] == graphs[-1]
    torch.testing.assert_close(compiled, plain)


@gpu_test
@pytest.mark.parametrize("packed", [False, True])
def test_a_step_needs_no_host_synchronisation(tmp_path, packed):
    trainer = toy_trainer(tmp_path, tiny_model(hidden_size=128), use_cpu=False, bf16=True)
    batch = toy_collator()((pack_dataset(ROWS, 64) if packed else ROWS)[:8])
    model = trainer.accelerator.prepare(trainer.model)
    count = (batch["labels"] != -100).sum().cuda()
    first = trainer.training_step(model, batch, count)  # with the trials
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = trainer.training_step(model, batch, count)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(first, second)


@gpu_test
@pytest.mark.parametrize("packed", [False, True])
def test_bf16_training_agrees_with_the_cpu(tmp_path, packed):
    rows = pack_dataset(ROWS, 64) if packed else ROWS
    trainer = toy_trainer(tmp_path, rows=rows, use_cpu=False, bf16=True, learning_rate=1e-2)
    trainer.train()
    model = tiny_model().eval()
    model.load_state_dict(trainer.model.state_dict())
    expected = model(**toy_collator().fixed()(ROWS[:])).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=0.02)


@gpu_test
def test_masked_tensors_stay_on_their_device():
    ids = torch.randint(4, 100, (4, 50), device="cuda")
    mlm = MLM(padding_token=0, mask_token=1, no_mask_tokens=[], n_tokens=100)
    assert {part.device for part in (*mlm(ids), *toy_collator().torch_mask_tokens(ids))} == {
        ids.device
    }
