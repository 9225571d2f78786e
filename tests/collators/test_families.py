"""What every collator of the package promises, whatever its objective."""

import copy
import pickle
from dataclasses import replace
from functools import partial

import datasets
import numpy as np
import pytest
import torch
from support import load_tokenizer, numbered, same_batch, toy_collator, toy_rows, toy_spans
from torch.utils.data import DataLoader

from mlm_collator import DiffusionCollator, MLMCollator, SpanCorruptionCollator, fast_dataset

every = pytest.mark.parametrize(
    "build",
    [partial(toy_collator, cls=DiffusionCollator), toy_spans, partial(toy_spans, infilling=True)],
    ids=["diffusion", "spans", "infilling"],
)
ROWS = toy_rows(12, 20, 40)


def targets(batch):
    return [row[row != -100].tolist() for row in batch["labels"]], [
        row[row != 0].tolist() for row in batch["input_ids"]
    ]


@every
def test_every_form_of_input_gives_one_fixed_batch_and_is_left_alone(build):
    fixed, ids = build().fixed(), [row["input_ids"] for row in ROWS]
    table = datasets.Dataset.from_list(ROWS)
    forms = [ROWS, ids, list(map(np.array, ids)), list(map(torch.tensor, ids)), table[:]]
    forms += [fast_dataset(table).__getitems__(list(range(12)))]
    before, expected = copy.deepcopy(ids), fixed(ROWS)
    assert all(same_batch(fixed(form), expected) for form in forms)
    assert same_batch(fixed(ROWS, return_tensors="np"), expected)
    assert same_batch(fixed.mask(fixed.pad(ROWS)), expected)
    assert ids == before
    alone = [targets(fixed([row])) for row in ROWS]
    assert targets(expected) == ([a for (a,), _ in alone], [b for _, (b,) in alone])


@every
def test_masks_are_fresh_by_call_copy_and_epoch_but_not_by_worker(build):
    collator = build(seed=0)
    assert not same_batch(collator(ROWS), collator(ROWS))
    by_epoch = collator.per_epoch()
    assert len({str(row) for row in by_epoch(numbered(ROWS[:1] * 8))["input_ids"]}) > 6
    epochs = []
    for epoch, workers in ((0, 0), (0, 1), (1, 0)):
        by_epoch.set_epoch(epoch)
        epochs += DataLoader(ROWS, 12, collate_fn=by_epoch, num_workers=workers)
    assert same_batch(*epochs[:2])
    assert not same_batch(*epochs[1:])


@every
def test_it_is_saved_pickled_and_changed_as_its_own_class(build, tmp_path):
    fixed = build(max_length=30).fixed(3)
    fixed.save_pretrained(tmp_path)
    for twin in (type(fixed).from_pretrained(tmp_path), pickle.loads(pickle.dumps(fixed))):
        assert type(twin) is type(fixed)
        assert same_batch(twin(ROWS), fixed(ROWS))
    fixed.max_length = 10
    assert fixed(ROWS)["input_ids"].shape[1] <= 10
    with pytest.raises(ValueError, match=f"holds a {type(fixed).__name__}"):
        MLMCollator.from_pretrained(tmp_path)


def test_a_tokenizer_is_saved_with_its_sentinels_and_replace_works(tmp_path):
    collator = replace(
        SpanCorruptionCollator(load_tokenizer("t5"), 0.3), mean_span_length=2
    ).fixed()
    collator.save_pretrained(tmp_path)
    loaded = SpanCorruptionCollator.from_pretrained(tmp_path)
    assert repr(loaded).endswith("mlm_probability=0.3, mean_span_length=2.0)")
    assert same_batch(loaded(ROWS), collator(ROWS))


@pytest.mark.filterwarnings("error")
def test_a_subclass_is_not_loaded_as_its_parent_in_silence(tmp_path):
    class Mine(MLMCollator):
        pass

    toy_collator().save_pretrained(tmp_path / "parent")
    toy_collator(cls=Mine).save_pretrained(tmp_path / "child")
    assert {type(Mine.from_pretrained(tmp_path / name)) for name in ("parent", "child")} == {Mine}
    with pytest.warns(UserWarning, match="saved as a Mine"):
        MLMCollator.from_pretrained(tmp_path / "child")
    with pytest.raises(ValueError, match="holds a MLMCollator"):
        DiffusionCollator.from_pretrained(tmp_path / "parent")
