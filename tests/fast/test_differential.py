"""Any model, change, collator, loss and loop: the step of a plain reference, or a refusal."""

import random
from dataclasses import dataclass
from functools import partial

import datasets
import pytest
import surgery
import torch
import transformers
from label_handling import LABEL_OPERATIONS, LOSSES, with_loss
from ranks import on_ranks
from support import PAD, tiny_model, toy_collator, toy_rows, training_arguments, weights
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import BertForPreTraining, Trainer
from transformers.modeling_outputs import MaskedLMOutput

from mlm_collator import DiffusionCollator, MLMTrainer, fast_model, pack_dataset

OLD = transformers.__version__ < "5"
FAMILIES = ["bert", "roberta", "electra", "distilbert", "modernbert", "esm", "mpnet", "deberta-v2"]
PACKABLE = ["bert", "roberta", "electra", "mpnet"] + ([] if OLD else ["distilbert", "modernbert"])
PAIR = "next_sentence_label"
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
OVERRIDES = ["super", "the model's loss"]
# Under MLMTrainer, a loss may also be written in these ways, and the model may be wrapped.
OWN_LOSSES = ["a mean", "a divided sum", "a function's mean", "a function's divided sum"]
WRAPPERS = ["a module", "a module with a fast model", "a module that divides a sum"]
SEEDS = range(300)


@dataclass
class Case:
    family: str
    batches: str
    loop: str
    attention: str | None = None
    change: object = surgery.nothing
    used_before: bool = False
    accumulation: int = 1
    smoothing: float = 0
    loss: str | None = None  # how the user's model writes its loss
    operation: str | None = None  # on the labels, in a function around the collator
    is_wrapped: bool = False
    override: str | None = None  # of compute_loss, or else a compute_loss_func
    wrapper: str | None = None
    has_second_head: bool = False
    ranks: int = 1


def draw(seed):
    choose = random.Random(seed).choice
    batches, loop = choose(list(COLLATORS)), choose(LOOPS + LOOPS[:3])
    is_packed = "packed" in batches
    case = Case(choose(PACKABLE if is_packed else FAMILIES), batches, loop)
    case.attention, case.used_before = choose([None, "eager"]), choose([True, True, False])
    case.is_wrapped = choose([True, False])
    if case.is_wrapped:
        case.operation = choose([None, *LABEL_OPERATIONS])
    if "Trainer" in loop:
        case.override = choose([None, None, *OVERRIDES])

    if choose([True, False, False]):
        fitting = [name for name in LOSSES if "pad labels" in batches or "pad id" not in name]
        if "diffusion" in batches and "plain" in loop:  # a loop may weigh such a loss by itself
            fitting.remove("keeps what is not -100")
        case.loss = choose(fitting)
    else:
        by_shape = [] if is_packed else surgery.BY_BATCH + surgery.NEW_TERMS
        case.change = choose(surgery.BY_SEQUENCE + by_shape)
    if case.change is surgery.replace_the_loss_function and not (is_packed and OLD):
        case.family = "modernbert"

    is_unchanged = case.change is surgery.nothing or choose([True, False])
    if "MLM" in loop and case.loss is None and is_unchanged:
        return _with_a_loss_of_its_own(case, choose)

    # Trainer's own arithmetic is no part of this test. It multiplies a plain BERT's loss by the
    # accumulation steps, and so it does a term or an override that takes no notice of the count.
    adds_term = case.change in surgery.NEW_TERMS
    ignores_count = "MLM" not in loop and (adds_term or case.override == "the model's loss")
    if "plain" not in loop and not ignores_count:
        case.accumulation = choose([1, 2])
    replaces_loss = adds_term or case.change is surgery.replace_the_loss_function
    if "Trainer" in loop and not replaces_loss and case.override != "the model's loss":
        case.smoothing = choose([0, 0, 0.1])
    if "MLM" not in loop and (case.override or (OLD and case.smoothing)):
        case.accumulation = 1  # it may then average each batch by itself
    return case


def _with_a_loss_of_its_own(case, choose):
    case.change, case.accumulation, case.ranks = surgery.nothing, choose([1, 2]), choose([1, 2])
    is_weighted, is_packed = "diffusion" in case.batches, "packed" in case.batches
    overrides = ["super"] if is_weighted else [*OVERRIDES, *OWN_LOSSES]
    case.override = choose([None, choose(overrides), choose(overrides)])
    if case.override in OWN_LOSSES:
        return case
    if is_weighted or is_packed or choose([True, False]):
        case.wrapper = choose(WRAPPERS[:2] if is_weighted or case.override else WRAPPERS)
        case.family = "bert" if is_packed else case.family  # nothing shows where positions start
    else:
        case.family, case.has_second_head = "bert", True
    return case


