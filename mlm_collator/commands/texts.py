"""The file of texts that `mlm-collator` and its subcommands read."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..checks import integer
from ..corpus import files
from ..corpus.formats import Reading


def add_text_flags(parser: argparse.ArgumentParser, lines: int | None) -> None:
    parser.add_argument("file", type=Path, help="A text a line, or any file that train.py reads.")
    parser.add_argument(
        "--lines", type=int, default=lines, help=f"Texts to read. Default: {lines or 'all'}."
    )
    parser.add_argument("--encoding", default="utf-8", help="The file's encoding.")
    parser.add_argument("--text_column", help="The column that holds the text, in a table.")
    parser.add_argument("--separator", help='The character between cells, or "tab".')
    parser.add_argument(
        "--no_quotes", action="store_false", dest="quotes", help="No cell is quoted."
    )
    parser.add_argument(
        "--sample_by",
        choices=["line", "paragraph", "document"],
        default="line",
        help="What a text is, in plain text.",
    )


def take_texts(flags: dict[str, Any]) -> list[str]:
    """Read the texts, and remove the flags that say how."""
    names = ("encoding", "text_column", "separator", "quotes", "sample_by")
    reading, path, lines = Reading(*map(flags.pop, names)), flags.pop("file"), flags.pop("lines")
    limit = None if lines is None else integer("--lines", lines, 1)
    if not (texts := list(islice(_texts(path, reading), limit))):
        raise ValueError(f"{path} holds no text. Name a file that does.")
    return texts


def _texts(path: Path, reading: Reading) -> Iterator[str]:
    for found in files.find(path, reading):
        if found.is_dir():
            from ..corpus.sources import saved_texts  # `datasets` takes seconds to import

            yield from saved_texts(found, reading)
        else:
            yield from files.read(found, reading)
