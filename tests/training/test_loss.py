"""The loss is the mean over the step's targets, and the head runs only on them."""

import pytest
import torch
from support import (
    gradients,
    numbered,
    rows_through,
    tiny_model,
    toy_collator,
    toy_rows,
    toy_trainer,
    training_arguments,
    weights,
)
from transformers import (
    AutoModelForMaskedLM,
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    Trainer,
)

from mlm_collator import MLMCollator, MLMTrainer

FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "esm", "deberta-v2"]


@pytest.mark.parametrize("family", [*FAMILIES, "albert"])
@pytest.mark.parametrize("fast", [True, False])
def test_loss_and_gradients_equal_the_ordinary_ones(tmp_path, family, fast):
    model, batch = tiny_model(family), toy_collator().fixed()(toy_rows(6))
    with rows_through(model.get_output_embeddings()) as seen:
        loss = toy_trainer(tmp_path, model, extra={"fast_model": fast}).compute_loss(model, batch)
        ordinary = model(**batch).loss
    assert seen[-2:] == [0 if fast else batch["labels"].numel(), batch["labels"].numel()]
    torch.testing.assert_close(loss, ordinary)
    torch.testing.assert_close(gradients(model, loss), gradients(model, ordinary))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_checkpoints_load_in_plain_transformers(tmp_path, family):
    trainer = toy_trainer(
        tmp_path, tiny_model(family), max_steps=2, save_strategy="steps", save_steps=2
    )
    trainer.train()
    loaded = AutoModelForMaskedLM.from_pretrained(tmp_path / "checkpoint-2")
    batch = toy_collator()(toy_rows(2))
    torch.testing.assert_close(loaded(**batch).logits, trainer.model.eval()(**batch).logits)
    assert MLMCollator.from_pretrained(tmp_path / "checkpoint-2").options == toy_collator().options


@pytest.mark.parametrize("family", ["bert", "modernbert", "albert"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("accumulation", "label_pad"), [(1, -100), (4, -100), (4, "pad")])
@pytest.mark.slow
def test_a_step_is_the_mean_over_all_its_targets(
    tmp_path, family, smoothing, accumulation, label_pad
):
    rows, model = toy_rows(8, 3, 90), tiny_model(family)
    batch = dict(toy_collator().per_epoch(42)(numbered(rows)))
    labels = batch.pop("labels").flatten()
    logits = model(**batch).logits.flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)
    expected.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()

    trainer = toy_trainer(
        tmp_path,
        tiny_model(family),
        toy_collator(label_pad=label_pad),
        rows,
        per_device_train_batch_size=8 // accumulation,
        gradient_accumulation_steps=accumulation,
        label_smoothing_factor=smoothing,
        **{"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0},
    )
    assert trainer.train().training_loss == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(weights(trainer.model), weights(model))


@pytest.mark.parametrize("family", ["bert", "albert"])
def test_a_step_with_no_target_gives_a_finite_loss_and_no_update(tmp_path, family):
    batches = iter([toy_collator()([[2, 3]] * 8)] * 2)  # and later ones have targets
    model, usual = tiny_model(family), toy_collator()
    trainer = toy_trainer(
        tmp_path, model, lambda rows: next(batches, None) or usual(rows), max_steps=1
    )
    assert trainer.train().training_loss == 0
    assert weights(model).equal(weights(tiny_model(family)))
    assert "test_loss" not in trainer.predict([{"input_ids": [2, 3]}]).metrics


@pytest.mark.slow
def test_a_models_own_loss_and_a_users_loss_function_are_used(tmp_path):
    class Penalised(BertForMaskedLM):
        def forward(self, input_ids, attention_mask, labels=None):
            return {"loss": super().forward(input_ids, attention_mask, labels=labels).loss + 10}

    def doubled(outputs, labels, num_items_in_batch):
        losses = torch.nn.functional.cross_entropy(outputs.logits.mT, labels, reduction="sum")
        return 2 * losses / num_items_in_batch

    penalised = Penalised(tiny_model().config)
    penalised.load_state_dict(tiny_model().state_dict())
    plain, own, users = (
        toy_trainer(tmp_path, max_steps=1, gradient_accumulation_steps=2, **how)
        .train()
        .training_loss
        for how in ({}, {"model": penalised}, {"extra": {"compute_loss_func": doubled}})
    )
    assert (own, users) == pytest.approx((plain + 10, 2 * plain), abs=1e-4)


@pytest.mark.parametrize(
    ("trainer_class", "make"),
    [
        (Trainer, MLMCollator),
        (Trainer, lambda bert: MLMCollator(bert, whole_word_mask=True, pad_to_multiple_of=8)),
        (MLMTrainer, DataCollatorForLanguageModeling),
    ],
)
@pytest.mark.slow
def test_either_half_works_with_the_stock_other(tmp_path, bert, trainer_class, make):
    rows = [dict(bert("unbelievably broken kettles " * n)) for n in range(1, 4)]
    args = training_arguments(tmp_path, max_steps=25, learning_rate=2e-2)
    model = tiny_model(vocab_size=len(bert))
    trainer = trainer_class(model, args, make(bert), rows, rows)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 7  # it starts at log(30,522), or 10.3


def test_what_cannot_be_trained_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs mlm=True"):
        toy_trainer(tmp_path, collator=toy_collator(mlm=False))
    with pytest.raises(ValueError, match="no labels"):
        MLMTrainer(tiny_model(), training_arguments(tmp_path), None, toy_rows(8, 5, 5)).train()
