"""Rate schedules, and the columns that guide the masking, under MLMTrainer."""

import datasets
import pytest
from runs import make_trainer
from support import toy_collator, toy_rows, toy_trainer
from transformers import TrainerCallback

from mlm_collator import audit, explain
from mlm_collator.batches.arrow import FastDataset


def record_labels(trainer):
    seen, step = [], trainer.training_step

    def recording(model, inputs, *rest):
        seen.append(inputs["labels"] != -100)
        return step(model, inputs, *rest)

    trainer.training_step = recording
    return seen


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("kind", "schedule", "counts"),
    [
        ("linear", {0: 0.3, 1: 0.15}, [30, 27, 24, 21, 18]),
        ("phases", {0: 0.3, 0.4: 0.05, 0.8: 0.1}, [30, 30, 5, 5, 10]),
    ],
)
@pytest.mark.slow
def test_the_rate_follows_the_step_and_is_logged(tmp_path, workers, kind, schedule, counts):
    collator = toy_collator(rate_schedule=schedule, rate_schedule_type=kind)
    settings = {"max_steps": 5, "gradient_accumulation_steps": 2, "logging_steps": 1}
    rows = toy_rows(64, 100, 100)
    trainer = toy_trainer(
        tmp_path, None, collator, rows, dataloader_num_workers=workers, **settings
    )
    seen = record_labels(trainer)
    trainer.train()
    assert [set(target.sum(1).tolist()) for target in seen] == [{n} for n in counts for _ in "ab"]
    logged = [entry["mlm_probability"] for entry in trainer.state.log_history if "loss" in entry]
    assert logged == pytest.approx([n / 100 for n in counts])
    assert trainer.evaluate()["eval_targets"] == 64 * 15


@pytest.mark.parametrize(("stock", "workers"), [(False, 0), (False, 2), (True, 0)])
@pytest.mark.slow
def test_a_rate_that_a_callback_sets_is_followed(tmp_path, stock, workers):
    class Silence(TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            trainer.data_collator.mlm_probability = 0.0

    trainer = make_trainer(tmp_path, stock=stock, max_steps=12, dataloader_num_workers=workers)
    trainer.add_callback(Silence())
    seen = record_labels(trainer)
    trainer.train()
    assert [bool(target.any()) for target in seen] == [True] * 6 + [False] * 6


def test_outside_mlm_trainer_a_schedule_is_refused():
    collator, rows = toy_collator(rate_schedule={0: 0.3}), toy_rows(1, 100, 100)
    for unscheduled in (collator, collator.per_epoch()):
        with pytest.raises(ValueError, match="Only MLMTrainer follows"):
            unscheduled(rows)
    assert (collator.fixed()(rows)["labels"] != -100).sum() == 15
    assert audit(collator, rows).rate.value == pytest.approx(0.15)
    assert sum(explain(collator, rows[0]).stages["selected"]) == 15


@pytest.mark.parametrize("form", ["list", "dataset", "stream"])
@pytest.mark.parametrize("schedule", [None, {0: 0.15}])
@pytest.mark.slow
def test_the_users_columns_reach_the_collator(tmp_path, form, schedule):
    guide = {
        "special_tokens_mask": [1] * 11 + [0] * 51,
        "labels": [0] * 11 + [-100] * 10 + [0] * 41,
        "word_ids": [(at + 1) // 2 for at in range(62)],
        "unused": "text",
    }
    rows = [row | guide for row in toy_rows(64, 60, 60)]
    rows = rows if form == "list" else datasets.Dataset.from_list(rows)
    rows = rows.to_iterable_dataset() if form == "stream" else rows
    collator = toy_collator(unit="word", rate_schedule=schedule)
    trainer = toy_trainer(tmp_path, None, collator, rows, max_steps=8)
    seen = record_labels(trainer)
    trainer.train()
    assert isinstance(trainer.get_train_dataloader().dataset, FastDataset) == (form == "dataset")
    for target in seen:
        assert not target[:, :21].any()
        assert target.sum(1).tolist() == [6] * 8
        assert target[:, 21:61:2].equal(target[:, 22:61:2])
