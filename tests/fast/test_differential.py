"""Any model, change, collator and loop: the step of a plain reference, or a refusal."""

import random
from collections import namedtuple
from functools import partial

import datasets
import pytest
import surgery
import torch
import transformers
from support import PAD, tiny_model, toy_collator, toy_rows, training_arguments, weights
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer

from mlm_collator import DiffusionCollator, MLMTrainer, fast_model, pack_dataset

OLD = transformers.__version__ < "5"
FAMILIES = ["bert", "roberta", "electra", "distilbert", "modernbert", "esm", "mpnet", "deberta-v2"]
PACKABLE = ["bert", "roberta", "electra", "mpnet"] + ([] if OLD else ["distilbert", "modernbert"])
ROWS = datasets.Dataset.from_list(toy_rows(12, 3, 30))
COLLATORS = {
    "ordinary": toy_collator,
    "pad labels": partial(toy_collator, label_pad="pad"),
    "packed": toy_collator,
    "packed pad labels": partial(toy_collator, label_pad="pad"),
    "diffusion": partial(toy_collator, cls=DiffusionCollator),
    "packed diffusion": partial(toy_collator, cls=DiffusionCollator),
}
LOOPS = ["own", "Trainer", "MLMTrainer", "MLMTrainer, not fast", "own, plain", "Trainer, plain"]
SEEDS = range(240)
Case = namedtuple("Case", "family attention change used_before batches loop accumulation smoothing")


def draw(seed):
    choose = random.Random(seed).choice
    batches, loop = choose(list(COLLATORS)), choose(LOOPS + LOOPS[:3])
    packed = "packed" in batches
    change = choose(surgery.BY_SEQUENCE + ([] if packed else surgery.BY_BATCH + surgery.NEW_TERMS))
    family = choose(PACKABLE if packed else FAMILIES)
    if change is surgery.replace_the_loss_function and not (packed and OLD):
        family = "modernbert"
    # A stock Trainer multiplies a plain BERT's loss by the accumulation steps, whatever the batch.
    # A term that a user adds around the model is outside of its share of the step.
    outside = "plain" in loop or (change in surgery.NEW_TERMS and "MLM" not in loop)
    accumulation = 1 if outside else choose([1, 2])
    replaces_loss = change in (*surgery.NEW_TERMS, surgery.replace_the_loss_function)
    smoothing = choose([0, 0, 0.1]) if "Trainer" in loop and not replaces_loss else 0
    if OLD and smoothing and "MLM" not in loop:  # its smoother averages each batch by itself
        accumulation = 1
    attention, used_before = choose([None, "eager"]), choose([True, True, False])
    return Case(family, attention, change, used_before, batches, loop, accumulation, smoothing)


def refusal(case):
    """What the error must say, if there has to be one."""
    weighted, ours = "diffusion" in case.batches, "MLMTrainer" in case.loop
    if "plain" in case.loop:
        return "fast_model" if weighted or "packed" in case.batches else None
    if not ours and case.smoothing and weighted:
        return "fast_model.*MLMTrainer"
    if (
        weighted
        and case.change is surgery.replace_the_loss_function
        and case.family == "modernbert"
    ):
        return "not just the cross-entropy"
    if weighted and ours and case.change is surgery.add_a_term_around_forward:
        return "not just the cross-entropy"
    if weighted and not ours and case.accumulation > 1:
        return "fast_model.*MLMTrainer"
    return None


def unpacked(batch):
    """Plain tensors with a sequence in each row, and labels padded with -100."""
    names = batch.keys() & {"input_ids", "attention_mask", "labels", "loss_weights"}
    columns = {name: torch.tensor(batch[name].tolist()) for name in names}
    columns["labels"][columns["labels"] == PAD] = -100
    if "position_ids" not in batch:
        return columns
    real = columns["attention_mask"] == 1
    starts = (torch.tensor(batch["position_ids"].tolist())[real] == 0).nonzero()[1:, 0]
    return {
        name: pad_sequence(values[real].tensor_split(starts), True, -100 * (name == "labels"))
        for name, values in columns.items()
    }


