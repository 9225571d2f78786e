"""A model with a second head keeps its own loss, and gets no padding and few logits."""

import copy

import pytest
import torch
import transformers
import zoo
from support import rows_through, tiny_model, toy_collator, toy_rows, toy_trainer
from twins import assert_same_step, needs_transformers_5, padded, positions_computed, tokens

from mlm_collator import fast_model

LABELS = {"bert": "next_sentence_label", "albert": "sentence_order_label"}


def pretraining_model(family):
    torch.manual_seed(0)
    config = tiny_model(family, initializer_range=0.3, classifier_dropout_prob=0.0).config
    return transformers.AutoModelForPreTraining.from_config(config)


def pairs(family):
    return [row | {LABELS[family]: number % 2} for number, row in enumerate(toy_rows(6, 3, 40))]


@pytest.mark.parametrize("family", LABELS)
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("label_pad", [-100, "pad"])
def test_it_has_its_own_loss_and_gradients_with_logits_at_the_targets_only(family, side, label_pad):
    ordinary, batch = pretraining_model(family), padded(pairs(family), side, label_pad=label_pad)
    fast = fast_model(copy.deepcopy(ordinary))
    assert_same_step(fast, ordinary, batch)
    with rows_through(fast.get_output_embeddings()) as seen:
        outputs = fast(**batch)
    assert seen == [(batch["labels"] != -100).sum()]
    assert outputs.prediction_logits is None
    name, expected = list(ordinary(**batch).items())[-1]
    torch.testing.assert_close(getattr(outputs, name), expected)


@needs_transformers_5
@pytest.mark.parametrize("family", LABELS)
def test_it_gets_no_padding(family):
    batch = padded(pairs(family))
    assert positions_computed(fast_model(pretraining_model(family)), batch) == tokens(batch)


@pytest.mark.parametrize("name", ["ErnieForPreTraining", "FNetForPreTraining"])
def test_other_such_classes_get_the_saving_too(name):
    ordinary = zoo.build(name, zoo.classes("PRETRAINING")[name])
    fast, batch = fast_model(copy.deepcopy(ordinary)), dict(zoo.collator()(zoo.rows(ordinary)))
    if name.startswith("FNet"):
        pytest.importorskip("transformers", "5", "its FNet refuses the checks' attention mask")
        del batch["attention_mask"]
    assert_same_step(fast, ordinary, batch)
    assert fast(**batch).prediction_logits is None


def test_a_loss_that_reads_every_logit_keeps_them(monkeypatch):
    class WithZLoss(transformers.BertForPreTraining):
        pass

    def forward(self, input_ids, attention_mask=None, labels=None, next_sentence_label=None):
        outputs = own(
            self, input_ids, attention_mask, labels=labels, next_sentence_label=next_sentence_label
        )
        outputs.loss = outputs.loss + outputs.prediction_logits.square().mean()
        return outputs

    # As if a library had written it, so that only the check can turn the saving off.
    own = transformers.BertForPreTraining.forward
    monkeypatch.setitem(forward.__globals__, "__name__", "transformers.models.new")
    WithZLoss.forward, WithZLoss.__module__ = forward, "transformers.models.new"
    ordinary, batch = WithZLoss(pretraining_model("bert").config), padded(pairs("bert"))
    fast = fast_model(copy.deepcopy(ordinary))
    assert_same_step(fast, ordinary, batch)
    assert fast(**batch).prediction_logits is not None


def test_mlm_trainer_reports_what_it_does_with_the_ordinary_pass(tmp_path):
    results = []
    for fast in (True, False):
        model, extra = pretraining_model("bert"), {"fast_model": fast}
        trainer = toy_trainer(tmp_path, model, toy_collator(), pairs("bert"), extra, max_steps=1)
        metrics = trainer.evaluate() | trainer.train().metrics
        results.append([metrics[k] for k in ("eval_loss", "eval_masked_loss", "train_loss")])
    assert results[0] == pytest.approx(results[1], rel=1e-5)
