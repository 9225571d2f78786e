import math

import datasets
import numpy as np
import pytest
import torch
from support import (
    outcome,
    rows_through,
    tiny_model,
    toy_collator,
    toy_rows,
    toy_trainer,
    training_arguments,
)
from transformers import Trainer

from mlm_collator import MaskingCallback

ROWS = toy_rows(37, 3, 60)


@pytest.fixture(scope="module")
def expected():
    """The metrics, from one ordinary forward pass over everything."""
    batch = toy_collator().fixed()(ROWS)
    logits, labels = tiny_model().eval()(**batch).logits.detach(), batch["labels"]
    metrics = {}
    for prefix, flags in zip(["", "masked_", "random_", "kept_"], outcome(batch), strict=True):
        loss = torch.nn.functional.cross_entropy(logits[flags], labels[flags]).item()
        accuracy = (logits[flags].argmax(1) == labels[flags]).double().mean().item()
        values = {
            "loss": loss,
            "perplexity": math.exp(loss),
            "accuracy": accuracy,
            "targets": flags.sum(),
        }
        metrics |= {f"eval_{prefix}{name}": value for name, value in values.items()}
    return metrics


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {"per_device_eval_batch_size": 1}),
        ({}, {"per_device_eval_batch_size": 32, "dataloader_drop_last": True, "seed": 1}),
        ({"pad_to_multiple_of": 128, "label_pad": "pad"}, {"label_smoothing_factor": 0.1}),
        ({"seed": 5, "rate_schedule": {0: 0.5}}, {"dataloader_num_workers": 2}),
    ],
)
@pytest.mark.parametrize("form", ["list", "dataset", "stream"])
@pytest.mark.slow
def test_one_model_has_one_score(tmp_path, expected, options, settings, form):
    rows = ROWS if form == "list" else datasets.Dataset.from_list(ROWS)
    rows = rows.to_iterable_dataset(2) if form == "stream" else rows
    trainer = toy_trainer(tmp_path, None, toy_collator(**options), rows, max_steps=1, **settings)
    for metrics in (trainer.evaluate(), trainer.evaluate()):
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=2e-6)


def test_evaluation_computes_and_keeps_no_full_logits(tmp_path, expected):
    trainer = toy_trainer(tmp_path, rows=ROWS)
    trainer.evaluate()  # with its trials
    with rows_through(trainer.model.cls.predictions.transform.dense) as sizes:
        output = trainer.evaluation_loop(trainer.get_eval_dataloader(), "", True)
    assert output.predictions is None
    assert sum(sizes) == expected["eval_targets"]


def test_compute_metrics_and_predict_get_what_they_get_from_trainer(tmp_path, expected):
    def compute_metrics(prediction):
        target = prediction.label_ids != -100
        return {"mine": (prediction.predictions.argmax(-1) == prediction.label_ids)[target].mean()}

    collator, extra = toy_collator(label_pad="pad"), {"compute_metrics": compute_metrics}
    trainer = toy_trainer(tmp_path, None, collator, ROWS, extra)
    assert trainer.evaluate()["eval_mine"] == pytest.approx(expected["eval_accuracy"])
    ours = trainer.predict(ROWS)
    stock = Trainer(tiny_model(), training_arguments(tmp_path), toy_collator().fixed()).predict(
        ROWS
    )
    assert np.array_equal(ours.label_ids, stock.label_ids)
    assert np.allclose(ours.predictions, stock.predictions)
    assert ours.metrics["test_loss"] == pytest.approx(expected["eval_loss"])


def test_each_dataset_is_scored_for_itself_even_with_persistent_workers(tmp_path):
    trainer = toy_trainer(tmp_path, dataloader_num_workers=1, dataloader_persistent_workers=True)
    counts = [trainer.evaluate(toy_rows(n, 20, 20))["eval_targets"] for n in (2, 5)]
    both = trainer.evaluate({"a": toy_rows(2, 20, 20), "b": toy_rows(5, 20, 20)})
    assert counts == [both["eval_a_targets"], both["eval_b_targets"]] == [6, 15]


def test_a_fixed_collator_chooses_the_evaluation_seed(tmp_path, expected):
    metrics = toy_trainer(tmp_path, None, toy_collator().fixed(1), ROWS).evaluate()
    assert metrics["eval_loss"] != pytest.approx(expected["eval_loss"], abs=1e-4)


def test_the_callback_fixes_a_stock_trainers_evaluation_masks(tmp_path):
    collator = toy_collator()
    args, callbacks = training_arguments(tmp_path), [MaskingCallback(collator)]
    trainer = Trainer(tiny_model(), args, collator, eval_dataset=ROWS, callbacks=callbacks)
    assert len({trainer.evaluate()["eval_loss"] for _ in range(4)}) == 1
