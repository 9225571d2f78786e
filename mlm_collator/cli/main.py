"""The `mlm-collator` command: `audit` (the default), and the subcommands that run a model.

The libraries are imported late, so that --help and a mistyped path need not wait for them.
"""

from __future__ import annotations

import argparse
import csv
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from .._version import __version__
from ..checks import integer
from ..corpus.readers import files
from ..corpus.readers.formats import FORMATS, Reading
from . import tables
from .flags import add_masking_flags, check_new, check_writable, one_line_errors, print_any_text

_MODEL = "A folder or a name on the Hub. It may be a peft adapter."


def main(argv: Sequence[str] | None = None) -> None:
    print_any_text()
    words = list(sys.argv[1:] if argv is None else argv)
    parser, commands = _parser()
    if words and words[0] not in (*commands, "-h", "--help", "--version"):
        words.insert(0, "audit")
    flags = vars(parser.parse_args(words))
    with one_line_errors():
        run = flags.pop("run")
        if "file" in flags:
            flags = _with_texts(**flags)
        run(**flags)


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The command's parser, and each subcommand's by its name."""
    parser = argparse.ArgumentParser(prog="mlm-collator", epilog="The default is audit.")
    parser.add_argument("--version", action="version", version=f"mlm_collator {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[..., None]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    audit = add("audit", _audit)
    audit.add_argument("tokenizer", help="A tokenizer's folder, or its name on the Hub.")
    _add_text_flags(audit, lines=10_000)
    audit.add_argument("--max_length", type=int, default=512, help="Tokens to keep of each.")
    audit.add_argument("--seed", type=int, default=0, help="The seed of the masks.")
    audit.add_argument("--html", type=Path, help="Also write the explanation as a page.")
    audit.add_argument("--plot", type=Path, help="Also draw the audit, as PNG, SVG or PDF.")
    add_masking_flags(audit)

    score = add("score", _score)
    score.add_argument("model", help=_MODEL)
    _add_text_flags(score, lines=None)
    context = score.add_mutually_exclusive_group()
    context.add_argument("--context", dest="contexts", help="What comes before every text.")
    context.add_argument("--context_column", help="The column with what comes before each text.")
    score.add_argument(
        "--within_word", action="store_true", help="Also mask the rest of a word, to the right."
    )
    score.add_argument(
        "--json",
        action="store_true",
        dest="as_json",
        help="Print JSON Lines, with each token's value.",
    )

    mutations = add("mutations", _mutations)
    mutations.add_argument("model", help=_MODEL)
    mutations.add_argument("sequence", help="A protein in capitals, or a FASTA file with one.")
    mutations.add_argument(
        "variants",
        type=Path,
        nargs="?",
        help="A table with variants such as A46I or V5H:K33R, or one a line. Default: every "
        "single substitution.",
    )
    mutations.add_argument("--column", help=f"Default: {' or '.join(tables.VARIANT_COLUMNS)}.")
    mutations.add_argument(
        "--first_position", type=int, default=1, help="The number of the first residue."
    )
    _add_table_flags(mutations)
    mutations.add_argument("--output", type=Path, help="A new CSV file. Default: print it.")

    for each in (score, mutations):
        each.add_argument("--tokenizer", help="Default: the model's.")
        each.add_argument("--max_length", type=int, help="The window. Default: the model's limit.")
        each.add_argument("--batch_tokens", type=int, default=4096, help="The tokens in a batch.")

    compare = add("compare", _compare)
    compare.add_argument("models", nargs="+", help=f"Two or more. {_MODEL}")
    _add_text_flags(compare, lines=1000)
    compare.add_argument("--tokenizer", help="Default: the first model's.")
    compare.add_argument("--max_length", type=int, default=128, help="Tokens to keep of each text.")
    compare.add_argument("--seeds", type=int, default=3, help="The masks that each text gets.")
    compare.add_argument("--batch_size", type=int, default=16, help="The texts in a batch.")
    compare.add_argument("--plot", type=Path, help="Also draw the result, as PNG, SVG or PDF.")
    add_masking_flags(compare)

    task = add("task", _task)
    task.add_argument("models", nargs="+", help=f"One or more. {_MODEL}")
    task.add_argument("--train", required=True, help="Texts with a label, or tokens with tags.")
    task.add_argument("--test", help="The same. Default: a fifth of each label is held out.")
    task.add_argument("--examples_per_label", type=int, help="Train on the first so many of each.")
    task.add_argument("--seeds", type=int, default=3, help="How often each model is fine-tuned.")
    task.add_argument("--steps", type=int, help="Default: three epochs, and at least 300.")
    task.add_argument("--learning_rates", type=float, nargs="+", help="Those to choose from.")
    task.add_argument(
        "--text_column", nargs="+", help="That of the texts or tokens, or two for a pair."
    )
    task.add_argument("--label_column", help="That of the labels or tags, by name or number.")
    task.add_argument("--json", type=Path, dest="json_file", help="A new file for the results.")
    _add_table_flags(task)

    unmask = add("unmask", _unmask)
    unmask.add_argument("model", help=_MODEL)
    unmask.add_argument("texts", nargs="+", help="Each with masks, or a prompt. - reads lines.")
    unmask.add_argument("--tokenizer", help="Default: the model's.")
    unmask.add_argument("--steps", type=int, help="Default: one for each mask.")
    unmask.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token.")
    unmask.add_argument("--seed", type=int, default=0, help="The seed of the draws.")
    unmask.add_argument("--order", choices=["confidence", "random"], default="confidence")
    unmask.add_argument(
        "--max_new_tokens", type=int, help="The room after a prompt. Default: up to 32."
    )
    unmask.add_argument(
        "--pair", action="store_true", help="Answer each prompt as the second text of a pair."
    )
    return parser, commands.choices


def _audit(
    texts: list[str],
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
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling

    from ..collators.mlm import MLMCollator
    from ..inspection.audit import audit
    from ..inspection.explain import explain

    torch.manual_seed(seed)
    loaded = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    ours = MLMCollator(loaded, seed=seed, **options)
    shared = ("mlm_probability", "mask_replace_prob", "random_replace_prob")
    stock = DataCollatorForLanguageModeling(loaded, **{key: getattr(ours, key) for key in shared})
    rows = loaded(texts, truncation=True, max_length=integer("--max_length", max_length, 3))

    explanation = explain(ours, rows["input_ids"][0])
    report = audit({"MLMCollator": ours, "stock collator": stock}, rows)
    print(explanation, report, sep="\n\n")
    if html:
        html.write_text(explanation.html(), encoding="utf-8")
    if plot:
        report.plot().savefig(plot, dpi=120)


def _score(
    texts: list[str], *, model: str, tokenizer: str | None, as_json: bool, **options: Any
) -> None:
    """Print each text's pseudo-log-likelihood, and then the pseudo-perplexity."""
    from ..evaluation.score import score
    from ..models.loading import load_masked_lm, tokenizer_of

    loaded = tokenizer_of(tokenizer or model)
    scores = score(load_masked_lm(model), loaded, texts, **options)
    for text, tokens, values in zip(
        texts, scores.tokens, scores.token_log_likelihoods, strict=True
    ):
        total, *each = (None if math.isnan(v) else v for v in (values.sum(), *values))  # as null
        fields = {"text": text, "log_likelihood": total, "tokens": tokens}
        fields["token_log_likelihoods"] = each
        print(json.dumps(fields) if as_json else f"{values.sum():.3f}\t{' '.join(text.split())}")
    print(scores, file=sys.stderr)


