"""Which columns are padded with the tokens, and what the collator makes of restarting positions."""

import json
import warnings

import datasets
import numpy as np
import pytest
import torch
from support import load_tokenizer, outcome, same_batch, toy_collator, toy_rows
from transformers import LukeTokenizer

from mlm_collator import MLMCollator, pack_dataset


@pytest.mark.parametrize("options", [{"pad_to_multiple_of": 8}, {"max_length": 2}])
@pytest.mark.parametrize(
    ("name", "shape"),
    [("pixel_values", (3, 16, 16)), ("frames", (3, 5)), ("visual_attention_mask", (3,))],
)
def test_a_length_alone_does_not_make_a_column_follow_the_tokens(options, name, shape):
    values = torch.rand(2, *shape)
    batch = toy_collator(**options)([{"input_ids": [5, 6, 7], name: each} for each in values])
    assert batch[name].equal(values)


@pytest.mark.parametrize(("name", "sizes"), [("bbox", (3, 3)), ("soft_targets", (3, 4))])
def test_a_known_name_or_lengths_that_vary_together_do(name, sizes):
    rows = [{"input_ids": [5] * size, name: [[1, 2, 3, 4]] * size} for size in sizes]
    assert toy_collator(pad_to_multiple_of=8)(rows)[name].shape == (2, 8, 4)


@pytest.mark.parametrize("labels", [[0.0, 1.0, 1.0], (1,), 2, np.array([0.5]), "positive"])
def test_a_classifiers_labels_are_replaced(labels):
    rows, collator = toy_rows(2, 20, 20), toy_collator().fixed()
    assert same_batch(collator([row | {"labels": labels} for row in rows]), collator(rows))


def test_labels_that_spare_tokens_but_do_not_line_up_are_refused():
    with pytest.raises(ValueError, match="labels must have one number for each token"):
        toy_collator()([{"input_ids": [5, 6, 7], "labels": [-100, 6]}])


@pytest.mark.parametrize("multiple", [None, 8])
def test_lukes_entities_are_padded_by_its_tokenizer(tmp_path, multiple):
    load_tokenizer("roberta").save_pretrained(tmp_path)
    entities = {"[PAD]": 0, "[UNK]": 1, "[MASK]": 2, "[MASK2]": 3, "Paris": 4, "Rome": 5}
    (tmp_path / "entity_vocab.json").write_text(json.dumps(entities))
    luke = LukeTokenizer.from_pretrained(tmp_path)
    rows = [
        dict(luke("Paris", entity_spans=[(0, 5)], entities=["Paris"])),
        dict(luke("Paris and Rome", entity_spans=[(0, 5), (10, 14)], entities=["Paris", "Rome"])),
    ]
    ours = MLMCollator(luke, pad_to_multiple_of=multiple).pad(rows)
    assert ours["entity_ids"][:, :2].tolist() == [[4, 0], [4, 5]]
    assert same_batch(ours, luke.pad(rows, pad_to_multiple_of=multiple, return_tensors="pt"))


PAIR = {"input_ids": list(range(4, 12)), "position_ids": [0, 1, 2, 3] * 2}


def test_with_packed_false_a_row_is_one_sequence_whatever_its_positions():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batch = toy_collator(packed=False).fixed()([PAIR])
    assert batch["labels"].equal(toy_collator().fixed()([PAIR["input_ids"]])["labels"])
    assert batch["position_ids"].tolist() == [PAIR["position_ids"]]


def test_unmarked_restarts_are_taken_as_packing_with_one_warning():
    collator = toy_collator()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        counts = [outcome(collator([PAIR]))[0].sum() for _ in range(20)]
    assert counts == [2] * 20  # the minimum of one, in each half
    assert ["packed=False" in str(each.message) for each in caught] == [True]


@pytest.mark.filterwarnings("error::UserWarning")
def test_rows_that_say_they_are_packed_need_no_warning(tmp_path):
    pack_dataset(datasets.Dataset.from_list(toy_rows(2, 4, 4)), 12).save_to_disk(tmp_path)
    packed = datasets.load_from_disk(tmp_path)
    assert outcome(toy_collator(mlm_probability=0.01)(packed[:]))[0].sum() == 2
    assert outcome(toy_collator(packed=True)([PAIR]))[0].sum() == 2
    with pytest.raises(ValueError, match="would attend to each other"):
        toy_collator(packed=False)(packed[:])
    with pytest.raises(ValueError, match="needs the position_ids"):
        toy_collator(packed=True)(toy_rows(1))


@pytest.mark.parametrize(
    ("name", "filler"),
    [
        *((name, -100) for name in ("ner_labels", "entity_labels", "pos_tags", "Tags", "nerLabel")),
        *((name, 0) for name in ("advantages", "stage", "label_mask", "tag_weights")),
    ],
)
@pytest.mark.parametrize("layout", [list, datasets.Dataset.from_list])
def test_a_second_column_of_labels_is_padded_with_the_ignored_label(name, filler, layout):
    rows = [{"input_ids": [2, 9, 3], name: [-100, 1, -100]}, {"input_ids": [5] * 4, name: [1] * 4}]
    batch = toy_collator(label_pad="pad")(layout(rows)[:])
    assert batch[name].tolist() == [[-100, 1, -100, filler], [1] * 4]


def test_the_labels_of_lukes_entities_are_not_taken_for_those_of_tokens():
    row = {"input_ids": [5, 6], "entity_ids": [7, 8], "entity_labels": [1, 0]}
    assert toy_collator(pad_to_multiple_of=8)([row])["entity_labels"].tolist() == [[1, 0]]
