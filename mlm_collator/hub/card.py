"""The card of a collator's repository: its settings, the rates they deliver, and how to load it."""

from __future__ import annotations

import reprlib
from dataclasses import asdict
from textwrap import indent
from typing import TYPE_CHECKING
from urllib.parse import quote

import numpy as np

from .. import __version__

if TYPE_CHECKING:
    from ..collators.mlm import MLMCollator

_METADATA = "---\nlibrary_name: mlm_collator\ntags:\n- data-collator\n- masked-lm\n---\n\n"
_END = "<!-- end of the part that push_to_hub rewrites -->"
_ROWS, _LENGTH = 2000, 128


def updated(
    existing: str | None, collator: MLMCollator, repo_id: str, subfolder: str, *, include_code: bool
) -> str:
    """A new card, or `existing` with this collator's part, if it has one, brought up to date."""
    start = f"<!-- mlm_collator: /{quote(subfolder)} -->"
    if existing is None:
        existing = f"{_METADATA}# A collator for masked language models\n\n{start}{_END}\n"
    before, _, rest = existing.partition(start)
    _, found, after = rest.partition(_END)
    if not found:
        return existing
    sections = [_usage(repo_id, subfolder, include_code), _settings(collator), _rates(collator)]
    return "\n\n".join([before + start, *filter(None, sections), _END + after])


def _code(text: str) -> str:
    return indent(text, "    ")  # no text can break out of an indented block, as it can a fence


def _usage(repo_id: str, subfolder: str, include_code: bool) -> str:
    if include_code:
        where = "This repository holds the source of the `mlm_collator` package. Install it:"
        install = f"hf download {repo_id} --local-dir collator\npip install ./collator"
    else:
        where = f"Install the `mlm_collator` package, {__version__} or later, in a clone of it:"
        install = "pip install ."
    arguments = repr(repo_id) + (f", subfolder={subfolder!r}" if subfolder else "")
    load = "from mlm_collator import MLMCollator\n\n"
    load += f"collator = MLMCollator.from_pretrained({arguments})"
    then = "Then pass the collator to a Trainer or a DataLoader. Loading runs no code from here."
    return "\n\n".join(["## Use", where, _code(install), then, _code(load)])


def _settings(collator: MLMCollator) -> str:
    settings = {"vocabulary size": collator.vocabulary.size, **asdict(collator.options)}
    rows = [f"| {name} | `{reprlib.repr(value)}` |" for name, value in settings.items()]
    return "\n".join(["## Settings", "", "| setting | value |", "|---|---|", *rows])


def _rates(collator: MLMCollator) -> str | None:
    from ..inspection.auditing import audit

    ordinary = np.flatnonzero(collator.masker.maskable)
    if not collator.options.mlm or not len(ordinary):
        return None
    rows = np.random.default_rng(0).choice(ordinary, (_ROWS, _LENGTH)).tolist()
    examples = [{"input_ids": row, "word_ids": list(range(_LENGTH))} for row in rows]
    method = f"Measured on {_ROWS:,} sequences of {_LENGTH} random tokens, each token a word."
    report = audit(collator.fixed(), examples)
    return "\n\n".join(["## Delivered rates", method, _code(str(report))])
