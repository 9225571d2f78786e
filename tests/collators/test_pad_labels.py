"""Any loss or comparison that looks for -100, or for the pad id, finds these labels' padding."""

import datasets
import pytest
import torch
from label_handling import LABEL_OPERATIONS, LOSSES, with_loss
from support import PAD, tiny_model, toy_collator, toy_rows, toy_tokenizer, training_arguments
from torch.nn.functional import cross_entropy
from transformers import Trainer, default_data_collator

from mlm_collator import MLM, MLMTrainer, fast_model

ROWS = toy_rows(8, 5, 25)
COLLATOR = toy_collator(label_pad="pad").fixed()
PLAIN = toy_collator().fixed()(ROWS)
LOGITS = torch.randn(*PLAIN["labels"].shape, 100, generator=torch.Generator().manual_seed(0))
EXPECTED = cross_entropy(LOGITS.mT, PLAIN["labels"])
IS_TARGET = [
    lambda y: y != -100,
    lambda y: y != PAD,
    lambda y: ~y.eq(torch.tensor(-100)),
    lambda y: torch.ne(torch.full(y.shape, -100), y),
    lambda y: y >= 0,
    lambda y: y > -1,
    lambda y: ~torch.isin(y, torch.tensor([-100])),
]


def model():
    return tiny_model(initializer_range=0.3)


@pytest.mark.parametrize("operation", [None, *LABEL_OPERATIONS])
def test_the_rule_follows_what_only_moves_or_blanks_labels(operation):
    labels = COLLATOR(ROWS)["labels"]
    labels = labels if operation is None else LABEL_OPERATIONS[operation](labels)
    for is_target in IS_TARGET:
        assert is_target(labels).equal(PLAIN["labels"] != -100)
    for ignored in (-100, PAD, -1):
        torch.testing.assert_close(cross_entropy(LOGITS.mT, labels, ignore_index=ignored), EXPECTED)
    for each in (model(), fast_model(model())):
        torch.testing.assert_close(each(**{**PLAIN, "labels": labels}).loss, model()(**PLAIN).loss)


def test_a_mask_may_blank_labels_by_multiplication():
    labels = COLLATOR(ROWS)["labels"]
    torch.testing.assert_close(cross_entropy(LOGITS.mT, labels * PLAIN["attention_mask"]), EXPECTED)
    assert type(labels * 2) is torch.Tensor


def assigned(labels):
    classes = labels.clone()
    classes[labels != PAD] = 1
    return classes


def assigned_through_a_view(labels):
    classes = labels.clone()
    earlier_view = classes[:]
    classes.view(-1)[labels.view(-1) != PAD] = 1
    return earlier_view


@pytest.mark.parametrize(
    "as_classes",
    [
        assigned,
        assigned_through_a_view,
        lambda y: y.masked_fill(y != PAD, 1),
        lambda y: torch.where(y == PAD, y, 1),
        lambda y: y.clone().clamp_(max=1),
        lambda y: y.bool().long(),
    ],
)
def test_a_tensor_into_which_the_user_writes_other_values_means_what_it_holds(as_classes):
    labels, logits = COLLATOR(ROWS)["labels"], LOGITS[..., :2].mT
    expected = cross_entropy(logits, (PLAIN["labels"] != -100).long())
    torch.testing.assert_close(cross_entropy(logits, as_classes(labels)), expected)
    torch.testing.assert_close(cross_entropy(LOGITS.mT, labels), EXPECTED)  # the original's rule


def test_labels_from_every_source_follow_the_rule_and_hold_the_pad_id():
    ids = torch.tensor([[5, 6, 7, 8] * 9])
    mlm = MLM(padding_token=PAD, mask_token=1, no_mask_tokens=[], n_tokens=100, masking_prob=0.5)
    for _, labels in (mlm(ids), COLLATOR.torch_mask_tokens(ids)):
        assert labels.numpy().min() == PAD
        assert 0 < (labels != -100).sum() == (labels.numpy() != PAD).sum() < ids.numel()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", [Trainer, MLMTrainer])
@pytest.mark.parametrize("place", ["module", "compute_loss_func", "compute_loss"])
def test_both_kinds_of_loss_work_in_every_trainer(tmp_path, loss, kind, place):
    class Overriding(kind):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            value = LOSSES[loss](outputs.logits, labels)
            return (value, outputs) if return_outputs else value

    def loss_function(outputs, labels, num_items_in_batch=None):
        return LOSSES[loss](outputs.logits, labels)

    trainer = (Overriding if place == "compute_loss" else kind)(
        with_loss(model(), LOSSES[loss]) if place == "module" else model(),
        training_arguments(tmp_path, max_steps=1),
        lambda rows: COLLATOR(rows),
        ROWS,
        ROWS,
        compute_loss_func=loss_function if place == "compute_loss_func" else None,
    )
    expected = pytest.approx(model()(**PLAIN).loss.item(), rel=1e-5)
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == expected
    assert kind is Trainer or metrics["eval_perplexity"] > 1
    assert trainer.train().training_loss == expected


@pytest.mark.parametrize(("kind", "padding"), [(Trainer, PAD), (MLMTrainer, -100)])
def test_what_compute_metrics_gets(tmp_path, kind, padding):
    trainer = kind(model(), training_arguments(tmp_path), COLLATOR)
    assert trainer.predict(ROWS).label_ids.min() == padding


def test_mlm_trainer_knows_stored_labels_by_the_tokenizers_pad_id(tmp_path):
    tokenizer = toy_tokenizer()
    assert tokenizer.pad_token_id == PAD
    stored = datasets.Dataset.from_dict(dict(COLLATOR(ROWS, "np")))
    args = training_arguments(tmp_path)
    trainer = MLMTrainer(model(), args, default_data_collator, processing_class=tokenizer)
    assert trainer.evaluate(stored)["eval_loss"] == pytest.approx(model()(**PLAIN).loss.item())


@pytest.mark.parametrize("ignored", [PAD, -100])
@pytest.mark.slow
def test_a_loss_module_that_is_made_within_compiled_code_finds_the_padding(ignored):
    def loss(logits, labels):
        losses = torch.nn.CrossEntropyLoss(ignore_index=ignored, reduction="none")(logits, labels)
        return losses.sum() / labels.ne(PAD).sum()

    torch._dynamo.reset()
    found = torch.compile(loss, backend="aot_eager")(LOGITS.mT, COLLATOR(ROWS)["labels"])
    torch.testing.assert_close(found, EXPECTED)
