"""The kernel and the NumPy code give the same bits, or the same error."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
import torch
from cases import assert_alike, hostile_call, outcome, span_call, stage_call, usual_call
from hypothesis import given, settings
from hypothesis import strategies as st
from support import corpus_lines, environment, load_tokenizer, missing, run, toy_collator, toy_rows

from mlm_collator import MLM, MLMCollator, kernel
from mlm_collator.batches.arrow import table_batch
from mlm_collator.batches.padding import Padding
from mlm_collator.columns import MAX_ROW_LENGTH

randoms = st.randoms(use_true_random=True)


@pytest.fixture(autouse=True)
def _needs_the_kernel():
    if not kernel.enabled:
        missing(f"needs the compiled kernel ({kernel.status()})")


def assert_alike_without_numpy(work):
    """Else a kernel that declined everything would pass."""
    expected = outcome(work, compiled=False)
    assert isinstance(expected, list), expected
    with (
        patch("mlm_collator.batches.padding.pad", side_effect=AssertionError("padded in NumPy")),
        patch("mlm_collator.masking.pipeline.Draws", side_effect=AssertionError("drew in NumPy")),
    ):
        assert outcome(work, compiled=True) == expected


@settings(max_examples=500)
@given(randoms)
def test_usual_batches(rng):
    assert_alike_without_numpy(usual_call(rng))


@settings(max_examples=500)
@given(randoms)
def test_hostile_batches(rng):
    assert_alike(hostile_call(rng))


@given(randoms)
def test_a_rate_for_each_sequence(rng):
    assert_alike_without_numpy(stage_call(rng))


@given(randoms)
def test_span_corruption(rng):
    assert_alike(span_call(rng))


@pytest.mark.parametrize("unit", ["token", "word", "span"])
@pytest.mark.parametrize(
    ("name", "side", "file"),
    [
        ("bert", "right", "en_valid.txt"),
        ("roberta", "left", "zh_pud.txt"),
        ("modernbert", "right", "ar_valid.txt"),
    ],
)
def test_real_text(name, side, file, unit):
    tokenizer = load_tokenizer(name, padding_side=side)
    collator = MLMCollator(tokenizer, unit=unit).fixed()
    assert_alike_without_numpy(partial(collator, tokenizer(corpus_lines(file, 100))))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16])
def test_tensors_of_any_type_and_layout(dtype):
    ids, collator = torch.randint(100, (6, 50), dtype=dtype), toy_collator().fixed()
    labml = MLM(padding_token=0, mask_token=1, no_mask_tokens=[2], n_tokens=100)

    def masked(tensor):
        torch.manual_seed(0)
        results = [
            *collator.torch_mask_tokens(tensor),
            *collator.torch_mask_tokens(tensor, tensor > 80),
            *collator.mask({"input_ids": tensor, "attention_mask": tensor[:1] % 2}).values(),
            *labml(tensor),
        ]
        return dict(enumerate(results))

    for tensor in (ids, ids.T, ids[::2, 1::3], ids[0], ids.view(2, 3, 50)):
        assert isinstance(assert_alike(partial(masked, tensor)), list)


def test_rows_at_the_length_limit():
    collator, row = toy_collator().fixed(), [5] * MAX_ROW_LENGTH
    assert_alike_without_numpy(partial(collator, [row, [6]]))
    _, message = assert_alike(partial(collator, [[*row, 5]]))
    assert "above the limit" in message


@pytest.mark.parametrize("change", [list.clear, lambda row: row.extend([5] * 1000)])
def test_a_row_that_changes_after_it_was_measured_is_declined(change):
    class Meddling(Padding):
        def width(self, longest):
            change(row)
            return longest

    row, vocabulary = [5] * 50, toy_collator().vocabulary
    assert kernel.compiled.pad({"input_ids": [row]}, vocabulary, Padding(), 50, -1) is not None
    assert kernel.compiled.pad({"input_ids": [row]}, vocabulary, Meddling(), 50, -1) is None


def test_a_value_that_would_change_its_row_is_left_to_numpy():
    def work():
        class Shrinking:
            def __index__(self):
                del rows[1][3:]
                return 5

        rows = [[5, Shrinking(), 6], [7] * 40]
        return toy_collator().fixed()(rows)

    assert_alike(work)


def test_arrow_offsets_that_point_outside_their_values_are_declined():
    def first_row(offsets):
        views = {0: (memoryview(np.arange(10)), memoryview(np.array(offsets)), None)}
        return kernel.compiled.arrow_rows(views, np.array([0]), np.array([0]), -1)

    assert first_row([0, 10]) is not None
    assert not any(map(first_row, [[0, 11], [-1, 5], [6, 5], [0]]))


@pytest.mark.parametrize("cells", [[[5, 6], None], [[5, None], [6]], [[], []]])
def test_null_and_empty_arrow_rows_get_the_usual_error(cells):
    table = pa.table({"input_ids": pa.array(cells, pa.list_(pa.int32()))})
    error, _ = assert_alike(partial(toy_collator(), table_batch(table)))
    assert error is ValueError


def test_missing_word_ids_are_read_in_place():
    words = pa.array([7, None, 7, None, 0, 0, 1, None, 0, 1, 1, None], pa.int16())[3:]
    rows = {"input_ids": [[5] * 5, [6] * 4], "word_ids": pa.ListArray.from_arrays([0, 5, 9], words)}
    batch = table_batch(pa.table(rows))
    assert isinstance(batch.unread_columns()["word_ids"], kernel.compiled.Rows)
    padded = toy_collator().pad(batch)["word_ids"]
    assert padded.tolist() == [[-1, 0, 0, 1, -1], [0, 1, 1, -1, -1]]


def test_threads_can_share_a_collator():
    collator = toy_collator().fixed()
    calls = [partial(collator, toy_rows(16, 10, 2000, seed)) for seed in range(8)]
    expected = [call()["labels"] for call in calls]
    with ThreadPoolExecutor(4) as pool:
        labels = list(pool.map(lambda call: call()["labels"], calls * 20))
    assert all(map(torch.equal, labels, expected * 20))


@pytest.mark.parametrize("last", [1000, 10**30, 0.5])
def test_no_reference_is_kept_or_lost(last):
    token = int("999")
    row = [token, token, 5, last]
    examples, collator = [{"input_ids": row, "word_ids": row}], toy_collator(2000)

    def counts():
        for _ in range(20):
            outcome(partial(collator, examples), compiled=True)
        gc.collect()
        watched = token, row, examples[0], collator.plan.maskable, collator.plan.replacements.pool
        return list(map(sys.getrefcount, watched))

    assert counts() == counts()


def test_the_kernel_can_be_switched_off():
    code = "from mlm_collator import kernel; print(kernel.status())"
    shown = run([sys.executable, "-c", code], env=environment(MLM_COLLATOR_KERNEL="0")).stdout
    assert kernel.status() == "compiled"
    assert shown == "numpy: the kernel is not in use, as it is switched off\n"
