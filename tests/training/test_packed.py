"""No token attends across the sequences of a packed row."""

import warnings

import datasets
import numpy as np
import pytest
import torch
import transformers
from support import ROOT, tiny_model, toy_collator, toy_rows, toy_trainer, weights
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
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.slow
def test_packed_logits_equal_unpacked_ones(tmp_path, family, attention, fast):
    model = tiny_model(family, attention, initializer_range=0.5)
    trainer = toy_trainer(tmp_path, model, extra={"fast_model": fast})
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
@pytest.mark.slow
def test_a_packed_step_equals_an_unpacked_one(tmp_path, family):
    settings = {
        "max_steps": 1,
        "per_device_train_batch_size": 24,
        "optim": "sgd",
        "learning_rate": 1,
    }
    models = [tiny_model(family), tiny_model(family)]
    collate = toy_collator().fixed().torch_call  # so that no mask depends on a row's number
    for model, rows in zip(models, (PACKED, ROWS), strict=True):
        toy_trainer(tmp_path, model, collate, rows, **settings).train()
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
@pytest.mark.slow
def test_a_model_that_would_mix_sequences_is_refused(tmp_path, make, reason):
    with pytest.raises(ValueError, match=f"cannot train on packed rows.*{reason}"):
        toy_trainer(tmp_path, make(), rows=PACKED, extra={"fast_model": False}).train()


def test_so_is_one_that_no_path_can_help(tmp_path):
    with pytest.raises(ValueError, match="cannot train on packed rows"):
        toy_trainer(tmp_path, tiny_model("convbert", embedding_size=16), rows=PACKED).train()


def test_an_override_gets_inputs_that_any_model_keeps_apart(tmp_path):
    teacher = tiny_model("roberta", initializer_range=0.5).eval()
    trainer = toy_trainer(tmp_path, tiny_model("roberta"), per_device_eval_batch_size=24)
    trainer.compute_loss = lambda model, inputs, **_: teacher(**inputs).loss
    losses = [trainer.evaluate(rows)["eval_loss"] for rows in (PACKED, ROWS)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_a_released_packed_dataset_trains_as_packed_with_one_warning(tmp_path):
    pytest.importorskip("datasets", "4", "datasets 3 cannot read what its successors save")
    released = datasets.load_from_disk(ROOT / "tests/released/version_1/packed")
    trainer = toy_trainer(tmp_path, tiny_model("roberta", initializer_range=0.5), rows=released)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        trainer.train()
        losses = [trainer.evaluate(rows)["eval_loss"] for rows in (released, ROWS)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert sum("packed=False" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("family", ["bert", "xlm"])
def test_with_packed_false_a_sentence_sees_its_translation(tmp_path, family):
    rows = [row | {"position_ids": [*range(8), *range(14)]} for row in toy_rows(4, 20, 20)]
    model, collator = tiny_model(family, initializer_range=0.5), toy_collator(packed=False)
    batch = {name: part for name, part in collator.fixed()(rows).items() if name != "packed"}
    expected = model.eval()(**batch).loss.item()
    loss = toy_trainer(tmp_path, model, collator, rows).evaluate()["eval_loss"]
    assert loss == pytest.approx(expected, abs=1e-5)
