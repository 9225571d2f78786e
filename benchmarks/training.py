"""Training a tiny BERT on the CPU, where the output layer and the row's length count most."""

from __future__ import annotations

from collections.abc import Iterator
from tempfile import TemporaryDirectory

import datasets
from transformers import AutoModelForMaskedLM

from mlm_collator import pack_dataset

from .inputs import Texts, paragraphs, rows_of_length, tokenizer
from .results import Result
from .runs import Subject, in_new_process, new_trainer, train

PACKED_LENGTH = 256


def measure(texts: Texts) -> Iterator[Result]:
    yield from _step(texts)
    yield from _second_head(texts)
    yield _large_vocabulary(texts)
    yield from _packing(texts.lines())
    yield _packed_loss(texts.lines()[:1000])


def _step(texts: Texts) -> Iterator[Result]:
    rows = datasets.Dataset.from_list(rows_of_length(texts, [128] * 32 * 12))
    stock, ours = (
        in_new_process(train, Subject(), rows, 32, how=how, warm_up=2) for how in ("stock", "ours")
    )
    yield Result(
        "tiny BERT, full rows, 32×128",
        stock.seconds_per_step / ours.seconds_per_step,
        f"{stock.seconds_per_step:.2f} s / {ours.seconds_per_step:.2f} s",
        is_speedup=True,
    )
    yield Result(
        "its peak memory, ours over stock",
        ours.peak_megabytes / stock.peak_megabytes,
        f"{ours.peak_megabytes:,.0f} MB / {stock.peak_megabytes:,.0f} MB",
        "{:.2f}×",
    )


def _second_head(texts: Texts) -> Iterator[Result]:
    rows = paragraphs(texts.lines()[: 32 * 12], truncation=True, max_length=128)
    pairs = rows.add_column("next_sentence_label", [at % 2 for at in range(len(rows))])

    def seconds(subject: Subject, rows: datasets.Dataset, how: str) -> float:
        return in_new_process(train, subject, rows, 32, how=how, warm_up=2).seconds_per_step

    stock = seconds(Subject(second_head=True), pairs, "stock")
    ours = seconds(Subject(second_head=True), pairs, "ours")
    one_head = seconds(Subject(), rows, "ours")
    name = "tiny BertForPreTraining, paragraphs, 32×128"
    yield Result(name, stock / ours, f"{stock:.2f} s / {ours:.2f} s", is_speedup=True)
    detail = f"{ours:.2f} s / {one_head:.2f} s"
    yield Result("its step, over the masked LM's alone", ours / one_head, detail, "{:.2f}×")


def _large_vocabulary(texts: Texts) -> Result:
    lines = texts.lines()
    joined = [" ".join(lines[at : at + 40]) for at in range(0, 64 * 40, 40)]
    rows = paragraphs(joined, "XLM-R", truncation=True, max_length=512)
    run = in_new_process(train, Subject(tokenizer="XLM-R"), rows, 32, how="ours")
    name, detail = "peak memory with XLM-R's vocabulary, 32×512", "the whole process"
    return Result(name, run.peak_megabytes / 1000, detail, "{:.2f} GB")


def _packing(lines: list[str]) -> Iterator[Result]:
    packed = pack_dataset(paragraphs(lines), PACKED_LENGTH, tokenizer())
    fill = sum(map(len, packed["input_ids"])) / (len(packed) * PACKED_LENGTH)
    detail = f"{len(lines):,} paragraphs in {len(packed):,} rows"
    yield Result(f"rows packed to {PACKED_LENGTH}, share filled", fill, detail, "{:.1%}")

    rows, speeds = paragraphs(lines[:1000], truncation=True, max_length=512), []
    for length in (8192, 512):  # the same paragraphs, and as many tokens to a step
        packed = pack_dataset(rows, length).shuffle(0)
        run = in_new_process(train, Subject(), packed, 8192 // length, how="ours")
        speeds.append(run.tokens_per_second)
    detail = "{:,.0f} / {:,.0f} real tokens a second".format(*speeds)
    yield Result("packed to 8,192, over packed to 512", speeds[0] / speeds[1], detail, "{:.2f}×")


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
    return Result(name, abs(packed - plain), detail, "{:.0e}")
