"""Training in bf16 on one GPU, against the stock Trainer and collator."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import datasets
import torch

from mlm_collator import pack_dataset

from .inputs import Texts, paragraphs, rows_of_length
from .runs import Subject, in_new_process, train

LENGTH, BATCH, STEPS = 256, 64, 60


def measure(texts: Texts, **overrides: Any) -> Iterator[dict[str, str]]:
    if torch.cuda.device_count() != 1 and not overrides:
        print("Not measured. This needs one CUDA device; CUDA_VISIBLE_DEVICES picks one of many.")
        return
    full = datasets.Dataset.from_list(rows_of_length(texts, [LENGTH] * BATCH * STEPS))
    uneven = paragraphs(texts.lines(), truncation=True, max_length=LENGTH)
    paths = {
        "stock, full rows": (full, "stock"),
        "ours, full rows": (full, "ours"),
        "stock, paragraphs": (uneven, "stock"),
        "ours, paragraphs": (uneven, "ours"),
        "ours, packed paragraphs": (pack_dataset(uneven, LENGTH), "ours"),
    }
    settings: dict[str, Any] = {"use_cpu": False, "bf16": True, "warm_up": 3} | overrides
    for size, (name, (rows, how)) in product(("small", "base"), paths.items()):
        rows = rows.take(min(BATCH * STEPS, len(rows)))
        run = in_new_process(train, Subject(size), rows, BATCH, how=how, **settings)
        yield {
            "model": f"BERT-{size}",
            "path": name,
            "real tokens a second": f"{run.tokens_per_second:,.0f}",
            "peak memory": f"{run.peak_megabytes:,.0f} MB",
            "waiting for data": f"{run.waiting:.1%}",
        }