def _mutations(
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
    header, title = [*dict.fromkeys(name for row in rows for name in row)], "score"
    while title in (name.strip().casefold() for name in header):  # such as a measured one
        title = f"model_{title}"
    with output.open("x", encoding="utf-8") if output else nullcontext(sys.stdout) as file:
        writer = csv.DictWriter(file, [*header, title], lineterminator="\n")
        writer.writeheader()
        for row, value in zip(rows, result.scores, strict=True):
            writer.writerow(row | {title: f"{value:.4f}"})


def _compare(
    texts: list[str],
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
    rows, collator = (
        loaded(texts, truncation=True, max_length=length),
        MLMCollator(loaded, **options),
    )
    report = compare(
        {name: name for name in models}, collator, rows, seeds=seeds, batch_size=batch_size
    )
    print(report)
    if plot:
        report.plot().savefig(plot, dpi=120)


def _task(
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
    named = {name + " again" * models[:at].count(name): name for at, name in enumerate(models)}
    report = judge(Task.read(train, test, **reading), named, tuning)
    print(report)
    if json_file:
        json_file.write_text(report.to_json() + "\n", encoding="utf-8")


def _unmask(
    *, model: str, texts: list[str], tokenizer: str | None, pair: bool, **options: Any
) -> None:
    """Fill in each text's masks, or continue it, and print a line for each."""
    from ..models.loading import load_masked_lm, tokenizer_of
    from ..objectives.unmask import unmask

    if texts == ["-"]:
        texts = [line.strip() for line in sys.stdin if line.strip()]
    texts = [text.encode().decode("utf-8-sig") for text in texts]  # refuses what was no UTF-8
    loaded, given = tokenizer_of(tokenizer or model), [(t, "") if pair else t for t in texts]
    for result in unmask(load_masked_lm(model), loaded, given, **options):
        print(" ".join((result[1] if pair else result).splitlines()))


def _add_text_flags(parser: argparse.ArgumentParser, lines: int | None) -> None:
    parser.add_argument("file", type=Path, help="A text a line, or any file that train.py reads.")
    parser.add_argument(
        "--lines", type=int, default=lines, help=f"Texts to read. Default: {lines or 'all'}."
    )
    parser.add_argument("--format", choices=FORMATS, help="If the file's ending does not say it.")
    parser.add_argument("--text_column", help="The column that holds the text, in a table.")
    _add_table_flags(parser)
    parser.add_argument(
        "--sample_by",
        choices=["line", "paragraph", "document"],
        default="line",
        help="What a text is, in plain text.",
    )


def _add_table_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", default="utf-8", help="The file's encoding.")
    parser.add_argument("--separator", help='The character between cells, or "tab".')
    quotes: dict[str, Any] = {"dest": "quotes", "action": "store_const"}
    parser.add_argument("--no_quotes", const=False, help="Quotation marks are text.", **quotes)
    parser.add_argument("--quotes", const=True, help="A quoted cell may hold lines.", **quotes)


def _with_texts(
    file: Path, lines: int | None, context_column: str | None = None, **flags: Any
) -> dict[str, Any]:
    """The flags, with the texts in place of those that say how to read them."""
    reading = replace(
        Reading.of_table(flags.pop("encoding"), flags.pop("separator"), flags.pop("quotes")),
        column=flags.pop("text_column"),
        sample_by=flags.pop("sample_by"),
        format=flags.pop("format"),
    )
    limit = None if lines is None else integer("--lines", lines, 1)
    if context_column:
        records = list(islice(files.File(file, reading).records(), limit))
        flags["contexts"] = tables.column(file, records, context_column)
        texts = tables.column(file, records, (*reading.columns, "text")[0])
    else:
        texts = list(islice(_texts(file, reading), limit))
    if not texts:
        raise ValueError(f"{file} holds no text. Name a file that does.")
    return flags | {"texts": texts}


def _texts(path: Path, reading: Reading) -> Iterator[str]:
    for found in files.find(path, reading):
        if found.is_dir():
            from ..corpus.sources import saved_texts

            yield from saved_texts(found, reading)
        else:
            yield from files.File(found, reading)
