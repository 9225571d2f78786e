"""The time from examples to a masked batch."""

from __future__ import annotations

import importlib.util
import runpy
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, cycle, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorForLanguageModeling

from mlm_collator import MLMCollator, fast_dataset, kernel

from .inputs import Texts, rows_of_length, tokenizer
from .results import Result

Work = Callable[[], object]

_SWEEP_BYTES = 256 << 20  # several times a large last-level cache


def measure(texts: Texts) -> Iterator[Result]:
    print(f"Kernel: {kernel.status()}\n")
    yield from _lists(texts, 32, 128)
    yield _cold(texts, 32, 128)
    yield from _lists(texts, 64, 512)
    yield from _arrow(texts)
    yield from _words_and_spans(texts)
    yield from _weights(texts)
    yield _padded_tensor(texts)
    yield _long_rows(texts)
    yield _tables()


def side_by_side(*works: Work, turns: int = 30, turn_seconds: float = 0.1) -> list[float]:
    """Each work's median seconds a call. They take turns, so that noise falls on all alike."""

    def turn(work: Work) -> float:
        calls, start = 0, time.perf_counter()
        while (spent := time.perf_counter() - start) < turn_seconds:
            work()
            calls += 1
        return spent / calls

    return np.median([list(map(turn, works)) for _ in range(turns)], axis=0).tolist()


def ratio(name: str, over: float, under: float, **settings: Any) -> Result:
    return Result(name, over / under, f"{over * 1e3:.2f} ms / {under * 1e3:.3f} ms", **settings)


