"""Training and evaluation share one loss, whoever defines it."""

import copy

import numpy as np
import pytest
import torch
from support import (
    HUB_NAMES,
    VOCAB,
    load_tokenizer,
    tiny_model,
    toy_collator,
    toy_rows,
    toy_trainer,
    training_arguments,
)
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from transformers import (
    AlbertForPreTraining,
    AutoModelForCausalLM,
    BertForMaskedLM,
    BertForPreTraining,
    ElectraForPreTraining,
    Trainer,
)

from mlm_collator import MLMCollator, MLMTrainer

ROWS = toy_rows(12)
BATCH = toy_collator().fixed()(ROWS)


def seventy_seven(outputs, *_, **__):
    return outputs.logits.sum() * 0 + 77


class Careful(MLMTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (seventy_seven(outputs), outputs) if return_outputs else seventy_seven(outputs)


class Careless(MLMTrainer):
    def compute_loss(self, model, inputs, **_):
        return seventy_seven(model(**inputs))


@pytest.mark.parametrize(
    ("kind", "extra"),
    [(Careful, {}), (Careless, {}), (MLMTrainer, {"compute_loss_func": seventy_seven})],
)
def test_a_users_loss_holds_in_training_and_in_evaluation(tmp_path, kind, extra):
    arguments = training_arguments(tmp_path, max_steps=2)
    trainer = kind(tiny_model(), arguments, toy_collator(), ROWS, ROWS, **extra)
    assert trainer.train().training_loss == 77
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == 77
    assert np.log(metrics["eval_perplexity"]) == pytest.approx(trainer.model(**BATCH).loss.item())


def test_an_override_can_add_to_the_usual_loss(tmp_path):
    class Doubled(MLMTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            assert outputs.logits.shape == (*inputs["labels"].shape, VOCAB)
            return (2 * loss, outputs) if return_outputs else 2 * loss

    model = tiny_model()
    metrics = Doubled(model, training_arguments(tmp_path), toy_collator()).evaluate(ROWS)
    assert metrics["eval_loss"] == pytest.approx(2 * model(**BATCH).loss.item())


@pytest.fixture(scope="module")
def decoder():
    tokenizer = load_tokenizer("distilgpt2", mask_token="_", pad_token="<|endoftext|>")
    texts = ["The kettle in the staff room is broken again, and so there is no tea.", "Not today."]
    model = AutoModelForCausalLM.from_pretrained(HUB_NAMES["distilgpt2"]).eval()
    return model, MLMCollator(tokenizer, mlm_probability=0.6), [*map(dict, map(tokenizer, texts))]


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.slow
def test_a_decoder_has_its_own_loss_and_metrics_that_follow_its_shift(tmp_path, decoder, fast):
    model, collator, rows = decoder
    batch = collator.fixed()(rows)
    assert (batch["labels"][:, 0] != -100).any()  # a target that no logit predicts
    outputs, wanted = model(**batch), batch["labels"][:, 1:]
    hits = (outputs.logits[:, :-1].argmax(2) == wanted)[wanted != -100]
    extra = {"fast_model": fast}
    trainer = toy_trainer(tmp_path, model, collator, rows, extra, per_device_eval_batch_size=1)
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == pytest.approx(outputs.loss.item(), abs=1e-4)
    assert metrics["eval_accuracy"] == pytest.approx(hits.double().mean().item())
    assert metrics["eval_accuracy"] > 0
    assert metrics["eval_targets"] == len(hits)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.slow
def test_smoothing_keeps_a_decoders_shift(tmp_path, decoder, fast):
    model, collator, rows = decoder
    model, batch = copy.deepcopy(model), collator.fixed()(rows)
    trainer = toy_trainer(
        tmp_path, model, collator, rows, {"fast_model": fast}, label_smoothing_factor=0.1
    )
    logits, wanted = model(**batch).logits[:, :-1].mT, batch["labels"][:, 1:]
    model.training = True  # but with no dropout in its parts
    # In float32, torch's softmax of transposed logits loses 1e-4 over a vocabulary this large.
    expected = cross_entropy(logits.double(), wanted, label_smoothing=0.1).item()
    assert trainer.compute_loss(model, batch).item() == pytest.approx(expected, abs=5e-5)


def two_heads(kind, family, column):
    rows = [row | {column: number % 2} for number, row in enumerate(ROWS)]
    return kind(tiny_model(family).config), rows


@pytest.mark.parametrize(
    "case",
    [
        (AlbertForPreTraining, "albert", "sentence_order_label"),
        (BertForPreTraining, "bert", "next_sentence_label"),
    ],
)
@pytest.mark.slow
def test_a_second_head_counts_as_in_a_stock_trainer(tmp_path, case):
    model, rows = two_heads(*case)
    arguments = training_arguments(tmp_path, per_device_eval_batch_size=12)
    stock = Trainer(model, arguments, toy_collator().fixed()).predict(rows)
    trainer = MLMTrainer(model, arguments, toy_collator())
    ours = trainer.predict(rows)
    torch.testing.assert_close(ours[:2], stock[:2])
    for loss in (ours.metrics["test_loss"], trainer.evaluate(rows)["eval_loss"]):
        assert loss == pytest.approx(stock.metrics["test_loss"])
    assert np.log(ours.metrics["test_perplexity"]) < ours.metrics["test_loss"] - 0.5

    with pytest.raises(ValueError, match="label smoothing would have to replace it"):
        toy_trainer(tmp_path, model, rows=rows, label_smoothing_factor=0.1).train()
    with pytest.raises(ValueError, match=f"no loss without {case[2]}"):
        toy_trainer(tmp_path, model).train()


class Electra(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = tiny_model("electra")
        self.discriminator = ElectraForPreTraining(self.generator.config)

    def forward(self, input_ids, attention_mask, labels):
        generated, hidden = self.generator(input_ids, attention_mask, labels=labels), labels != -100
        filled = torch.where(hidden, generated.logits.argmax(2), input_ids)
        judged = self.discriminator(filled, attention_mask).logits
        fake = binary_cross_entropy_with_logits(judged, (hidden & (filled != labels)).float())
        return {"loss": generated.loss + 50 * fake, "logits": judged}


def test_a_module_that_needs_labels_evaluates_with_no_metrics_of_other_logits(tmp_path):
    trainer = toy_trainer(tmp_path, Electra(), rows=ROWS, per_device_eval_batch_size=12)
    trainer.train()
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == pytest.approx(trainer.model(**BATCH)["loss"].item())
    assert not [name for name in metrics if "accuracy" in name or "perplexity" in name]


class LogitsOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny_model()

    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids, attention_mask).logits


@pytest.mark.parametrize(
    "make", [LogitsOnly, lambda: tiny_model("modernbert", sparse_prediction=True)]
)
def test_logits_come_for_every_position_and_the_loss_is_their_cross_entropy(tmp_path, make):
    trainer = toy_trainer(tmp_path, make(), rows=ROWS)
    logits, labels, metrics = trainer.predict(ROWS)
    expected = cross_entropy(torch.tensor(logits).mT, torch.tensor(labels)).item()
    assert (metrics["test_loss"], trainer.evaluate()["eval_loss"]) == pytest.approx([expected] * 2)


class Penalised(BertForMaskedLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        outputs = super().forward(input_ids, attention_mask, labels=labels)
        return {"loss": outputs.loss + 100, "logits": outputs.logits}


class TwoReplicas(nn.DataParallel):
    """What DataParallel does with two GPUs, done in turn on the CPU."""

    def forward(self, **inputs):
        halves = zip(*(values.chunk(2) for values in inputs.values()), strict=True)
        replicas = [self.module._replicate_for_data_parallel() for _ in range(2)]
        for replica in replicas:
            replica._parameters = self.module._parameters
        outputs = [
            f(**dict(zip(inputs, x, strict=True))) for f, x in zip(replicas, halves, strict=True)
        ]
        return {"loss": torch.stack([each["loss"] for each in outputs])}


def test_replicas_keep_the_models_own_loss_and_weigh_by_their_targets(tmp_path):
    model = Penalised(tiny_model(initializer_range=0.5).config)
    trainer = toy_trainer(tmp_path, model)
    trainer.args._n_gpu = 2
    for rows in (ROWS, [*ROWS[:2], *[{"input_ids": [2, 3]}] * 2]):  # then one has no target
        batch = toy_collator()(rows)
        loss = trainer.compute_loss(TwoReplicas(model), batch)
        torch.testing.assert_close(loss, model(**batch)["loss"])
        assert loss > 104


@pytest.mark.parametrize("own", [None, lambda _: {"accuracy": 0.25, "mine": 2}])
@pytest.mark.slow
def test_a_search_minimises_the_loss_or_as_in_trainer_the_users_metrics(tmp_path, own):
    pytest.importorskip("optuna")
    arguments = training_arguments(tmp_path, max_steps=1)
    trainer = MLMTrainer(
        None, arguments, toy_collator(), ROWS, ROWS, None, lambda: tiny_model(), compute_metrics=own
    )
    best = trainer.hyperparameter_search(lambda _: {}, n_trials=1, backend="optuna")
    assert best.objective == pytest.approx(2.25 if own else np.log(VOCAB), abs=0.1)


@pytest.mark.parametrize("metric", ["perplexity", "eval_masked_perplexity"])
def test_the_best_perplexity_is_the_lowest(tmp_path, metric):
    every_step = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    settings = {"max_steps": 4, "eval_steps": 1, "learning_rate": 1e-2, **every_step}
    trainer = toy_trainer(tmp_path, rows=ROWS, metric_for_best_model=metric, **settings)
    trainer.train()
    name = "eval_" + metric.removeprefix("eval_")
    values = [entry[name] for entry in trainer.state.log_history if name in entry]
    assert trainer.state.best_metric == min(values) < max(values)
