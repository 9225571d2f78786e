"""The search for held-out windows, against a plain search for sublists."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st
from support import CLS, SEP, toy_collator

from mlm_collator.corpus.overlap import HeldOutWindows, Sketch, row_sizes, running_ids, text_ids

VOCABULARY = toy_collator().vocabulary


def table(rows):
    return pa.table({"input_ids": [[CLS, *row, SEP] for row in rows]})


def windows_of(rows):
    return HeldOutWindows([table(rows)], VOCABULARY, [row_sizes([table(rows)])])


def covered(text, training):
    length, within = min(len(text), 32), bytes(training)
    starts = [at for at in range(len(text) - length + 1) if bytes(text[at : at + length]) in within]
    return len({at + step for at in starts for step in range(length)})


@given(st.integers(0, 2**16))
def test_a_row_is_found_if_most_of_it_stands_in_training_however_that_is_cut(seed):
    rng = np.random.default_rng(seed)
    training = rng.integers(4, 10, 400).tolist()
    held_out = []
    for copied, own in rng.integers(0, [70, 40], (12, 2)):
        start = rng.integers(400 - copied)
        held_out.append(training[start : start + copied] + rng.integers(4, 10, own).tolist())
    held_out += [rng.integers(4, 10, size).tolist() for size in range(7)]

    cuts = np.sort(rng.integers(0, 400, 5))
    windows = windows_of(held_out)
    for ids in running_ids([table([part]) for part in np.split(training, cuts)], VOCABULARY):
        windows.scan(ids)
    expected = [2 * covered(text, training) > len(text) for text in held_out]
    assert windows.is_mostly_found().tolist() == expected


def test_no_window_is_lost_between_the_chunks_of_long_texts():
    ids = np.random.default_rng(0).integers(4, 100, 100_000)
    windows = windows_of([ids.tolist()])
    windows.scan(np.append([5] * 7, ids))
    assert len(windows.unfound()) == 0
    assert len(windows_of([ids.tolist()]).unfound()) == len(ids) - 31


def test_rows_that_repeat_held_out_text_are_told_from_the_others():
    text = list(range(10, 60))
    rows = [[7] * 20, [7, *text[:20]], [*text[20:40], 7], text[:31], [8, 9, 9]]
    ids, _ = text_ids([table(rows)], VOCABULARY)
    assert windows_of([text, [9, 9]]).is_repeated_in(ids).tolist() == [0, 1, 1, 0, 1]


def test_a_sketch_estimates_the_share_of_windows_that_were_trained_on():
    rng = np.random.default_rng(0)
    trained, sketch = rng.integers(4, 100, 200_000), Sketch()
    windows_of([[5]]).scan(trained, sketch)
    later = windows_of([trained[:30_000].tolist(), rng.integers(4, 100, 70_000).tolist()])
    assert abs(sketch.share_of(later.unfound()) - 0.3) < 0.03
