"""Training in bf16 on one GPU, against the stock Trainer and collator."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import datasets
import torch

from mlm_collator import pack_dataset

from .inputs import Texts, paragraphs, rows_of_length
from .runs import in_new_process, train

LENGTH = 256


def measure(texts: Texts, **overrides: Any) -> Iterator[dict[str, str]]:
    if torch.cuda.device_count() != 1 and not overrides:
        print("Not measured. This needs one CUDA device; CUDA_VISIBLE_DEVICES picks one of many.")
        return
    full = datasets.Dataset.from_list(rows_of_length(texts, [LENGTH] * 8192))
    uneven = paragraphs(texts.lines(), truncation=True, max_length=LENGTH)
    paths = {
        "stock, full rows": (full, False),
        "ours, full rows": (full, True),
        "stock, paragraphs": (uneven, False),
        "ours, packed paragraphs": (pack_dataset(uneven, LENGTH), True),
    }
    settings: dict[str, Any] = {"use_cpu": False, "bf16": True, "per_device_train_batch_size": 64}
    settings |= {"steps": 60} | overrides
    for size, (name, (rows, ours)) in product(("small", "base"), paths.items()):
        run = in_new_process(train, rows, ours=ours, size=size, **settings)
        yield {
            "model": f"BERT-{size}",
            "path": name,
            "real tokens a second": f"{run.tokens_per_second:,.0f}",
            "peak memory": f"{run.peak_megabytes:,.0f} MB",
            "waiting for data": f"{run.waiting:.1%}",
        }
