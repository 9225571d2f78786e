import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import corpus_lines, toy_collator, toy_rows, unpadded, with_words

from mlm_collator import pack_dataset
from mlm_collator.batches.packing import best_fit_decreasing


def sequences(row, values=None):
    starts = np.flatnonzero(np.array(row["position_ids"]) == 0)[1:]
    return [part.tolist() for part in np.split(np.array(values or row["input_ids"]), starts)]


@given(st.lists(st.integers(1, 20), max_size=60))
def test_each_item_goes_into_the_fullest_row_with_room(sizes):
    loads = []
    for size in sorted(sizes, reverse=True):
        fullest = max((load for load in loads if load + size <= 20), default=None)
        loads.append(size + (loads.pop(loads.index(fullest)) if fullest else 0))
    rows = best_fit_decreasing(sizes, 20)
    assert sorted(index for row in rows for index in row) == list(range(len(sizes)))
    assert sorted(sum(sizes[index] for index in row) for row in rows) == sorted(loads)


@pytest.mark.parametrize("form", ["plain", "padded", "stream", "packed already"])
def test_every_sequence_is_kept_whole(form):
    ids = [row["input_ids"] for row in toy_rows(200)]
    columns = {"input_ids": ids, "source": ["x"] * 200}
    if form == "padded":
        columns["attention_mask"] = [[1] * len(row) + [0] * (80 - len(row)) for row in ids]
        columns["input_ids"] = [row + [0] * (80 - len(row)) for row in ids]
    dataset = datasets.Dataset.from_dict(columns)
    dataset = dataset.to_iterable_dataset() if form == "stream" else dataset
    dataset = pack_dataset(dataset, 100) if form == "packed already" else dataset
    packed = list(pack_dataset(dataset, 64))
    assert max(len(row["input_ids"]) for row in packed) == 64
    assert sorted(part for row in packed for part in sequences(row)) == sorted(ids)
    assert all(
        p == list(range(len(p))) for row in packed for p in sequences(row, row["position_ids"])
    )


def test_a_long_sequence_is_split_into_well_formed_pieces(bert):
    text = list(range(2000, 2025))
    dataset = datasets.Dataset.from_dict({"input_ids": [[101, *text, 102]]})
    pieces = [part for row in pack_dataset(dataset, 12, bert) for part in sequences(row)]
    assert pieces == [[101, *text[at : at + 10], 102] for at in (0, 10, 20)]
    with pytest.raises(ValueError, match="Pass tokenizer="):
        pack_dataset(dataset, 12)


@pytest.mark.slow
def test_real_paragraphs_fill_the_rows(bert):
    dataset = datasets.Dataset.from_dict(
        dict(bert(corpus_lines("en_train.txt", 9000), verbose=False))
    )
    packed = pack_dataset(dataset, 256, bert)
    before, after = (np.concatenate(list(each["input_ids"])) for each in (dataset, packed))
    assert len(after) / (256 * len(packed)) > 0.98
    assert np.array_equal(np.sort(before[before > 102]), np.sort(after[after > 102]))


@pytest.mark.parametrize("unit", ["token", "word", "span"])
@pytest.mark.parametrize("strategy", ["exact", "independent", "labml"])
def test_each_sequence_is_masked_as_if_it_stood_alone(unit, strategy):
    rows, collator = with_words(toy_rows(60)), toy_collator(unit=unit, strategy=strategy).fixed()
    packed = pack_dataset(datasets.Dataset.from_list(rows), 64)
    together = [
        pair
        for row, (inputs, labels) in zip(packed, unpadded(collator(packed[:])), strict=True)
        for pair in zip(sequences(row, inputs), sequences(row, labels), strict=True)
    ]
    assert sorted(together) == sorted(unpadded(collator(rows)))
