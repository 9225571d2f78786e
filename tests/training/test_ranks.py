"""0 or 2 workers, 1 or 2 gloo ranks, map-style or streaming: all with real processes."""

import json
from pathlib import Path

import pytest
from ranks import run_script
from runs import ROWS, make_trainer, masks_of_epoch
from support import toy_collator

pytestmark = pytest.mark.xdist_group("ranks")
CELLS = [(n, f"{kind}-{w}") for n in (1, 2) for kind in ("map", "stream") for w in (0, 2)]


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    """Number of ranks -> what each rank reported."""
    reports, script = {}, Path(__file__).with_name("rank_script.py")
    for ranks in (1, 2):
        folder = tmp_path_factory.mktemp("ranks")
        run_script(script, folder, ranks, ranks=ranks)
        reports[ranks] = [json.loads((folder / f"rank-{n}.json").read_text()) for n in range(ranks)]
    return reports


@pytest.mark.parametrize(("ranks", "cell"), CELLS)
def test_a_mask_depends_only_on_the_epoch_and_the_example(worlds, ranks, cell, tmp_path):
    peer = make_trainer(tmp_path, stream="stream" in cell, dataloader_num_workers=int(cell[-1]))
    for epoch in (0, 1):
        seen = [
            (x, y)
            for rank in worlds[ranks]
            for step, x, y in rank[cell]["seen"]
            if step // 6 == epoch
        ]
        assert sorted(seen) == masks_of_epoch(peer, 42, epoch)


@pytest.mark.parametrize(("ranks", "cell"), CELLS)
def test_all_ranks_end_with_the_same_bits_resumed_or_not(worlds, ranks, cell):
    ends = [rank[cell][run] for rank in worlds[ranks] for run in ("weights", "resumed")]
    assert all(end == ends[0] for end in ends)


@pytest.mark.parametrize(("ranks", "cell"), CELLS)
def test_evaluation_counts_every_target_once(worlds, ranks, cell):
    for rank in worlds[ranks]:
        assert rank[cell]["targets"] == (toy_collator().fixed()(ROWS)["labels"] != -100).sum()
        assert rank[cell]["loss"] == pytest.approx(worlds[1][0]["map-0"]["loss"], abs=1e-6)


@pytest.mark.parametrize(("name", "first", "steps"), [("uneven", 3, 9), ("empty", 20, 5)])
def test_each_rank_reads_its_own_shard_and_none_waits_for_one_that_is_dry(
    worlds, name, first, steps
):
    ranks = [rank[name] for rank in worlds[2]]
    assert [rank["read"] for rank in ranks] == [list(range(first)), list(range(first, 20))]
    trained = [
        [token if label == -100 else label for token, label in zip(x, y, strict=True)]
        for rank in ranks
        for step, x, y in rank["seen"]
        if step < steps and set(y) != {-100}
    ]
    assert sorted(trained) == sorted(row["input_ids"] for row in ROWS[:20])
    ends = [rank[run] for rank in ranks for run in ("weights", "resumed")]
    assert all(end == ends[0] for end in ends)


def test_two_ranks_take_the_step_that_one_takes(worlds):
    for name in ("loss", "weights"):
        assert worlds[2][1]["step"][name] == pytest.approx(worlds[1][0]["step"][name], abs=1e-6)


def test_alone_the_collator_masks_apart_on_each_rank(worlds):
    masks = [str(mask) for rank in worlds[2] for mask in rank["alone"]]
    assert len(set(masks)) == len(masks) == 8
