"""The flags of the `mlm-collator` command. `commands.py` does the work."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .._version import __version__
from ..corpus.readers.formats import FORMATS
from . import commands, tables
from .flags import add_masking_flags, one_line_errors, print_any_text

_MODEL = "A folder or a name on the Hub. It may be a peft adapter."


def main(argv: Sequence[str] | None = None) -> None:
    print_any_text()
    words = list(sys.argv[1:] if argv is None else argv)
    parser, subcommands = _parser()
    if words and words[0] not in (*subcommands, "-h", "--help", "--version"):
        words.insert(0, "audit")
    flags = vars(parser.parse_args(words))
    with one_line_errors(), ExitStack() as stack:
        if flags.pop("trust_remote_code"):
            from ..models.loading import trusting_remote_code  # which loads torch

            stack.enter_context(trusting_remote_code(True))
        run = flags.pop("run")
        if "file" in flags:
            flags = tables.with_texts(**flags)
        run(**flags)


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The command's parser, and each subcommand's by its name."""
    parser = argparse.ArgumentParser(prog="mlm-collator", epilog="The default is audit.")
    parser.add_argument("--version", action="version", version=f"mlm_collator {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[..., None]) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    audit = add("audit", commands.run_audit)
    audit.add_argument("tokenizer", help="A tokenizer's folder, or its name on the Hub.")
    _add_text_flags(audit)
    audit.add_argument("--max_length", type=int, default=512, help="Tokens to keep of each.")
    audit.add_argument("--seed", type=int, default=0, help="The seed of the masks.")
    audit.add_argument("--html", type=Path, help="Also write the explanation as a page.")
    audit.add_argument("--plot", type=Path, help="Also draw the audit, as PNG, SVG or PDF.")
    add_masking_flags(audit)

    score = add("score", commands.run_score)
    score.add_argument("model", help=_MODEL)
    _add_text_flags(score)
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

    mutations = add("mutations", commands.run_mutations)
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

    compare = add("compare", commands.run_compare)
    compare.add_argument("models", nargs="+", help=f"Two or more. {_MODEL}")
    _add_text_flags(compare)
    compare.add_argument("--tokenizer", help="Default: the first model's.")
    compare.add_argument("--max_length", type=int, default=128, help="Tokens to keep of each text.")
    compare.add_argument("--seeds", type=int, default=3, help="The masks that each text gets.")
    compare.add_argument("--batch_size", type=int, default=16, help="The texts in a batch.")
    compare.add_argument("--plot", type=Path, help="Also draw the result, as PNG, SVG or PDF.")
    add_masking_flags(compare)

    task = add("task", commands.run_task)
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
    task.add_argument(
        "--metric",
        choices=["accuracy", "spearman", "entity_f1"],
        help="Declares the kind of task: classes or tags, numbers, or entities.",
    )
    task.add_argument("--json", type=Path, dest="json_file", help="A new file for the results.")
    _add_table_flags(task)

    unmask = add("unmask", commands.run_unmask)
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
    for each in subparsers.choices.values():
        each.add_argument(
            "--trust_remote_code",
            action="store_true",
            help="Run the code that a model's or a tokenizer's repository holds.",
        )
    return parser, subparsers.choices


def _add_text_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="A text a line, or any file that train.py reads.")
    parser.add_argument("--lines", type=int, help="Take so many texts at random. Default: all.")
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
