"""On a GPU, or compiled, the head has one shape and never waits for the host."""

import datasets
import pytest
import torch
from support import tiny_model, toy_collator, toy_rows, toy_trainer, weights, with_words
from torch._dynamo.utils import counters

from mlm_collator import MLM, pack_dataset
from mlm_collator.training.head import Slots

ROWS = datasets.Dataset.from_list(with_words(toy_rows(64, 5, 60)))
needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def gpu_test(test):
    return needs_gpu[0](needs_gpu[1](test))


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
        ({}, False),
        ({"rate_schedule": {0: 0.1, 1: 0.4}}, False),
        ({"unit": "word", "strategy": "independent", "max_predictions": 8}, False),
        ({}, True),
    ],
)
def test_compiled_training_traces_once_and_learns_the_same(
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

    plain, _ = train(12)
    compiled, graphs = train(12, torch_compile=True, torch_compile_backend="eager")
    assert graphs[0] > 0
    assert set(graphs) == {graphs[0]}
    torch.testing.assert_close(compiled, plain)


def test_slots_grow_rather_than_drop_a_target():
    slots, labels = Slots(), torch.full((4, 50), -100)
    labels[:, :3] = 7
    assert len(slots.positions(labels, most_per_row=5)) == 20
    labels[:, :30] = 7
    assert (labels.flatten()[slots.positions(labels, most_per_row=5)] == 7).sum() == 120


@gpu_test
def test_the_loss_needs_no_host_synchronisation(tmp_path):
    model = tiny_model(attention="eager")
    trainer = toy_trainer(tmp_path, model, use_cpu=False)
    batch = trainer._prepare_inputs(toy_collator()(ROWS[:8]))
    del batch["attention_mask"]  # transformers itself looks at it, to skip an all-ones mask
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.compute_loss(model, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(loss, model(**batch).loss)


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
