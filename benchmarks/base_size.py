"""Whole training steps of pretrained base-size models, against the stock Trainer and collator."""

from __future__ import annotations

import random
from collections.abc import Iterator
from functools import partial

import datasets
import numpy as np

from .inputs import Texts, grouped_by_length, paragraphs, rows_of_length
from .results import Result
from .runs import Run, Subject, in_new_process, train

BATCH, LENGTH, STEPS = 16, 256, 4  # the first step is not timed
BERT = Subject("BERT-base")


def measure(texts: Texts) -> Iterator[Result]:
    lines = random.Random(0).sample(texts.lines(), 200 * BATCH)
    cut = partial(paragraphs, truncation=True, max_length=LENGTH)
    rows = cut(lines[: STEPS * BATCH])
    stock, ours, own_loop = (_run(BERT, rows, how) for how in ("stock", "ours", "own loop"))
    yield _speedup(f"BERT-base, paragraphs ({_real_share(rows):.0%} real tokens)", stock, ours)
    sizes = ours.activation_megabytes, stock.activation_megabytes
    detail = "{:,.0f} MB / {:,.0f} MB".format(*sizes)
    yield Result("its activations, ours over stock", sizes[0] / sizes[1], detail, "{:.2f}×")
    yield _speedup("BERT-base, in a plain loop with fast_model", stock, own_loop)

    lora = Subject("BERT-base", lora=True)
    yield _speedup("BERT-base, LoRA on both sides", *_pair(lora, rows))
    modern, rows = Subject("ModernBERT-base", "ModernBERT"), cut(lines[: len(rows)], "ModernBERT")
    yield _speedup(f"ModernBERT-base ({_real_share(rows):.0%} real tokens)", *_pair(modern, rows))

    grouped = _grouped(cut(lines))
    name = f"BERT-base, against length grouping ({_real_share(grouped):.0%} real tokens)"
    yield _speedup(name, _run(BERT, grouped, "stock"), ours)
    full = datasets.Dataset.from_list(rows_of_length(texts, [LENGTH // 2] * (STEPS - 1) * BATCH))
    yield _speedup(f"BERT-base, full rows of {LENGTH // 2}", *_pair(BERT, full))


def _run(subject: Subject, rows: datasets.Dataset, how: str) -> Run:
    return in_new_process(train, subject, rows, BATCH, how=how)


def _pair(subject: Subject, rows: datasets.Dataset) -> tuple[Run, Run]:
    return _run(subject, rows, "stock"), _run(subject, rows, "ours")


def _speedup(name: str, stock: Run, ours: Run) -> Result:
    speeds = ours.tokens_per_second, stock.tokens_per_second
    detail = "{:,.0f} / {:,.0f} real tokens a second".format(*speeds)
    return Result(name, speeds[0] / speeds[1], detail, is_speedup=True)


def _real_share(rows: datasets.Dataset) -> float:
    lengths = np.reshape([len(ids) for ids in rows["input_ids"]], (-1, BATCH))[1:]
    return float(lengths.mean() / lengths.max(1).mean())


def _grouped(rows: datasets.Dataset) -> datasets.Dataset:
    """Batches from Trainer's length grouping, spread evenly over one of its sorted runs of 50."""
    batches = np.arange(len(rows)).reshape(-1, BATCH)[[49, 8, 25, 41]]  # the first only warms up
    return grouped_by_length(rows, BATCH).select(batches.ravel())
