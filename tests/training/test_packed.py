"""No token attends across the sequences of a packed row."""

import datasets
import numpy as np
import pytest
import torch
import transformers
from support import tiny_model, toy_rows, toy_trainer, weights
from transformers import BertForMaskedLM

from mlm_collator import pack_dataset

ROWS = datasets.Dataset.from_list(toy_rows(24, 3, 40))
PACKED = pack_dataset(ROWS, 64)


def logits_at_targets(trainer, dataset):
    logits, labels, _ = trainer.predict(dataset)
    logits = logits[labels != -100]
    return logits[np.argsort(logits.sum(1))]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_packed_logits_equal_unpacked_ones(tmp_path, family, attention):
    trainer = toy_trainer(tmp_path, tiny_model(family, attention, initializer_range=0.5))
    if family == "modernbert" and transformers.__version__ < "5":
        with pytest.raises(ValueError, match="cannot train on packed rows"):
            trainer.evaluate(PACKED)
        return
    assert len(PACKED) < len(ROWS) / 2
    packed, unpacked = (logits_at_targets(trainer, rows) for rows in (PACKED, ROWS))
    np.testing.assert_allclose(packed, unpacked, atol=1e-4)
    losses = [trainer.evaluate(rows)["eval_loss"] for rows in (PACKED, ROWS)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_packed_step_equals_an_unpacked_one(tmp_path, family):
    settings = {
        "max_steps": 1,
        "per_device_train_batch_size": 24,
        "optim": "sgd",
        "learning_rate": 1,
    }
    models = [tiny_model(family), tiny_model(family)]
    for model, rows in zip(models, (PACKED, ROWS), strict=True):
        toy_trainer(tmp_path, model, rows=rows, **settings).train()
    torch.testing.assert_close(*map(weights, models))


def test_rows_of_one_sequence_still_get_robertas_offset(tmp_path):
    rows = datasets.Dataset.from_list(toy_rows(4, 30, 30))
    trainer = toy_trainer(tmp_path, tiny_model("roberta", initializer_range=0.5))
    losses = [trainer.evaluate(each)["eval_loss"] for each in (pack_dataset(rows, 40), rows)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


class IgnoresTheMask(BertForMaskedLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None):
        ones = torch.ones_like(input_ids)
        return super().forward(input_ids, ones, position_ids=position_ids, labels=labels)


class IgnoresThePositions(BertForMaskedLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None):
        return super().forward(input_ids, attention_mask, labels=labels)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: IgnoresTheMask(tiny_model().config), "tokens attend across sequences"),
        (lambda: IgnoresThePositions(tiny_model().config), "the logits differ by"),
        (lambda: tiny_model("esm"), "the model raises"),
    ],
)
def test_a_model_that_would_mix_sequences_is_refused(tmp_path, make, reason):
    with pytest.raises(ValueError, match=f"cannot train on packed rows.*{reason}"):
        toy_trainer(tmp_path, make(), rows=PACKED).train()
