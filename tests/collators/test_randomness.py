"""Fresh masks when the collator is alone, repeatable ones by epoch, and a sound hash."""

import copy
import dataclasses
import json
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support import outcome, same_batch, toy_collator, toy_rows, toy_spans, unpadded
from torch.utils.data import DataLoader, IterableDataset

from mlm_collator import DiffusionCollator

ROW = list(range(4, 100))
GOLDEN = json.loads((Path(__file__).parent / "golden_masks.json").read_text())
LOADERS = {
    "no workers": {},
    "fork": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent fork": {
        "num_workers": 2,
        "multiprocessing_context": "fork",
        "persistent_workers": True,
    },
    "persistent spawn": {
        "num_workers": 1,
        "multiprocessing_context": "spawn",
        "persistent_workers": True,
    },
}


class Repeats(IterableDataset):
    def __iter__(self):
        return iter([ROW] * 4)


def masks(loader):
    return [tuple(row) for batch in loader for row in batch["labels"].tolist()]


@pytest.mark.parametrize("workers", LOADERS)
@pytest.mark.parametrize(("seed", "dataset"), [(7, [ROW] * 4), (None, Repeats())])
@pytest.mark.slow
def test_alone_it_never_repeats_a_mask_and_a_run_repeats(workers, seed, dataset):
    def two_epochs():
        torch.manual_seed(0)
        loader = DataLoader(dataset, 1, collate_fn=toy_collator(seed=seed), **LOADERS[workers])
        return masks(loader) + masks(loader)

    seen = two_epochs()
    assert len(set(seen)) == len(seen)
    if "spawn" not in workers:  # which takes seconds to start
        assert two_epochs() == seen


def test_alone_it_masks_identical_rows_of_a_batch_apart():
    assert len(set(masks([toy_collator(seed=0)([ROW] * 50)]))) == 50


def test_the_seed_or_else_torchs_decides():
    def first_mask(torch_seed, seed):
        torch.manual_seed(torch_seed)
        return masks([toy_collator(seed=seed)([ROW])])

    assert first_mask(1, None) == first_mask(1, None) != first_mask(2, None)
    assert first_mask(1, 0) == first_mask(2, 0) != first_mask(2, 1)


def test_a_collator_built_anew_for_each_epoch_does_not_repeat():
    epochs = [masks(DataLoader([ROW], collate_fn=toy_collator())) for _ in range(3)]
    assert len({mask for (mask,) in epochs}) == 3


def test_threads_never_share_a_mask(request):
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(8) as pool:
        seen = masks(pool.map(toy_collator(seed=0), [[ROW]] * 2000))
    assert len(set(seen)) == 2000


def test_a_number_gives_each_copy_its_own_mask_in_training_alone():
    rows = [{"input_ids": ROW, "example_number": number} for number in range(50)]
    by_epoch = toy_collator().per_epoch(0)
    together = masks([by_epoch(rows)])
    assert len(set(together)) == 50
    assert masks(by_epoch([row]) for row in rows) == together
    assert same_batch(toy_collator().fixed()(rows), toy_collator().fixed()([ROW] * 50))


def test_so_does_its_place_within_a_packed_row():
    row = {"input_ids": ROW * 5, "position_ids": [*range(len(ROW))] * 5, "packed": True}
    batch = toy_collator().per_epoch(0)([row | {"example_number": n} for n in range(10)])
    assert len(batch["labels"].view(50, -1).unique(dim=0)) == 50


@pytest.mark.parametrize("seed", [None, 3])
def test_the_global_generators_are_left_alone(seed):
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1:3].__repr__(),
            torch.get_rng_state().tolist(),
        )

    before = states()
    toy_collator(seed=seed)([ROW])
    assert states() == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_copy_carries_on_as_the_original(bert, clone):
    collator = type(toy_collator())(bert, unit="word", seed=1)
    rows = [bert("unbelievably long-winded sentences about kettles " * 5)]
    collator(rows)
    for original in (collator, collator.fixed(), collator.per_epoch()):
        assert same_batch(clone(original)(rows), original(rows))


