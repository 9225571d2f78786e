"""The collator in the stock one's place: its arguments, input forms, padding and hooks."""

import copy
import inspect
import sys

import datasets
import numpy as np
import pytest
import torch
from support import (
    CLS,
    MASK,
    PAD,
    SEP,
    load_tokenizer,
    outcome,
    run,
    same_batch,
    toy_collator,
    toy_rows,
)  # fmt: skip
from torch.utils.data import DataLoader
from transformers import DataCollatorForLanguageModeling

from mlm_collator import MLMCollator

TEXTS = ["the kettle is broken", "a much longer sentence about the kettle, which is still broken"]


def test_takes_the_stock_arguments_in_the_stock_order(bert):
    stock = inspect.signature(DataCollatorForLanguageModeling).parameters.values()
    stock = [p for p in stock if not p.name.startswith("tf_")]
    ours = inspect.signature(MLMCollator).parameters.values()
    positional = [p for p in ours if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert [(p.name, p.default) for p in positional] == [(p.name, p.default) for p in stock]
    collator, peer = MLMCollator(bert), DataCollatorForLanguageModeling(bert)
    assert all(getattr(collator, p.name) == getattr(peer, p.name) for p in stock)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["pt", "np"])
@pytest.mark.parametrize("options", [{"mlm": False}, {"mlm_probability": 0.0}])
def test_pads_as_the_stock_collator_does(side, kind, options):
    tokenizer = load_tokenizer("bert", padding_side=side)
    rows = [tokenizer(text, "second part") for text in TEXTS]
    options = options | {"pad_to_multiple_of": 8, "return_tensors": kind}
    ours = MLMCollator(tokenizer, **options)(rows)
    stock = DataCollatorForLanguageModeling(tokenizer, **options)(rows)
    assert same_batch(ours, stock)
    assert all(type(ours[k]) is type(stock[k]) and ours[k].dtype == stock[k].dtype for k in stock)


FORMS = {
    "lists": lambda ids: ids,
    "tuples": lambda ids: tuple(map(tuple, ids)),
    "arrays": lambda ids: [np.array(row, np.uint16) for row in ids],
    "int32 tensors": lambda ids: [torch.tensor(row, dtype=torch.int32) for row in ids],
    "rows of tensors": lambda ids: [{"input_ids": torch.tensor(row)} for row in ids],
    "columns": lambda ids: {"input_ids": ids},
    "a dataset slice": lambda ids: datasets.Dataset.from_dict({"input_ids": ids})[:8],
    "a padded tensor": lambda ids: torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, ids)], True),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_input_form_gives_the_same_batch_and_stays_unchanged(form):
    ids, collator = [row["input_ids"] for row in toy_rows(5)], toy_collator().fixed()
    examples = FORMS[form](ids)
    before = repr(copy.deepcopy(examples))
    batch = collator(examples)
    assert same_batch(batch, collator([{"input_ids": row} for row in ids]))
    assert batch["attention_mask"].sum(1).tolist() == list(map(len, ids))
    assert {tensor.dtype for tensor in batch.values()} == {torch.int64}
    assert repr(examples) == before


def test_works_as_a_transform_and_in_a_loader():
    dataset, collator = datasets.Dataset.from_list(toy_rows(8)), toy_collator().fixed()
    loaded = next(iter(DataLoader(dataset, 8, collate_fn=collator)))
    dataset.set_transform(collator)
    assert same_batch(dataset[:8], loaded)
    assert (dataset[3]["labels"] != -100).any()


def test_pads_every_column_that_follows_the_tokens():
    rows = [
        {"input_ids": [5] * n, "labels": [5] * n, "position_ids": list(range(n))}
        | {"offset_mapping": [(0, 1)] * n, "weights": [0.5] * n, "id": n, "text": "x"}
        for n in (3, 4)
    ]
    batch = toy_collator(mlm_probability=1.0)(rows)
    assert batch["labels"].tolist() == [[5, 5, 5, -100], [5, 5, 5, 5]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0], [0, 1, 2, 3]]
    assert batch["weights"].tolist() == [[0.5, 0.5, 0.5, 0], [0.5] * 4]
    assert (batch["id"].tolist(), batch["text"]) == ([3, 4], ["x", "x"])
    assert toy_collator().pad(rows)["offset_mapping"].shape == (2, 4, 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_length": 4}, [[CLS, 7, 8, SEP], [CLS, 7, SEP, PAD], [4, 5, 6, 7]]),
        (
            {"max_length": 6, "padding": "max_length"},
            [[CLS, 7, 8, 9, SEP, PAD], [CLS, 7, SEP, PAD, PAD, PAD], [4, 5, 6, 7, 8, PAD]],
        ),
    ],
)
def test_truncation_keeps_the_closing_token(options, expected):
    rows = [[CLS, 7, 8, 9, SEP], [CLS, 7, SEP], [4, 5, 6, 7, 8]]
    assert toy_collator(mlm_probability=0, **options)(rows)["input_ids"].tolist() == expected