def cross_entropy_as(way, logits, labels, count):
    if way.endswith("sum"):
        return cross_entropy(logits.mT, labels, reduction="sum") / count
    return cross_entropy(logits.mT, labels)


class Wrapper(torch.nn.Module):
    def __init__(self, model, way):
        super().__init__()
        self.inner, self.way = fast_model(model) if "fast" in way else model, way

    def forward(self, input_ids, attention_mask, labels, position_ids=None, **count):
        inputs = {} if position_ids is None else {"position_ids": position_ids}
        if "sum" not in self.way:
            return self.inner(input_ids, attention_mask=attention_mask, labels=labels, **inputs)
        logits = self.inner(input_ids, attention_mask=attention_mask, **inputs).logits
        loss = cross_entropy_as(self.way, logits, labels, count.get("num_items_in_batch", 1))
        return MaskedLMOutput(loss, logits)


def model_of(case):
    # In transformers 4, ESM's token dropout counts the padding, so batching changes its loss.
    is_batch_dependent = case.family == "esm" and transformers.__version__ < "5"
    settings = {"token_dropout": False} if is_batch_dependent else {}
    model = tiny_model(case.family, case.attention, initializer_range=0.3, **settings)
    return BertForPreTraining(model.config) if case.has_second_head else model


def joined(batches):
    """One plain batch."""
    fillers = {"labels": -100}
    return {
        name: torch.cat([batch[name] for batch in batches])
        if batches[0][name].ndim == 1
        else pad_sequence(
            [row for batch in batches for row in batch[name]], True, fillers.get(name, 0)
        )
        for name in batches[0]
    }


def unpacked(batch):
    """Plain tensors with a sequence in each row, and labels padded with -100."""
    names = batch.keys() & {"input_ids", "attention_mask", "labels", "loss_weights", PAIR}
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


def reference_step(case, batches):
    """A plain model with transformers' own loss, on plain tensors."""
    model = model_of(case)
    model = case.change(model) or model
    batches, total = [*map(unpacked, batches)], 0
    if case.change not in surgery.BY_BATCH + surgery.NEW_TERMS:
        batches = [joined(batches)]
    shares = [batch.pop("loss_weights", 1) * (batch["labels"] != -100) for batch in batches]
    for batch, share in zip(batches, shares, strict=True):
        outputs, labels = model(**batch), batch["labels"]
        logits = outputs[1].mT
        extra = outputs.loss - cross_entropy(logits, labels)
        losses = cross_entropy(logits, labels, reduction="none", label_smoothing=case.smoothing)
        loss = ((losses + extra) * share).sum() / sum(each.sum() for each in shares)
        loss.backward()
        total += loss.item()
    torch.optim.SGD(model.parameters(), 1).step()
    return total, weights(model)


def own_step(model, batches):
    count, total = sum((unpacked(batch)["labels"] != -100).sum() for batch in batches), 0
    for batch in batches:
        batch = dict(batch) | ({"num_items_in_batch": count} if len(batches) > 1 else {})
        is_narrow = OLD or type(model).__name__ == "Own"  # it takes no unknown argument
        if is_narrow and not hasattr(model, "accepts_loss_kwargs"):
            batch = {name: batch[name] for name in batch.keys() - {"packed", "loss_weights"}}
        loss = model(**batch).loss
        loss.backward()
        total += loss.item()
    torch.optim.SGD(model.parameters(), 1).step()
    return total


def collate_function(case):
    collator = COLLATORS[case.batches]().fixed()
    if not case.is_wrapped:
        return collator

    def collate(examples):
        batch = collator(examples)
        if case.operation is not None:
            batch["labels"] = LABEL_OPERATIONS[case.operation](batch["labels"])
        return batch

    return collate


def trainer_class(case, seen):
    class Recording(MLMTrainer if "MLMTrainer" in case.loop else Trainer):
        def training_step(self, model, inputs, *rest):
            seen.append(dict(inputs))
            return super().training_step(model, inputs, *rest)

    class Overriding(Recording):
        def compute_loss(self, model, inputs, return_outputs=False, **count):
            if case.override == "super":
                return super().compute_loss(model, inputs, return_outputs, **count)
            if case.override in OWN_LOSSES:
                labels = inputs.pop("labels")
                return loss_function(model(**inputs), labels, **count)
            outputs = model(**inputs)
            return (outputs.loss, outputs) if return_outputs else outputs.loss

    def loss_function(outputs, labels, num_items_in_batch):
        return cross_entropy_as(case.override, outputs.logits, labels, num_items_in_batch)

    kind = Recording if case.override is None else Overriding
    if "function" in (case.override or ""):
        kind = partial(Recording, compute_loss_func=loss_function)
    return partial(kind, fast_model=False) if "not fast" in case.loop else kind


