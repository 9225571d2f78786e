import pickle
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pytest
from support import same_batch, toy_collator, toy_rows, with_words
from torch.utils.data import DataLoader
from transformers import default_data_collator

from mlm_collator import fast_dataset


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    """On disk, in chunks of seven rows, with columns of several kinds."""

    def widen(row, index):
        size = len(row["input_ids"])
        return {"attention_mask": [1] * size, "weights": [0.5] * size, "id": index, "text": "x"}

    path = tmp_path_factory.mktemp("arrow") / "rows.arrow"
    rows = datasets.Dataset.from_list(with_words(toy_rows(100)))
    return rows.map(widen, with_indices=True, writer_batch_size=7, cache_file_name=str(path))


def cast(dataset, kind):
    return datasets.Dataset(dataset.data.table.select(["input_ids", "word_ids"]).cast(kind))


VIEWS = {
    "memory-mapped": lambda d: d,
    "in memory": lambda d: datasets.Dataset.from_dict(d[:]),
    "shuffled": lambda d: d.shuffle(0),
    "filtered": lambda d: d.filter(lambda row: row["id"] % 3),
    "sliced": lambda d: d.select(range(10, 45)),
    "selected": lambda d: d.shuffle(1).select([5, 5, 99, 0, 17]),
    "joined": lambda d: datasets.concatenate_datasets([d.shuffle(0), d.select(range(3, 9))]),
    "torch format": lambda d: d.with_format("torch", ["input_ids", "word_ids"]),
    "large lists": lambda d: cast(
        d, pa.schema(dict.fromkeys(["input_ids", "word_ids"], pa.large_list(pa.int16())))
    ),
    "fixed-size lists": lambda d: datasets.Dataset(
        pa.table(
            dict.fromkeys(
                ["input_ids", "word_ids"], pa.FixedSizeListArray.from_arrays(np.arange(4, 100), 4)
            )
        )
    ).select(range(3, 20)),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("workers", [0, 2])
def test_gives_the_batches_of_the_ordinary_path(mapped, view, workers):
    dataset, collator = VIEWS[view](mapped), toy_collator(unit="word").fixed()
    ordinary = DataLoader(dataset, 16, collate_fn=collator)
    fast = DataLoader(fast_dataset(dataset), 16, collate_fn=collator, num_workers=workers)
    assert all(same_batch(a, b) for a, b in zip(ordinary, fast, strict=True))


def test_copies_neither_to_read_nor_to_reach_a_spawned_worker(tmp_path):
    ids = np.full((4000, 500), 7, np.int32)
    datasets.Dataset.from_dict({"input_ids": ids}).save_to_disk(tmp_path)
    dataset, collator = datasets.load_from_disk(tmp_path).shuffle(0), toy_collator()
    arrow_before = pa.total_allocated_bytes()
    tracemalloc.start()
    fast = fast_dataset(dataset)
    rows = sum(len(batch["labels"]) for batch in DataLoader(fast, 8, collate_fn=collator))
    peak = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - arrow_before
    tracemalloc.stop()
    assert rows == 4000
    assert peak < ids.nbytes / 5
    assert len(pickle.dumps(fast)) < ids.nbytes / 100
    assert pickle.loads(pickle.dumps(fast))[0] == dataset[0]


def test_another_collator_sees_ordinary_rows():
    fast = fast_dataset(datasets.Dataset.from_dict({"input_ids": [[4, 5], [6, 7]]}))
    batch = next(iter(DataLoader(fast, 2, collate_fn=default_data_collator)))
    assert batch["input_ids"].tolist() == [[4, 5], [6, 7]]


def test_refuses_what_it_would_misread(mapped):
    with pytest.raises(ValueError, match="transform"):
        fast_dataset(mapped.with_transform(lambda rows: rows))
    with pytest.raises(TypeError, match="Pick one split"):
        fast_dataset(datasets.DatasetDict(train=mapped))
    with pytest.raises(IndexError, match="100 rows"):
        fast_dataset(mapped).__getitems__([100])