def _lengths(count: int, longest: int) -> list[int]:
    return np.random.default_rng(0).integers(longest // 2, longest + 1, count).tolist()


def on_batches(collator: Any, rows: list[Any], size: int) -> Work:
    batches = cycle([rows[at : at + size] for at in range(0, len(rows), size)])
    return lambda: collator(next(batches))


def in_numpy(work: Work) -> Work:
    def switched_off() -> object:
        enabled, kernel.enabled = kernel.enabled, False
        try:
            return work()
        finally:
            kernel.enabled = enabled

    return switched_off


def _stock_and_ours(texts: Texts, size: int, length: int) -> list[Work]:
    rows = rows_of_length(texts, _lengths(8 * size, length))
    collators = DataCollatorForLanguageModeling(tokenizer()), MLMCollator(tokenizer())
    return [on_batches(collator, rows, size) for collator in collators]


def _lists(texts: Texts, size: int, length: int) -> Iterator[Result]:
    works = _stock_and_ours(texts, size, length)
    stock, ours, numpy = side_by_side(*works, in_numpy(works[1]))
    yield ratio(f"lists to batch, {size}×{length}", stock, ours, is_speedup=True)
    yield ratio("the same without the kernel", stock, numpy)


def _cold(texts: Texts, size: int, length: int) -> Result:
    """As between training steps, which push code and data out of the CPU's caches."""
    sweep = np.zeros(_SWEEP_BYTES, np.uint8)

    def call(work: Work) -> float:
        np.add(sweep, 1, out=sweep)
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    works = _stock_and_ours(texts, size, length)
    seconds = np.median([list(map(call, works)) for _ in range(100)], axis=0)
    return ratio(f"lists to batch, {size}×{length}, cold caches", *seconds, is_speedup=True)


def _arrow(texts: Texts) -> Iterator[Result]:
    def through_loader(rows: Any, collator: Any) -> Work:
        epochs = repeat(DataLoader(rows, 64, shuffle=True, collate_fn=collator))
        return partial(next, chain.from_iterable(epochs))

    def fill() -> object:  # input_ids, token_type_ids, attention_mask and labels
        return [np.full((64, 512), 1, np.int64) for _ in range(4)]

    with TemporaryDirectory() as folder:
        datasets.Dataset.from_list(rows_of_length(texts, _lengths(4096, 512))).save_to_disk(folder)
        dataset = datasets.load_from_disk(folder)
        stock, ours, floor = side_by_side(
            through_loader(dataset, DataCollatorForLanguageModeling(tokenizer())),
            through_loader(fast_dataset(dataset), MLMCollator(tokenizer())),
            fill,
        )
    yield ratio("dataset to batch, 64×512", stock, ours, is_speedup=True)
    yield ratio("that time, over just filling the arrays", ours, floor)


def _words_and_spans(texts: Texts) -> Iterator[Result]:
    lengths = _lengths(4 * 64, 512)
    rows = rows_of_length(texts, lengths)
    padded = rows_of_length(texts, lengths, return_offsets_mapping=True)
    for row in padded:  # the stock collator cannot pad offsets itself
        spare = 512 - len(row["input_ids"])
        row["offset_mapping"] += [(0, 0)] * spare
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it drops the 80/10/10 split
        theirs = DataCollatorForLanguageModeling(
            tokenizer(), whole_word_mask=True, pad_to_multiple_of=512
        )
    ours = [MLMCollator(tokenizer(), unit=unit) for unit in ("token", "word", "span")]
    stock, tokens, *units = side_by_side(
        on_batches(theirs, padded, 64), *(on_batches(collator, rows, 64) for collator in ours)
    )
    for name, seconds in zip(("whole words", "spans"), units, strict=True):
        yield ratio(f"{name}, 64×512", stock, seconds, is_speedup=True)
        yield ratio("that time, over our own for tokens", seconds, tokens)


def _weights(texts: Texts) -> Iterator[Result]:
    """Every token weighs by its rarity, and 200 pairs of tokens are terms."""
    rows = rows_of_length(texts, _lengths(4 * 64, 512))
    ids = np.concatenate([row["input_ids"] for row in rows])
    table: dict[Any, float] = dict(enumerate((np.bincount(ids) + 1.0) ** -0.5))
    terms = {(int(ids[at]), int(ids[at + 1])): 5.0 for at in np.flatnonzero(ids > 10_000)[:200]}
    column = [row | {"mask_weights": [table[each] for each in row["input_ids"]]} for row in rows]
    unread = [
        row | {"other": weighted["mask_weights"]}
        for row, weighted in zip(rows, column, strict=True)
    ]
    for name, unit, weights, plain_rows, weighted_rows in (
        ("tokens", "token", table, rows, rows),
        ("tokens and terms", "token", table | terms, rows, rows),
        ("words", "word", table, rows, rows),
        ("spans", "span", table, rows, rows),
        ("tokens, by a column", "token", None, unread, column),
    ):
        weighted = MLMCollator(tokenizer(), unit=unit, token_weights=weights)
        works = [on_batches(weighted, weighted_rows, 64)]
        works.append(on_batches(MLMCollator(tokenizer(), unit=unit), plain_rows, 64))
        seconds = side_by_side(*works, *map(in_numpy, works), turns=10)
        detail = f"{seconds[2] / seconds[3]:.1f}× without the kernel"
        yield Result(f"time of weighted {name}, over unweighted", seconds[0] / seconds[1], detail)


def _padded_tensor(texts: Texts) -> Result:
    package = importlib.util.find_spec("labml_nn")
    if package is None or package.origin is None:
        raise SystemExit("This needs labml's class: pip install --no-deps labml-nn")
    source = Path(package.origin).parent / "transformers" / "mlm" / "__init__.py"
    bert = tokenizer()
    theirs = runpy.run_path(str(source))["MLM"](
        padding_token=bert.pad_token_id,
        mask_token=bert.mask_token_id,
        no_mask_tokens=[bert.cls_token_id, bert.sep_token_id],
        n_tokens=len(bert),
    )
    ours = MLMCollator(bert)
    ids = ours.pad(rows_of_length(texts, _lengths(64, 512)))["input_ids"]
    # labml's class overwrites its argument, so a caller who keeps the ids has to copy them.
    seconds = side_by_side(lambda: theirs(torch.clone(ids)), lambda: ours.torch_mask_tokens(ids))
    return ratio("padded tensor, 64×512, against labml", *seconds)


def _long_rows(texts: Texts) -> Result:
    collator, lengths = MLMCollator(tokenizer()), (512, 2048, 8192)
    works = [on_batches(collator, rows_of_length(texts, [n] * 32), 16) for n in lengths]
    each = [1e9 * time / (16 * n) for time, n in zip(side_by_side(*works), lengths, strict=True)]
    detail = ", ".join(f"{ns:.0f} ns at {n:,}" for ns, n in zip(each, lengths, strict=True))
    return Result("time a token, 16×8,192 over 16×512", each[-1] / each[0], detail, "{:.2f}×")


def _tables() -> Result:
    xlm_r = tokenizer("XLM-R")
    (seconds,) = side_by_side(lambda: MLMCollator(xlm_r, unit="word"), turns=5)
    return Result("word tables for XLM-R", seconds, f"{len(xlm_r):,} ids", "{:.2f} s")