def step(case, folder):
    """The loss of one step, the weights after it, and its batches."""
    model = model_of(case)
    if case.wrapper is not None:
        model = Wrapper(model, case.wrapper)
    if case.loss is not None:
        model = with_loss(model, LOSSES[case.loss])
    if case.loop in ("own", "Trainer"):
        fast_model(model)
    rows = pack_dataset(ROWS, 64) if "packed" in case.batches else ROWS
    if case.has_second_head:
        rows = rows.add_column(PAIR, [number % 2 for number in range(len(rows))])
    size = len(rows) // (case.accumulation * case.ranks)
    collate, seen = collate_function(case), []
    args = training_arguments(
        folder,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=case.accumulation,
        label_smoothing_factor=case.smoothing,
        logging_nan_inf_filter=False,
        **{"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1},
    )
    kind = trainer_class(case, seen)
    trainer = kind(model, args, collate, rows)
    if case.used_before and "MLMTrainer" in case.loop:
        trainer.evaluate(rows)
    elif case.used_before:
        model(**toy_collator(label_pad="pad" if "pad labels" in case.batches else -100)(ROWS[:3]))
    if (other := case.change(model)) is not None:
        model, trainer = other, kind(other, args, collate, rows)
    if "own" not in case.loop:
        return trainer.train().training_loss, weights(model), seen
    batches = [collate(rows[at * size : (at + 1) * size]) for at in range(case.accumulation)]
    return own_step(model, batches), weights(model), batches


def assert_right(case, loss, trained, batches):
    expected_loss, expected_weights = reference_step(case, batches)
    assert loss == pytest.approx(expected_loss, rel=1e-5), case
    torch.testing.assert_close(trained, expected_weights, atol=1e-4, rtol=1e-4, msg=str(case))


SEEDS_FOR_RANKS = [seed for seed in range(1200) if draw(seed).ranks == 2][:60]


def steps_of_a_rank(folder):
    """As arrays, which outlive this process."""
    outcomes = (step(draw(seed), folder) for seed in SEEDS_FOR_RANKS)
    return [
        (
            loss,
            trained.numpy(),
            [{k: v.numpy() for k, v in unpacked(each).items()} for each in seen],
        )
        for loss, trained, seen in outcomes
    ]


@pytest.mark.slow
def test_a_step_of_two_ranks_is_that_of_one_plain_batch(tmp_path):
    for seed, *ranks in zip(SEEDS_FOR_RANKS, *on_ranks(2, steps_of_a_rank, tmp_path), strict=True):
        batches = [batch for _, _, seen in ranks for batch in seen]
        for loss, trained, _ in ranks:
            assert_right(draw(seed), loss, torch.from_numpy(trained), batches)


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if draw(seed).ranks == 1])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_step_is_that_of_the_plain_model_or_is_refused(tmp_path, seed):
    case, refusal = draw(seed), None
    try:
        outcome = step(case, tmp_path)
    except (ValueError, TypeError) as error:  # the second from a plain model of transformers 4
        refusal = str(error)
    if refusal is None:
        assert_right(case, *outcome)
    elif "diffusion" in case.batches:
        assert "loss_weights" in refusal or "packed" in refusal, case
    else:
        assert ("packed" in case.batches, "plain" in case.loop) == (True, True), (case, refusal)
        assert "fast_model" in refusal


@pytest.mark.parametrize("batches", ["diffusion", "packed diffusion"])
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    ("loop", "accumulation", "override"),
    [("own", 1, None), ("Trainer", 1, None), ("MLMTrainer", 2, None), ("MLMTrainer", 2, "super")],
)
def test_diffusion_is_not_refused_where_the_docs_say_that_it_trains(
    tmp_path, batches, is_wrapped, loop, accumulation, override
):
    settings = {"accumulation": accumulation, "is_wrapped": is_wrapped, "override": override}
    case = Case("bert", batches, loop, **settings)
    assert_right(case, *step(case, tmp_path))


def test_the_draws_cover_every_choice():
    cases = [draw(seed) for seed in SEEDS]
    assert len({(case.batches, case.loop) for case in cases}) == len(COLLATORS) * len(LOOPS)
    changes = {case.change for case in cases if "plain" not in case.loop}
    assert changes == {*surgery.BY_SEQUENCE, *surgery.BY_BATCH, *surgery.NEW_TERMS}
    padded = [case for case in cases if "pad labels" in case.batches]
    assert {case.loss for case in padded} == {None, *LOSSES}
    assert {case.operation for case in cases} == {None, *LABEL_OPERATIONS}
    assert {case.override for case in padded} >= {None, *OVERRIDES}
    on_two_ranks = [*map(draw, SEEDS_FOR_RANKS)]
    assert {case.override for case in on_two_ranks} == {None, *OVERRIDES, *OWN_LOSSES}
    assert {case.wrapper for case in on_two_ranks} == {None, *WRAPPERS}
    assert {case.accumulation for case in on_two_ranks if case.has_second_head} == {1, 2}
