"""What each subcommand of `mlm-collator` does. Its docstring is its help.

The libraries are imported late, so that --help and a mistyped path need not wait for them.
"""

from __future__ import annotations

import csv
import json
import math
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..checks import integer
from ..corpus.readers.formats import Reading
from . import tables
from .flags import check_new, check_writable


def run_audit(
    texts: tables.Read,
    *,
    tokenizer: str,
    max_length: int,
    seed: int,
    html: Path | None,
    plot: Path | None,
    **options: Any,
) -> None:
    """Show how a text is masked, and measure the rates beside the stock collator's."""
    import torch
    from transformers import DataCollatorForLanguageModeling

    from ..collators.mlm import MLMCollator
    from ..inspection.audit import audit
    from ..inspection.explain import explain
    from ..models.loading import tokenizer_of

    torch.manual_seed(seed)
    loaded = tokenizer_of(tokenizer, "Check the name.")
    ours = MLMCollator(loaded, seed=seed, **options)
    shared = ("mlm_probability", "mask_replace_prob", "random_replace_prob")
    stock = DataCollatorForLanguageModeling(loaded, **{key: getattr(ours, key) for key in shared})
    loaded.model_max_length = integer("--max_length", max_length, 3)

    print(texts.summary, flush=True)
    report = audit({"MLMCollator": ours, "stock collator": stock}, texts.filled)
    explanation = explain(ours, loaded(texts.filled[0], truncation=True)["input_ids"])
    print(report, explanation, sep="\n\n")
    if html:
        html.write_text(explanation.html(), encoding="utf-8")
    if plot:
        report.plot().savefig(plot, dpi=120)


def run_score(
    texts: tables.Read, *, model: str, tokenizer: str | None, as_json: bool, **options: Any
) -> None:
    """Print each row's pseudo-log-likelihood, and then the pseudo-perplexity."""
    from ..evaluation.score import score
    from ..models.loading import load_masked_lm, tokenizer_of

    print(texts.summary, file=sys.stderr)
    loaded = tokenizer_of(tokenizer or model)
    scores = score(load_masked_lm(model), loaded, texts.rows, **options)
    for text, tokens, values in zip(
        texts.rows, scores.tokens, scores.token_log_likelihoods, strict=True
    ):
        if not as_json:
            print(f"{values.sum():.3f}\t{' '.join(text.split())}" if text else "\t")
            continue
        fields = {
            "text": text,
            "log_likelihood": _null_for_nan(values.sum()) if text else None,
            "tokens": tokens,
            "token_log_likelihoods": [_null_for_nan(value) for value in values],
        }
        print(json.dumps(fields))
    print(scores, file=sys.stderr)


def _null_for_nan(value: float) -> float | None:
    return None if math.isnan(value) else value


def run_mutations(
    *,
    model: str,
    sequence: str,
    variants: Path | None,
    column: str | None,
    encoding: str,
    separator: str | None,
    quotes: bool | None,
    output: Path | None,
    tokenizer: str | None,
    **options: Any,
) -> None:
    """Score a protein's variants, and write their table as CSV with one more column."""
    check_new(output)
    reading = Reading.of_table(encoding, separator, quotes)
    protein = tables.protein(sequence)
    rows, wanted = tables.variants_in(variants, column, reading) if variants else ([], None)

    from ..evaluation.mutations import score_mutations
    from ..models.loading import load_masked_lm, tokenizer_of

    loaded = tokenizer_of(tokenizer or model)
    result = score_mutations(load_masked_lm(model), loaded, protein, wanted, **options)
    rows = rows or [{"variant": each} for each in result.variants]
    header = list(dict.fromkeys(name for row in rows for name in row))
    title = "score"
    while title in (name.strip().casefold() for name in header):  # such as a measured one
        title = f"model_{title}"
    with output.open("x", encoding="utf-8") if output else nullcontext(sys.stdout) as file:
        writer = csv.DictWriter(file, [*header, title], lineterminator="\n")
        writer.writeheader()
        for row, value in zip(rows, result.scores, strict=True):
            writer.writerow(row | {title: f"{value:.4f}"})


def run_compare(
    texts: tables.Read,
    *,
    models: list[str],
    tokenizer: str | None,
    max_length: int,
    seeds: int,
    batch_size: int,
    plot: Path | None,
    **options: Any,
) -> None:
    """Measure models on the same masks, and compare each with the first."""
    if len(set(models)) < 2:
        raise ValueError("Name two different models or more, and then the file.")
    check_writable(plot)
    length = integer("--max_length", max_length, 3)

    from ..collators.mlm import MLMCollator
    from ..evaluation.compare import compare
    from ..models.loading import tokenizer_of

    loaded = tokenizer_of(tokenizer or models[0])
    loaded.model_max_length = length
    print(texts.summary, flush=True)
    collator = MLMCollator(loaded, **options)
    report = compare(
        {name: name for name in models}, collator, texts.filled, seeds=seeds, batch_size=batch_size
    )
    print(report)
    if plot:
        report.plot().savefig(plot, dpi=120)


def run_task(
    *,
    models: list[str],
    train: str,
    test: str | None,
    seeds: int,
    steps: int | None,
    learning_rates: list[float] | None,
    json_file: Path | None,
    **reading: Any,
) -> None:
    """Fine-tune models on a labelled task, and compare each with the first."""
    check_new(json_file)

    from ..evaluation.tasks.evaluate import Tuning, judge
    from ..evaluation.tasks.task import Task

    tuning = Tuning(seeds, steps, learning_rates)
    named: dict[str, str] = {}
    for model in models:
        title = model
        while title in named:  # a model may be held against itself
            title += " again"
        named[title] = model
    report = judge(Task.read(train, test, **reading), named, tuning)
    print(report)
    if json_file:
        json_file.write_text(report.to_json() + "\n", encoding="utf-8")


def run_unmask(
    *, model: str, texts: list[str], tokenizer: str | None, pair: bool, **options: Any
) -> None:
    """Fill in each text's masks, or continue it, and print a line for each."""
    from ..models.loading import load_masked_lm, tokenizer_of
    from ..objectives.unmask import unmask

    if texts == ["-"]:
        texts = [line.strip() for line in sys.stdin if line.strip()]
    texts = [text.encode().decode("utf-8-sig") for text in texts]  # refuses what was no UTF-8
    loaded = tokenizer_of(tokenizer or model)
    given = [(text, "") if pair else text for text in texts]
    for result in unmask(load_masked_lm(model), loaded, given, **options):
        print(" ".join((result[1] if pair else result).splitlines()))