def test_works_with_ten_ids_and_no_tokenizer():
    collator = MLMCollator.from_ids(vocab_size=10, pad_token_id=0, mask_token_id=1, label_pad="pad")
    batch = collator([[2, 3, 4, 5, 6], [7, 8]] * 500)
    assert batch["input_ids"].max() == 9
    assert (batch["labels"] != 0).sum(1).tolist() == [1] * 1000


def test_a_real_end_of_text_keeps_its_label_when_it_is_also_the_padding():
    gpt2 = load_tokenizer("gpt2", pad_token="<|endoftext|>")
    eos = gpt2.eos_token_id
    batch = MLMCollator(gpt2, mlm=False)([[10, eos], [10, 11, 12, eos]])
    assert batch["labels"].tolist() == [[10, eos, -100, -100], [10, 11, 12, eos]]


@pytest.mark.parametrize(("mask", "random"), [(0.8, 0.2), (0.9, 0.1)])
def test_numpy_output_with_nothing_kept(mask, random):
    collator = toy_collator(mask_replace_prob=mask, random_replace_prob=random, return_tensors="np")
    batch = collator(toy_rows(200, 100, 100))
    target, _, _, kept = outcome(batch)
    assert isinstance(batch["labels"], np.ndarray)
    assert (target.sum(), kept.sum()) == (3000, 0)


def test_masking_a_padded_batch_leaves_it_untouched():
    collator, rows = toy_collator().fixed(), toy_rows(6)
    ids = collator.pad(rows)["input_ids"]
    before = ids.clone()
    for inputs, labels in (
        collator.torch_mask_tokens(ids),
        collator.numpy_mask_tokens(ids.numpy()),
    ):
        assert np.array_equal(inputs, collator(rows)["input_ids"])
        assert np.array_equal(labels, collator(rows)["labels"])
    assert torch.equal(ids, before)


def test_a_subclass_masks_its_own_way():
    class FirstToken(MLMCollator):
        def torch_mask_tokens(self, inputs, special_tokens_mask=None, offset_mapping=None):
            assert special_tokens_mask.tolist() == [[True, False, False, True]]
            labels = torch.full_like(inputs, -100)
            labels[:, 1] = inputs[:, 1]
            inputs[:, 1] = MASK
            return inputs, labels

    batch = toy_collator(cls=FirstToken)([[CLS, 7, 8, SEP]])
    assert batch["input_ids"].tolist() == [[CLS, MASK, 8, SEP]]
    assert batch["labels"].tolist() == [[-100, 7, -100, -100]]


def test_a_subclass_that_calls_super_masks_as_its_parent(bert):
    class Same(MLMCollator):
        def torch_mask_tokens(self, inputs, special_tokens_mask=None, offset_mapping=None):
            return super().torch_mask_tokens(inputs, special_tokens_mask, offset_mapping)

    rows = [bert(text) for text in TEXTS]
    assert same_batch(
        Same(bert, unit="word").fixed()(rows), MLMCollator(bert, True, True).fixed()(rows)
    )


def test_attributes_can_change_between_calls():
    collator, rows = toy_collator(), toy_rows(4, 100, 100)
    collator.mlm_probability = 0.4
    collator.mask_replace_prob, collator.random_replace_prob = 1.0, 0.0
    assert outcome(collator(rows))[1].sum(1).tolist() == [40] * 4


def test_importing_the_collator_loads_nothing_heavy():
    heavy = "{'datasets', 'matplotlib', 'transformers.trainer'}"
    code = f"from mlm_collator import MLMCollator; import sys; print({heavy} & set(sys.modules))"
    assert run([sys.executable, "-c", code]).stdout.strip() == "set()"
