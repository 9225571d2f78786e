"""Whole training steps of pretrained base-size models, against the strongest set-up without us."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import datasets
import numpy as np

from mlm_collator.fast.cpu.processor import has_bfloat16

from .inputs import Texts, grouped_by_length, paragraphs, tokenizer
from .results import Result
from .runs import Run, Subject, in_new_process, train

LENGTH, FULL_ROWS, PARAGRAPHS = 256, 8, 16  # the last two are batch sizes
STEPS = 5
WARM_UP = 2  # steps not timed. The second still grows in memory, beside the optimizer's new state.
BERT, MODERNBERT = Subject("BERT-base"), Subject("ModernBERT-base", "ModernBERT")


def measure(texts: Texts) -> Iterator[Result]:
    lines = random.Random(0).sample(texts.lines(), 200 * PARAGRAPHS)
    # Where bfloat16 is emulated, nobody trains in it.
    precisions = ["float32", "bfloat16"] if has_bfloat16() else ["float32"]
    for subject in (BERT, MODERNBERT):
        for precision in precisions:
            yield _on_full_rows(subject, lines, precision)
            yield _on_paragraphs(subject, lines, precision)
    yield _on_paragraphs(replace(BERT, lora=True), lines, "float32")


def _on_full_rows(subject: Subject, lines: list[str], precision: str) -> Result:
    ids = tokenizer(subject.tokenizer)(" ".join(lines[:400]), verbose=False)["input_ids"]
    blocks = np.reshape(ids[: STEPS * FULL_ROWS * LENGTH], (-1, LENGTH))
    rows = datasets.Dataset.from_dict({"input_ids": blocks})
    return _compared(subject, "full rows", rows, rows, FULL_ROWS, precision)


def _on_paragraphs(subject: Subject, lines: list[str], precision: str) -> Result:
    """The peer gets Trainer's length grouping, with batches from all over a sorted run of 50."""
    rows = paragraphs(lines, subject.tokenizer, truncation=True, max_length=LENGTH)
    batches = np.arange(len(rows)).reshape(-1, PARAGRAPHS)[[49, 0, 8, 25, 41]]
    grouped = grouped_by_length(rows, PARAGRAPHS).select(batches.ravel())
    ours = rows.take(STEPS * PARAGRAPHS)
    return _compared(subject, "paragraphs", ours, grouped, PARAGRAPHS, precision)


def _compared(
    subject: Subject, kind: str, rows: Any, peers_rows: Any, batch_size: int, precision: str
) -> Result:
    def run(subject: Subject, rows: Any, how: str) -> Run:
        settings = {"how": how, "warm_up": WARM_UP, "bf16": precision == "bfloat16"}
        return in_new_process(train, subject, rows, batch_size, **settings)

    peer = replace(subject, sparse_prediction=subject == MODERNBERT)
    aids = ["length grouping"] if kind == "paragraphs" else []
    aids += ["sparse_prediction"] if peer.sparse_prediction else []
    theirs, ours = run(peer, peers_rows, "stock"), run(subject, rows, "ours")
    speeds = ours.tokens_per_second, theirs.tokens_per_second
    sizes = ours.activation_megabytes, theirs.activation_megabytes
    detail = "{:,.0f} / {:,.0f} real tokens a second; ".format(*speeds)
    detail += "{:,.0f} / {:,.0f} MB of activations".format(*sizes)
    model = f"{subject.name} with LoRA" if subject.lora else subject.name
    name = f"{model}, {kind}, {precision}, over {' and '.join(aids) or 'stock'}"
    return Result(name, speeds[0] / speeds[1], detail, "{:.2f}×", is_speedup=True)
