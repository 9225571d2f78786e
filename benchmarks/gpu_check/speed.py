"""Training in bf16 with AdamW and the model's default dropout, beside the stock Trainer."""

from __future__ import annotations

import gc
from functools import partial
from typing import Any

import torch

from mlm_collator import pack_dataset

from ..inputs import random_paragraphs
from ..runs import Subject, train
from .parts import Checks

WARM_UP = 4


def measure(device: str, model: str, mode: str) -> Checks:
    """Only the stock Trainer is compiled. Its batches then have one width, and so one graph."""
    length, batch_size, steps = (256, 64, 40) if device == "cuda" else (32, 4, WARM_UP + 2)
    paragraphs = random_paragraphs(batch_size * steps, length)
    datasets = {
        "full rows": random_paragraphs(batch_size * steps, length, shortest=length),
        "paragraphs": paragraphs,
    }
    paths = [(name, "stock") for name in datasets]
    settings: dict[str, Any] = {"use_cpu": device == "cpu", "bf16": device == "cuda"}
    if mode == "compiled":
        settings |= {"torch_compile": True, "pad_to_multiple_of": length}
    else:
        packed = pack_dataset(random_paragraphs(3 * batch_size * steps, length), length)
        datasets["packed paragraphs"] = packed.shuffle(0).take(min(len(packed), len(paragraphs)))
        paths += [(name, "ours") for name in datasets]

    def line(rows: Any, how: str) -> str:
        gc.collect()  # the last run's model
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        subject = Subject(model, "numbers")
        run = train(subject, rows, batch_size, how=how, warm_up=WARM_UP, **settings)
        return (
            f"{run.tokens_per_second:,.0f} real tokens a second, {run.peak_megabytes:,.0f} MB at "
            f"the peak, {run.waiting:.1%} waiting for data"
        )

    return {
        f"{model}, {name}, {batch_size}×{length}, {how} {mode}": partial(line, datasets[name], how)
        for name, how in sorted(paths)
    }