def reference_step(model, batches, smoothing):
    batches, total = [*map(unpacked, batches)], 0
    shares = [batch.pop("loss_weights", 1) * (batch["labels"] != -100) for batch in batches]
    for batch, share in zip(batches, shares, strict=True):
        outputs, labels = model(**batch), batch["labels"]
        extra = outputs.loss - cross_entropy(outputs.logits.mT, labels)
        losses = cross_entropy(
            outputs.logits.mT, labels, reduction="none", label_smoothing=smoothing
        )
        loss = ((losses + extra) * share).sum() / sum(each.sum() for each in shares)
        loss.backward()
        total += loss.item()
    torch.optim.SGD(model.parameters(), 1).step()
    return total


def own_step(model, batches):
    count, total = sum((unpacked(batch)["labels"] != -100).sum() for batch in batches), 0
    for batch in batches:
        batch = dict(batch) | ({"num_items_in_batch": count} if len(batches) > 1 else {})
        if OLD and not hasattr(model, "accepts_loss_kwargs"):  # it takes no unknown argument
            batch = {name: batch[name] for name in batch.keys() - {"packed", "loss_weights"}}
        loss = model(**batch).loss
        loss.backward()
        total += loss.item()
    torch.optim.SGD(model.parameters(), 1).step()
    return total


def step(case, folder, seen):
    """The loss of one step, and the model after it."""
    model = tiny_model(case.family, case.attention, initializer_range=0.3)
    model = fast_model(model) if case.loop in ("own", "Trainer") else model
    rows = pack_dataset(ROWS, 64) if "packed" in case.batches else ROWS
    size, collator = len(rows) // case.accumulation, COLLATORS[case.batches]().fixed()
    settings = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
    args = training_arguments(
        folder,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=case.accumulation,
        label_smoothing_factor=case.smoothing,
        logging_nan_inf_filter=False,
        **settings,
    )

    def collate(examples):
        seen.append(collator(examples))
        return seen[-1]

    kind = partial(MLMTrainer, fast_model="not fast" not in case.loop)
    kind = kind if "MLMTrainer" in case.loop else Trainer
    trainer = kind(model, args, collate, rows)
    if case.used_before and "MLMTrainer" in case.loop:
        trainer.evaluate(rows)
    elif case.used_before:
        model(**toy_collator()(ROWS[:3]))
    seen.clear()
    if (other := case.change(model)) is not None:
        model, trainer = other, kind(other, args, collate, rows)
    if "own" in case.loop:
        parts = [rows[at * size : (at + 1) * size] for at in range(case.accumulation)]
        return own_step(model, [*map(collate, parts)]), model
    return trainer.train().training_loss, model


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_step_is_that_of_the_plain_model_or_is_refused(tmp_path, seed):
    case, seen = draw(seed), []
    if (message := refusal(case)) is not None:
        # A plain model of transformers 4 refuses the unknown column by itself.
        with pytest.raises((ValueError, TypeError), match=f"{message}|argument 'loss_weights'"):
            step(case, tmp_path, seen)
        return
    loss, model = step(case, tmp_path, seen)
    plain = tiny_model(case.family, case.attention, initializer_range=0.3)
    plain = case.change(plain) or plain
    expected = reference_step(plain, seen[: case.accumulation], case.smoothing)
    assert loss == pytest.approx(expected, rel=1e-5), case
    torch.testing.assert_close(weights(model), weights(plain), atol=1e-4, rtol=1e-4, msg=str(case))


def test_the_draws_cover_every_change_and_batch_in_every_loop():
    cases = [draw(seed) for seed in SEEDS]
    assert len({(case.batches, case.loop) for case in cases}) == len(COLLATORS) * len(LOOPS)
    trained = {case.change for case in cases if "plain" not in case.loop and not refusal(case)}
    assert trained == {*surgery.BY_SEQUENCE, *surgery.BY_BATCH, *surgery.NEW_TERMS}
