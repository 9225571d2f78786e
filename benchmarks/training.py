"""Training on the CPU, against the stock Trainer and collator."""

from __future__ import annotations

from collections.abc import Iterator
from tempfile import TemporaryDirectory

import datasets
from transformers import AutoModelForMaskedLM

from mlm_collator import pack_dataset

from .inputs import Texts, paragraphs, rows_of_length, tokenizer
from .results import Result
from .runs import in_new_process, new_trainer, train

PACKED_LENGTH = 256


def measure(texts: Texts) -> Iterator[Result]:
    yield from _step(texts)
    yield from _packing(texts.lines())
    yield _packed_loss(texts.lines()[:1000])


def _step(texts: Texts) -> Iterator[Result]:
    rows = datasets.Dataset.from_list(rows_of_length(texts, [128] * 1024))
    stock, ours = (in_new_process(train, rows, ours=ours, steps=15) for ours in (False, True))
    yield Result(
        "training step, 32×128",
        stock.seconds_per_step / ours.seconds_per_step,
        f"{stock.seconds_per_step:.2f} s / {ours.seconds_per_step:.2f} s",
        at_least=3.5,
        is_speedup=True,
    )
    yield Result(
        "its peak memory, ours over stock",
        ours.peak_megabytes / stock.peak_megabytes,
        f"{ours.peak_megabytes:,.0f} MB / {stock.peak_megabytes:,.0f} MB",
        "{:.2f}×",
        at_most=0.5,
    )


def _packing(lines: list[str]) -> Iterator[Result]:
    packed = pack_dataset(paragraphs(lines), PACKED_LENGTH, tokenizer())
    tokens = sum(map(len, packed["input_ids"]))
    detail = f"{len(lines):,} paragraphs in {len(packed):,} rows"
    fill = tokens / (len(packed) * PACKED_LENGTH)
    yield Result("packed rows, share filled", fill, detail, "{:.1%}", at_least=0.98)

    truncated = paragraphs(lines, truncation=True, max_length=PACKED_LENGTH)
    stock = in_new_process(train, truncated, ours=False, steps=12).tokens_per_second
    ours = in_new_process(train, packed, ours=True, steps=12).tokens_per_second
    name, detail = f"real tokens a second, packed to {PACKED_LENGTH}", f"{ours:,.0f} / {stock:,.0f}"
    yield Result(name, ours / stock, detail, at_least=6, is_speedup=True)


def _packed_loss(lines: list[str]) -> Result:
    """With a trained model, whose loss would show any attention across sequences."""
    model = AutoModelForMaskedLM.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
    rows = paragraphs(lines, truncation=True, max_length=PACKED_LENGTH)
    with TemporaryDirectory() as folder:
        trainer = new_trainer(model, folder, ours=True)
        plain, packed = (
            trainer.evaluate(each)["eval_loss"]
            for each in (rows, pack_dataset(rows, PACKED_LENGTH))
        )
    name, detail = "evaluation loss, packed minus unpacked", f"{packed:.6f} and {plain:.6f}"
    return Result(name, abs(packed - plain), detail, "{:.0e}", at_most=1e-5)
