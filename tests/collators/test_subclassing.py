"""Code written for the stock collator, which is a dataclass, works with ours."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from support import MASK, outcome, same_batch, toy_collator, toy_rows, with_words
from transformers import DataCollatorForLanguageModeling

from mlm_collator import MLMCollator
from mlm_collator.collators.options import Options
from mlm_collator.collators.randomness import Step

ROWS = with_words(toy_rows(4, 100, 100))


@dataclasses.dataclass
class Doubling(MLMCollator):
    factor: float = 2.0

    def __post_init__(self):
        self.mlm_probability *= self.factor
        super().__post_init__()


@dataclasses.dataclass
class WithoutSuper(MLMCollator):
    def __post_init__(self):
        self.mlm_probability = 0.3


def test_it_is_a_stock_collator_with_a_field_for_each_option(bert):
    collator = MLMCollator(bert)
    assert isinstance(collator, DataCollatorForLanguageModeling)
    defaults = {field.name: field.default for field in dataclasses.fields(collator)}
    assert dataclasses.asdict(Options()).items() <= defaults.items()
    assert len({collator, MLMCollator(bert)}) == 2


@pytest.mark.parametrize("kind", [Doubling, WithoutSuper])
def test_a_dataclass_subclass_has_its_post_init_run(kind):
    collator = toy_collator(cls=kind, whole_word_mask=False)
    for each in (collator, collator.fixed(), pickle.loads(pickle.dumps(collator))):
        assert outcome(each(ROWS))[0].sum(1).tolist() == [30] * 4
    assert toy_collator(cls=kind, whole_word_mask=True).options.unit == "word"


@pytest.mark.parametrize(
    ("before", "changes", "unit"),
    [
        ({}, {"whole_word_mask": True}, "word"),
        ({"whole_word_mask": True}, {"whole_word_mask": False}, "token"),
        ({"unit": "word"}, {"whole_word_mask": False}, "token"),
        ({"whole_word_mask": True}, {"unit": "token"}, "token"),
        ({"whole_word_mask": True}, {"unit": "span"}, "span"),
        ({"unit": "span"}, {"mlm_probability": 0.4}, "span"),
        ({"unit": "word"}, {"mlm_probability": 0.4}, "word"),
    ],
)
def test_replace_changes_what_it_is_told_to_and_nothing_else(before, changes, unit):
    original = toy_collator(**before).fixed(3)
    replaced = dataclasses.replace(original, **changes)
    expected = toy_collator(unit=unit, mlm_probability=changes.get("mlm_probability", 0.15))
    assert same_batch(replaced(ROWS), expected.fixed(3)(ROWS))
    assert replaced.whole_word_mask == (unit == "word")
    assert original.options == toy_collator(**before).options


def test_replace_takes_another_tokenizer_and_checks_the_new_values(bert):
    assert dataclasses.replace(toy_collator(), tokenizer=bert).vocabulary.size == len(bert)
    with pytest.raises(ValueError, match="from 0 to 1"):
        dataclasses.replace(MLMCollator(bert), mlm_probability=15)


class OwnHalves(MLMCollator):
    def pad(self, examples):
        return super().pad([{"input_ids": row["input_ids"][:21]} for row in examples])

    def mask(self, batch):
        return {**super().mask(batch), "seen": 1}


@pytest.mark.parametrize("kind", [None, "pt", "np"])
def test_a_call_goes_through_a_subclasss_pad_and_mask(kind):
    batch = toy_collator(cls=OwnHalves)(ROWS, kind)
    assert (batch["input_ids"].shape, batch["seen"]) == ((4, 21), 1)
    assert isinstance(batch["labels"], np.ndarray) == (kind == "np")


class Sampling(MLMCollator):
    def torch_mask_tokens(self, inputs, special_tokens_mask=None, offset_mapping=None):
        chosen = torch.rand(inputs.shape, generator=self.generator) < 0.5
        return inputs.masked_fill(chosen, MASK), inputs.masked_fill(~chosen, -100)


def test_a_subclass_that_samples_with_the_generator_follows_the_seed():
    one, twin = (toy_collator(cls=Sampling, seed=1) for _ in range(2))
    assert same_batch(first := one(ROWS), twin(ROWS))
    assert not same_batch(first, one(ROWS))


def test_a_view_shares_every_attribute_and_a_copy_none():
    collator = toy_collator()
    view, fixed = collator.at(Step.of_epoch(0, 0)), collator.fixed()
    collator.mlm_probability, view.note = 0.4, "kept"
    assert [outcome(each(ROWS))[0].sum() for each in (view, fixed)] == [160, 60]
    assert collator.note == "kept"
    assert same_batch(view(ROWS), copy.deepcopy(view)(ROWS))
    assert same_batch(view.fixed()(ROWS), collator.fixed()(ROWS))


def test_a_plan_is_frozen_and_depends_only_on_what_it_is_told():
    collator = toy_collator(return_tensors="np")
    plan, batch, step = collator.plan, collator.pad(ROWS), Step.of_epoch(1, 2)
    before = plan.decide(batch, step).targets
    collator.mlm_probability = 0.4
    collator(ROWS)
    assert np.array_equal(plan.decide(batch, step).targets, before)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.label_pad = 0
