"""Every loss is asked for its batch's own mean, and MLMTrainer alone weighs it.

tests/fast/test_differential.py draws these choices together. Here each has a test of its own.
"""

import logging

import datasets
import pytest
import torch
from ranks import on_ranks
from support import PAD, tiny_model, toy_collator, toy_rows, training_arguments, weights
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, BertForPreTraining, TrainerCallback

from mlm_collator import DiffusionCollator, MLMTrainer, fast_model
from mlm_collator.fast.checks import changes
from mlm_collator.training import trainer as trainer_module

ROWS = toy_rows(16, 3, 60)
PAIRS = [row | {"next_sentence_label": number % 2} for number, row in enumerate(ROWS)]
TAGGED = [
    row | {"ner_labels": [token % 3 if token > 30 else -100 for token in row["input_ids"]]}
    for row in ROWS
]
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}


def bert():
    return tiny_model(initializer_range=0.3)


def with_pair_head():
    config = bert().config
    torch.manual_seed(0)
    return BertForPreTraining(config)


class ModelsLoss(MLMTrainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


class DividedSum(MLMTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        total = cross_entropy(model(**inputs).logits.mT, labels, reduction="sum")
        return total / num_items_in_batch


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = fast_model(bert())
        self.config = self.inner.config  # which Trainer reads before it smooths labels

    def forward(self, input_ids, attention_mask, labels):
        return self.inner(input_ids, attention_mask, labels=labels)


class Tagger(nn.Module):
    """A second head with a label for each token, and both losses scaled."""

    def __init__(self):
        super().__init__()
        self.inner, self.tags = bert(), nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask, labels, ner_labels):
        outputs = self.inner(input_ids, attention_mask, labels=labels, output_hidden_states=True)
        tagging = cross_entropy(self.tags(outputs.hidden_states[-1]).mT, ner_labels)
        return {"loss": 0.3 * outputs.loss + 0.7 * tagging, "logits": outputs.logits}


SETUPS = {
    "the model's loss, by an override": (ModelsLoss, bert, ROWS, {}),
    "a divided sum": (DividedSum, bert, ROWS, {}),
    "a module that holds a fast model": (MLMTrainer, Holder, ROWS, {}),
    "the same with diffusion": (MLMTrainer, Holder, ROWS, {"cls": DiffusionCollator}),
    "a second head": (MLMTrainer, with_pair_head, PAIRS, {}),
    "a second head, by an override": (ModelsLoss, with_pair_head, PAIRS, {}),
    "a second head for tokens": (MLMTrainer, Tagger, TAGGED, {}),
}


def outcome(name, folder, batch_size, accumulation, **settings):
    """The evaluation's loss, a step's loss, and the weights after it."""
    kind, make, rows, options = SETUPS[name]
    collator = toy_collator(**options).fixed()
    sizes = {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": 3}
    args = training_arguments(
        folder, gradient_accumulation_steps=accumulation, **ONE_STEP | sizes | settings
    )
    trainer = kind(make(), args, lambda examples: collator(examples), rows, rows)
    losses = trainer.evaluate()["eval_loss"], trainer.train().training_loss
    return *losses, weights(trainer.model).numpy()


def one_plain_batch(name):
    _, make, rows, options = SETUPS[name]
    model, batch = make(), dict(toy_collator(**options).fixed()(rows))
    if make is Holder:
        model = bert()
    if options:
        shares, labels = batch.pop("loss_weights"), batch.pop("labels")
        losses = cross_entropy(model(**batch).logits.mT, labels, reduction="none")
        loss = (losses * shares).sum() / shares.sum()
    else:
        loss = model(**batch)["loss"]
    loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    return loss.item(), loss.item(), weights(model).numpy()


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize(("batch_size", "accumulation"), [(4, 4), (1, 16)])
def test_accumulation_gives_one_plain_batchs_loss_and_step(
    tmp_path, name, batch_size, accumulation
):
    found = outcome(name, tmp_path, batch_size, accumulation)
    torch.testing.assert_close(found, one_plain_batch(name), atol=2e-5, rtol=1e-5)


def every_outcome(folder):
    return {name: outcome(name, folder, 4, 2) for name in SETUPS}


@pytest.mark.slow
def test_so_do_two_ranks_whose_last_evaluation_batch_is_filled_up(tmp_path):
    expected = {name: one_plain_batch(name) for name in SETUPS}
    for found in on_ranks(2, every_outcome, tmp_path):
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.slow
def test_so_does_a_compiled_model_with_a_second_head(tmp_path, fresh_compiler):
    found = outcome("a second head", tmp_path, 8, 2, torch_compile_backend="aot_eager")
    torch.testing.assert_close(found, one_plain_batch("a second head"), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", sorted(SETUPS.keys() - {"the same with diffusion"}))
def test_a_batch_with_no_target_adds_only_its_second_heads_share(tmp_path, monkeypatch, name):
    kind, make, rows, options = SETUPS[name]
    empty = {"input_ids": [2, 3]} | {key: [1, 2] for key in rows[0] if key == "ner_labels"}
    monkeypatch.setitem(SETUPS, name, (kind, make, [rows[0] | empty, *rows[1:4]], options))
    found = outcome(name, tmp_path, 1, 4, per_device_eval_batch_size=1)
    torch.testing.assert_close(found, one_plain_batch(name), atol=2e-5, rtol=1e-5)


def test_a_module_that_holds_a_fast_model_gets_its_labels_smoothed(tmp_path):
    def loss(model):
        args = training_arguments(tmp_path, label_smoothing_factor=0.2, **ONE_STEP)
        return MLMTrainer(model, args, toy_collator(), ROWS).train().training_loss

    assert loss(Holder()) == pytest.approx(loss(bert()))


def test_a_wrapper_gets_the_batchs_own_count(tmp_path):
    counts = []

    class Counting(Holder):
        def forward(self, input_ids, attention_mask, labels, num_items_in_batch):
            counts.append((int(num_items_in_batch), int((labels != -100).sum())))
            return self.inner(input_ids, attention_mask, labels=labels)

    args = training_arguments(tmp_path, gradient_accumulation_steps=2, **ONE_STEP)
    MLMTrainer(Counting(), args, toy_collator(), ROWS).train()
    assert all(given == own for given, own in counts)
    assert counts[-1] != counts[-2]


def test_a_batch_is_prepared_once_and_an_unchanged_model_is_not_walked(tmp_path, monkeypatch):
    calls = {"PreparedBatch": 0, "modules_of": 0}
    prepare, walk = trainer_module.PreparedBatch.__init__, changes.modules_of

    def counted(name, function):
        def call(*args, **kwargs):
            calls[name] += trainer.state.global_step >= 2
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(trainer_module.PreparedBatch, "__init__", counted("PreparedBatch", prepare))
    monkeypatch.setattr(changes, "modules_of", counted("modules_of", walk))
    trainer = MLMTrainer(bert(), training_arguments(tmp_path, max_steps=5), toy_collator(), ROWS)
    trainer.train()
    assert calls == {"PreparedBatch": 3, "modules_of": 0}


@pytest.mark.parametrize("place", ["training_step", "compute_loss"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_batch_that_a_subclass_changes_is_read_again(tmp_path, place, in_place):
    def changing(self, model, inputs, *args, **kwargs):
        if not in_place:
            inputs["attention_mask"] = inputs["attention_mask"].clone()
        inputs["attention_mask"][:, 2] = 0
        return getattr(MLMTrainer, place)(self, model, inputs, *args, **kwargs)

    collator = toy_collator().fixed()
    args = training_arguments(tmp_path, per_device_train_batch_size=16, **ONE_STEP)
    trainer = type("Changing", (MLMTrainer,), {place: changing})(
        bert(), args, lambda _: collator(ROWS), ROWS
    )
    batch = collator(ROWS)
    batch["attention_mask"][:, 2] = 0
    assert trainer.train().training_loss == pytest.approx(bert()(**batch).loss.item())


def gemma():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 8}
    config = AutoConfig.for_model(
        "gemma2",
        vocab_size=100,
        final_logit_softcapping=None,
        initializer_range=1.0,
        **sizes,
        **heads,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def cap_logits(model):
    model.config.final_logit_softcapping = 2.0


def double_logits(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)


@pytest.mark.parametrize("change", [cap_logits, double_logits])
def test_a_change_to_the_model_is_noticed_at_the_very_next_step(tmp_path, change):
    class Changing(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 2:
                change(model)

    batch, plain, fast = toy_collator().fixed()(ROWS), gemma(), fast_model(gemma())
    args = training_arguments(tmp_path, max_steps=3, learning_rate=0, logging_steps=1)
    trainer = MLMTrainer(gemma(), args, lambda _: batch, ROWS, callbacks=[Changing()])
    trainer.train()
    before = plain(**batch).loss.item()
    fast(**batch)
    change(plain), change(fast)
    after = plain(**batch).loss.item()
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert logged == pytest.approx([before, before, after], rel=1e-4)
    assert fast(**batch).loss.item() == pytest.approx(after, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "make", "extra", "words"),
    [
        (MLMTrainer, lambda: tiny_model("deberta-v2"), {}, "off: no padding"),
        (ModelsLoss, bert, {}, "your compute_loss"),
        (MLMTrainer, bert, {"compute_loss_func": lambda out, *_, **__: out.logits.sum()}, "_func"),
    ],
)
def test_a_speed_up_that_is_off_is_told_once(tmp_path, caplog, kind, make, extra, words):
    args = training_arguments(tmp_path, max_steps=3)
    trainer = kind(make(), args, toy_collator(), ROWS, ROWS, **extra)
    trainer.train(), trainer.evaluate()
    told = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert sum(words in line for line in told) == 1


def test_so_is_data_parallel(tmp_path, caplog):
    args = training_arguments(tmp_path)
    args._n_gpu = 2
    MLMTrainer(bert(), args, toy_collator())
    assert sum("accelerate launch" in each.message for each in caplog.records) == 1


def accuracy_after_a_gather():
    from accelerate import Accelerator

    accelerator, rows = Accelerator(cpu=True), datasets.Dataset.from_list(toy_rows(8, 20, 20))
    labels = toy_collator(label_pad="pad").fixed()(rows[:])["labels"]
    guesses, labels = accelerator.gather_for_metrics((torch.tensor(rows[:]["input_ids"]), labels))
    return (guesses == labels)[labels != PAD].float().mean().item()


@pytest.mark.slow
def test_gathered_labels_are_compared_with_the_pad_id():
    assert on_ranks(2, accuracy_after_a_gather) == [1, 1]
