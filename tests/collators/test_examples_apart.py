"""Rows that were masked already, rows that only a prompt tells apart, and labml's exact counts."""

import copy

import numpy as np
import pytest
import torch
from support import CLS, MASK, PAD, SEP, load_tokenizer, toy_collator, toy_rows, toy_spans, unpadded
from transformers import DataCollatorForTokenClassification

from mlm_collator import MLM, DiffusionCollator, MLMCollator

ANSWER = list(range(10, 50))
COLLATORS = {
    "tokens": toy_collator,
    "diffusion": lambda: toy_collator(cls=DiffusionCollator),
    "spans": toy_spans,
}


class WithHook(MLMCollator):
    def torch_mask_tokens(self, inputs, special_tokens_mask=None):
        return super().torch_mask_tokens(inputs, special_tokens_mask)


@pytest.mark.parametrize("kind", [MLMCollator, DiffusionCollator, WithHook])
@pytest.mark.parametrize("label_pad", [-100, "pad"])
def test_masked_rows_are_refused(kind, label_pad):
    masked = unpadded(toy_collator(label_pad=label_pad)(toy_rows(8, 20, 30)))
    rows = [{"input_ids": inputs, "labels": labels} for inputs, labels in masked]
    with pytest.raises(ValueError, match=r"masked already.*DataCollatorForTokenClassification"):
        toy_collator(cls=kind)(rows)


def test_the_collator_that_the_refusal_names_only_pads(bert):
    masked = unpadded(MLMCollator(bert)([bert("tea " * 20), bert("no tea")]))
    rows = [{"input_ids": inputs, "labels": labels} for inputs, labels in masked]
    assert unpadded(DataCollatorForTokenClassification(bert)(rows)) == masked


def test_a_mask_token_in_the_text_is_no_sign_of_masking():
    ids = [CLS, MASK, *ANSWER, SEP]
    for labels in (ids, [-100, -100, *ANSWER, -100]):
        assert (toy_collator()([{"input_ids": ids, "labels": labels}])["labels"] != -100).sum() == 6


def prompted(prompt):
    return {"input_ids": [CLS, *prompt, *ANSWER, SEP], "labels": [-100] * 3 + ANSWER + [-100]}


@pytest.mark.parametrize("name", COLLATORS)
def test_examples_that_differ_only_in_their_prompts_have_fixed_masks_of_their_own(name):
    collator = COLLATORS[name]().fixed()
    rows = [prompted([first, second]) for first in range(60, 66) for second in range(60, 66)]
    labels = [tuple(row) for row in collator(rows)["labels"].tolist()]
    assert len(set(labels)) >= 33  # of 36: there are only so many ways to lay two spans
    alone = collator(rows[7:8])["labels"][0].tolist()
    assert list(labels[7][: len(alone)]) == alone


def test_rows_with_no_protected_text_keep_their_fixed_masks_beside_those_with_some():
    bare = {"input_ids": [CLS, *ANSWER, SEP]}
    labelled = bare | {"labels": [-100, *ANSWER, -100]}
    collator = toy_collator().fixed()
    assert unpadded(collator([labelled, prompted([60, 61])]))[0] == unpadded(collator([bare]))[0]


def test_a_prompt_does_not_change_the_masks_of_training():
    batch = toy_collator().per_epoch(0)([prompted([60, 61]), prompted([62, 63])])
    assert batch["labels"][0].equal(batch["labels"][1])


def test_the_pad_id_cannot_pad_labels_where_it_is_a_target_too():
    tokenizer = copy.deepcopy(load_tokenizer("gpt2"))
    tokenizer.pad_token = tokenizer.eos_token
    for label_pad in ("pad", tokenizer.eos_token_id):
        with pytest.raises(ValueError, match="ambiguous"):
            MLMCollator(tokenizer, mlm=False, label_pad=label_pad)
    assert toy_collator(mlm=False, label_pad="pad")([[5, 6], [7]])["labels"].tolist()[1] == [7, PAD]


def exact(**options):
    ids = {"padding_token": PAD, "mask_token": MASK, "no_mask_tokens": [CLS], "n_tokens": 50}
    return MLM(**ids | {"strategy": "exact"} | options)


@pytest.mark.parametrize("batch_first", [False, True])
def test_labmls_class_gives_exact_counts_along_the_sequence(batch_first):
    torch.manual_seed(0)
    rows = torch.randint(3, 50, (1, 120)).repeat(2000, 1)
    rows[:, 100:] = PAD
    given = rows if batch_first else rows.T.contiguous()
    results = exact(batch_first=batch_first)(given)
    assert [(each.shape, each.is_contiguous()) for each in results] == [(given.shape, True)] * 2

    inputs, labels = (each.numpy() if batch_first else each.numpy().T for each in results)
    targets, masked, kept = labels != PAD, inputs == MASK, (inputs == labels) & (labels != PAD)
    assert (set(targets.sum(1)), set(masked.sum(1)), set(kept.sum(1))) == ({15}, {12}, {1, 2})
    assert kept.sum() / targets.sum() == pytest.approx(0.1, abs=0.003)
    assert inputs[targets & ~masked].min() > CLS
    assert len(np.unique(targets, axis=0)) == len(rows)


def test_labmls_class_refuses_what_it_cannot_make_exact():
    with pytest.raises(ValueError, match="strategy must be"):
        exact(strategy="Exact")
    with pytest.raises(ValueError, match="add up"):
        exact(randomize_prob=0.6, no_change_prob=0.6)
    with pytest.raises(ValueError, match="id 50"):
        exact()(torch.tensor([5, 50]))