@pytest.mark.parametrize("workers", LOADERS)
def test_set_epoch_reaches_the_workers(workers):
    collator, peer = copy.deepcopy(toy_collator().per_epoch(5)), toy_collator().per_epoch(5)
    loader, seen = DataLoader([ROW] * 3, 2, collate_fn=collator, **LOADERS[workers]), set()
    for epoch in (0, 1, 2, 1):
        collator.set_epoch(epoch)
        peer.set_epoch(epoch)
        assert masks(loader) == masks([peer([ROW])]) * 3
        seen.update(masks([peer([ROW])]))
    assert len(seen) == 3


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: repr(case["options"]))
def test_masks_are_the_same_as_in_the_first_release(case):
    """If this fails, users' evaluation sets have changed. Fix the code, never the file."""
    collator = toy_collator(**case["options"])
    row = {"input_ids": ROW[:40], "word_ids": [at * 2 // 3 for at in range(40)]}
    by_epoch = collator.per_epoch(case["seed"])
    by_epoch.set_epoch(3)
    assert list(unpadded(collator.fixed(case["seed"])([row]))[0]) == case["fixed"]
    assert list(unpadded(by_epoch([row]))[0]) == case["epoch 3"]


def correlation_in_sigmas(one, other):
    return abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) * np.sqrt(one.size)


@pytest.fixture(scope="module")
def coins():
    return toy_collator(1000, strategy="independent", mlm_probability=0.5)


@pytest.fixture(scope="module")
def ids():
    return np.random.default_rng(0).integers(4, 999, (8000, 128))


@pytest.mark.parametrize("lag", [1, 2, 3, 4, 8, 16, 64])
def test_neighbouring_positions_are_uncorrelated(coins, ids, lag):
    for flags in outcome(coins.fixed()(ids)):
        assert correlation_in_sigmas(flags[:, lag:], flags[:, :-lag]) < 4


def test_epochs_and_seeds_are_uncorrelated(coins, ids):
    def targets(seed, epoch):
        collator = coins.per_epoch(seed)
        collator.set_epoch(epoch)
        return outcome(collator(ids))[0]

    draws = [targets(0, 0), targets(0, 1), targets(1, 0), targets(2**32, 0)]
    draws += [outcome(coins.fixed(seed)(ids))[0] for seed in (0, 1)]
    assert all(correlation_in_sigmas(a, b) < 4 for i, a in enumerate(draws) for b in draws[:i])


@pytest.mark.parametrize("edit", ["one token", "swap", "shorter", "one up and one down"])
def test_near_identical_examples_are_uncorrelated(coins, ids, edit):
    other = ids.copy()
    if edit == "swap":
        other[:, [0, 1]] = ids[:, [1, 0]]
    elif edit == "shorter":
        other[:, -1] = 0
    else:
        other[:, 5] += 1
        other[:, 6] -= (edit != "one token") & (other[:, 6] > 4)
    differs = (ids != other).any(1)
    one, two = (outcome(coins.fixed()(each[differs]))[0][:, :-1] for each in (ids, other))
    assert correlation_in_sigmas(one, two) < 4


def test_over_seeds_one_example_gets_every_pair_of_targets_equally_often():
    collator = toy_collator(mlm_probability=0.25)
    chosen = [outcome(collator.fixed(seed)([ROW[:8]]))[0].tobytes() for seed in range(4000)]
    counts = np.unique(chosen, return_counts=True)[1]
    assert len(counts) == 28
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("make", [partial(toy_collator, cls=DiffusionCollator), toy_spans])
def test_replace_keeps_the_other_collators_fixed_too(make):
    fixed, rows = make().fixed(3), toy_rows(8)
    assert same_batch(dataclasses.replace(fixed, max_length=64)(rows), fixed(rows))
