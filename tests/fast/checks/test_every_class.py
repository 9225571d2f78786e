"""MLMTrainer gives every class its own loss and gradients, or refuses with the reason."""

import copy

import datasets
import pytest
import torch
import transformers
import zoo
from support import ROOT, gradients, toy_trainer

from mlm_collator import DiffusionCollator, pack_dataset

MASKED = zoo.classes("MASKED_LM")
pytestmark = pytest.mark.filterwarnings("ignore")


def built(name, kind):
    try:
        return zoo.build(name, kind)
    except Exception as error:
        if name in MASKED and transformers.__version__ >= "5":
            raise
        pytest.skip(f"no tiny one can be made from its defaults: {type(error).__name__}")


def own_result(model, batch):
    """None if the model cannot compute a loss from masked text alone."""
    torch.manual_seed(0)
    try:
        loss = model(**batch).loss
        return loss, gradients(model, loss)
    except Exception:
        return None


def own_errors(model, batch):
    """The kinds that the plain model raises on this batch, with its labels and without."""
    unlabelled = {name: column for name, column in batch.items() if name != "labels"}
    for inputs in (batch, unlabelled):
        try:
            model(**inputs)
        except Exception as error:
            yield type(error)


@pytest.mark.parametrize(("name", "kind"), zoo.classes("MASKED_LM", "PRETRAINING").items())
@pytest.mark.slow
def test_the_models_own_loss_and_gradients_or_a_refusal(tmp_path, name, kind):
    model = built(name, kind)
    rows = zoo.rows(model)
    batch = zoo.collator()(rows)
    expected = own_result(copy.deepcopy(model), batch)
    trainer = toy_trainer(tmp_path, model, zoo.collator(), rows)

    torch.manual_seed(0)
    if name in ("ElectraForPreTraining", "FunnelForPreTraining"):
        with pytest.raises(ValueError, match="expects binary labels"):
            trainer.compute_loss(model, batch)
    elif expected is None:  # the reason is ours, or the model's own error about what it lacks
        assert name not in MASKED or transformers.__version__ < "5"
        with pytest.raises((ValueError, *own_errors(copy.deepcopy(model), batch))):
            trainer.compute_loss(model, batch)
    else:
        loss = trainer.compute_loss(model, batch)
        torch.testing.assert_close((loss, gradients(model, loss)), expected, atol=2e-5, rtol=1e-4)
        assert name not in MASKED or trainer.evaluate()["eval_accuracy"] < 0.5


@pytest.mark.parametrize(("name", "kind"), MASKED.items())
def test_packed_rows_give_the_loss_of_unpacked_ones_or_a_refusal(tmp_path, name, kind):
    model = built(name, kind)
    rows = datasets.Dataset.from_list(zoo.rows(model))
    trainer = toy_trainer(tmp_path, model, zoo.collator(), rows)
    refusal = None
    try:
        found = trainer.evaluate(pack_dataset(rows, 64))["eval_loss"]
    except ValueError as error:
        refusal = str(error)
    if refusal is None:
        assert found == pytest.approx(trainer.evaluate(rows)["eval_loss"], abs=5e-6)
    else:
        assert "cannot train on packed rows" in refusal
    if transformers.__version__ >= "5":
        assert (refusal is not None) == (kind in zoo.CANNOT_PACK)
    elif kind in ("bert", "roberta", "electra"):
        assert refusal is None


@pytest.mark.parametrize(("name", "kind"), MASKED.items())
def test_a_plain_model_gets_each_special_batch_right_or_refuses_it(name, kind):
    model = built(name, kind).eval()
    rows, collator = datasets.Dataset.from_list(zoo.rows(model)), zoo.collator()
    if (expected := own_result(model, collator(rows[:]))) is None:
        pytest.skip("it computes no loss from masked text alone")
    refused = [
        collator(pack_dataset(rows, 32)[:]),
        DiffusionCollator(collator.vocabulary)(rows[:]),
    ]
    for batch in refused:  # a model of transformers 4 refuses the unknown column by itself
        with pytest.raises((ValueError, TypeError), match=r"fast_model|unexpected keyword"):
            model(**batch).loss.backward()
    collator.label_pad = "pad"
    torch.testing.assert_close(model(**collator(rows[:])).loss, expected[0])


@pytest.mark.slow
def test_the_docs_table_is_what_the_classes_get():
    page = (ROOT / "docs" / "fast_model.md").read_text()
    if f"transformers {transformers.__version__}" not in page:
        pytest.skip("the table is for another release of transformers")
    assert zoo.table() in page
