"""What a step costs the host, with a model whose arithmetic is negligible.

On a GPU the arithmetic of a small model takes no time either, so this is what its step costs.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from itertools import pairwise
from tempfile import TemporaryDirectory
from typing import Any

from transformers import BertConfig, BertForMaskedLM, TrainerCallback

from .inputs import Texts, random_paragraphs, tokenizer
from .results import Result
from .runs import new_trainer

LAYERS, ROWS, LENGTH, WORDS, STEPS, TURNS = 12, 4, 12, 64, 30, 15


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.process_time())


def measure(_: Texts) -> Iterator[Result]:
    for name, shortest in (("full rows", LENGTH), ("padded rows", 4)):
        rows = random_paragraphs(ROWS * STEPS, LENGTH, WORDS, shortest)
        turns = [[_step(rows, ours=ours) for ours in (True, False)] for _ in range(TURNS)]
        ours, stock = map(min, zip(*turns, strict=True))  # other jobs only ever add time
        detail = f"{ours * 1000:.1f} ms / {stock * 1000:.1f} ms"
        yield Result(f"a step on {name}, ours over stock", ours / stock, detail, "{:.2f}×")


def _step(rows: Any, *, ours: bool) -> float:
    """The median, in seconds. It takes in fetching the batch."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = BertForMaskedLM(BertConfig(vocab_size=WORDS, num_hidden_layers=LAYERS, **sizes))
    settings: dict[str, Any] = {"per_device_train_batch_size": ROWS, "num_train_epochs": 1}
    words = tokenizer("numbers", WORDS)
    with TemporaryDirectory() as folder:
        trainer = new_trainer(model, folder, ours=ours, rows=rows, words=words, **settings)
        trainer.add_callback(clock := _Clock())
        trainer.train()
    return statistics.median(end - begin for begin, end in pairwise(clock.ends))
