"""What the two commands share: flags for the collator's options, and how they print."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..collators.options import Options

# A command decides these itself.
_NOT_FLAGS = ("mlm", "seed", "max_length", "padding", "return_tensors")


def label_pad(text: str) -> int | str:
    return text if text == "pad" else int(text)


def progress_and_rate(text: str) -> tuple[float, float]:
    progress, rate = text.split(":")
    return float(progress), float(rate)


def ids_and_weight(text: str) -> tuple[tuple[int, ...], float]:
    ids, weight = text.split(":")
    return tuple(map(int, ids.split(","))), float(weight)


def true_or_false(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(text)  # which argparse words
    return text.lower() == "true"


def name_or_json(text: str) -> Any:
    try:
        return text if text.isalnum() else json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no valid JSON ({error})") from None


_IDS = {"type": int, "nargs": "*", "metavar": "ID"}
# By an option's annotation.
_PARSING: dict[str, dict[str, Any]] = {
    "str": {},
    "float": {"type": float, "metavar": "X"},
    "bool": {"type": true_or_false, "nargs": "?", "const": True},
    "int": {"type": int, "metavar": "N"},
    "int | str": {"type": label_pad, "metavar": "N|pad"},
    "Iterable[int]": _IDS,
    "Sequence[int]": _IDS,
    "Mapping[float, float] | Sequence[tuple[float, float]]": {
        "type": progress_and_rate,
        "nargs": "+",
        "metavar": "PROGRESS:RATE",
    },
    "str | Sequence[Mapping[str, Any]]": {"type": name_or_json, "metavar": "NAME|JSON"},
    "Mapping[str, str | Sequence[int]]": {"type": name_or_json, "metavar": "JSON"},
    "Mapping[Any, float]": {"type": ids_and_weight, "nargs": "+", "metavar": "ID[,ID]:WEIGHT"},
}


def add_masking_flags(parser: argparse.ArgumentParser, kind: type = Options) -> list[str]:
    """Add a flag for each option, and return their names. Only flags that are given get parsed."""
    group = parser.add_argument_group("masking", argument_default=argparse.SUPPRESS)
    options = [option for option in fields(kind) if option.name not in _NOT_FLAGS]
    for option in options:
        default = "" if option.default in (None, ()) else f" Default: {option.default}."
        group.add_argument(
            f"--{option.name}",
            help=option.metadata["help"] + default,
            choices=option.metadata["choices"] or None,
            **_PARSING[str(option.type).removesuffix(" | None")],
        )
    group.add_argument(
        "--whole_word_mask", type=true_or_false, nargs="?", const=True, help="As --unit word."
    )
    return [option.name for option in options] + ["whole_word_mask"]


def check_writable(path: Path | None) -> None:
    """Now, and not when the work is done."""
    if path is not None and not os.access(path.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}. Name a file in a folder that exists.")


def check_new(path: Path | None) -> None:
    check_writable(path)
    if path is not None and path.exists():
        raise ValueError(f"{path} exists. Name a new file, or delete it.")


def print_any_text() -> None:
    """Escape what the terminal's encoding lacks: a corpus's script must not end a run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _as_one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    if "trust_remote_code=True" in text:  # the libraries name their argument, and not our flag
        return f"{text.partition('. ')[0].rstrip(' .')}. Pass --trust_remote_code if you trust it."
    return text


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Show warnings and a bad input's cause with no source. MLM_COLLATOR_DEBUG adds a traceback."""
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        yield
    except (ValueError, OSError, FloatingPointError) as error:
        if os.environ.get("MLM_COLLATOR_DEBUG"):
            raise
        sys.exit(f"error: {_as_one_line(error)}")
    finally:
        warnings.formatwarning = usual
