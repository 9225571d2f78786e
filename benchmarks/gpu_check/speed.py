"""Training in half precision with AdamW and dropout, beside the strongest set-ups without us."""

from __future__ import annotations

import gc
from functools import partial
from typing import Any

import torch

from mlm_collator import pack_dataset

from ..inputs import grouped_by_length, random_paragraphs
from ..runs import Subject, train
from .parts import Checks

WARM_UP = 4


def measure(model: str, mode: str, length: int = 256, rows: int = 64, steps: int = 40) -> Checks:
    """Only the stock Trainer is compiled. Its batches then have one width, and so one graph."""
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    precision = "bf16" if has_bfloat16 else "fp16"
    settings: dict[str, Any] = {"use_cpu": False, precision: True}
    full = random_paragraphs(rows * steps, length, shortest=length)
    paragraphs = random_paragraphs(rows * steps, length)

    runs = [("full rows", full, "stock"), ("paragraphs", paragraphs, "stock")]
    if mode == "compiled":
        settings |= {"torch_compile": True, "pad_to_multiple_of": length}
    else:
        grouped = grouped_by_length(paragraphs, rows)
        packed = pack_dataset(random_paragraphs(3 * rows * steps, length), length).shuffle(0)
        runs.append(("paragraphs grouped by length", grouped, "stock"))
        if model == "ModernBERT":
            runs += [(name, data, "sparse_prediction") for name, data, _ in runs]
        runs += [("full rows", full, "ours"), ("paragraphs", paragraphs, "ours")]
        runs.append(("packed paragraphs", packed.take(min(len(packed), len(full))), "ours"))

    def line(data: Any, how: str) -> str:
        gc.collect()  # the last run's model
        torch.cuda.reset_peak_memory_stats()
        subject = Subject(model, "numbers", sparse_prediction=how == "sparse_prediction")
        trainer = "ours" if how == "ours" else "stock"
        run = train(subject, data, rows, how=trainer, warm_up=WARM_UP, **settings)
        return (
            f"{run.tokens_per_second:,.0f} real tokens a second, {run.peak_megabytes:,.0f} MB at "
            f"the peak, {run.waiting:.1%} waiting for data"
        )

    return {
        f"{model}, {name}, {rows}×{length}, {precision}, {how}, {mode}": partial(line, data, how)
        for name, data, how in runs
    }
