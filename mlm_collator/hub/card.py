"""The card of a collator's repository: its settings, the rates they deliver, and how to load it."""

from __future__ import annotations

import reprlib
from textwrap import indent
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from .._version import __version__
from ..inspection.audit import audit

_METADATA = "---\nlibrary_name: mlm_collator\ntags:\n- data-collator\n- masked-lm\n---\n\n"
_END = "<!-- end of the part that push_to_hub rewrites -->"
_ROWS, _LENGTH = 2000, 128  # of the sample on which the rates are measured


class CardFacts(NamedTuple):
    """What a card tells beyond the options."""

    class_name: str
    vocabulary_size: int
    rates: tuple[str, str] | None  # how they were measured, and their table

    @classmethod
    def of(cls, collator: Any, class_name: str) -> CardFacts:
        return cls(class_name, collator.vocabulary.size, _delivered_rates(collator))


def updated(
    existing: str | None,
    options: dict[str, Any],
    facts: CardFacts,
    repo_id: str,
    subfolder: str,
    *,
    include_code: bool,
) -> str:
    """A new card, or `existing` with this collator's part, if it has one, brought up to date."""
    start = f"<!-- mlm_collator: /{quote(subfolder)} -->"
    if existing is None:
        existing = f"{_METADATA}# A collator for masked language models\n\n{start}{_END}\n"
    before, _, rest = existing.partition(start)
    _, found, after = rest.partition(_END)
    if not found:
        return existing
    settings = {"vocabulary size": facts.vocabulary_size, **options}
    has_schedule = bool(options.get("rate_schedule"))
    usage = _usage(facts.class_name, repo_id, subfolder, include_code, has_schedule)
    sections = [usage, _settings(settings)]
    if facts.rates is not None:
        method, table = facts.rates
        sections += ["## Delivered rates", method, code_block(table)]
    return "\n\n".join([before + start, *sections, _END + after])


def code_block(text: str) -> str:
    return indent(text, "    ")  # no text can break out of an indented block, as it can a fence


def _usage(name: str, repo_id: str, subfolder: str, include_code: bool, has_schedule: bool) -> str:
    if include_code:
        where = "This repository holds the source of the `mlm_collator` package. Install it:"
        install = f"hf download {repo_id} --local-dir collator && pip install ./collator"
    else:
        where = f"Install the `mlm_collator` package, {__version__} or later, in a clone of it:"
        install = "pip install ."
    arguments = repr(repo_id) + (f", subfolder={subfolder!r}" if subfolder else "")
    load = f"from mlm_collator import {name}\n\ncollator = {name}.from_pretrained({arguments})"
    takers = "a Trainer or a DataLoader"
    if has_schedule:
        takers = "`MLMTrainer`, which alone follows its `rate_schedule`"
    then = f"Then pass the collator to {takers}. Loading runs no code from here."
    return "\n\n".join(["## Use", where, code_block(install), then, code_block(load)])


def _settings(settings: dict[str, Any]) -> str:
    rows = [f"| {name} | `{reprlib.repr(value)}` |" for name, value in settings.items()]
    return "\n".join(["## Settings", "", "| setting | value |", "|---|---|", *rows])


def _delivered_rates(collator: Any) -> tuple[str, str] | None:
    ordinary = np.setdiff1d(np.flatnonzero(collator.plan.maskable), collator.plan.marks)
    if not collator.options.mlm or not len(ordinary):
        return None
    layout = {"word_ids": list(range(_LENGTH))}
    if collator.options.packed:
        layout["position_ids"] = list(range(_LENGTH))
    sequences = np.random.default_rng(0).choice(ordinary, (_ROWS, _LENGTH)).tolist()
    report = audit(collator.fixed(), [{"input_ids": ids, **layout} for ids in sequences])
    method = f"Measured on {_ROWS:,} sequences of {_LENGTH} random tokens, each token a word."
    if schedule := collator.options.rate_schedule:
        points = ", ".join(f"{rate:.1%} at {progress:.0%}" for progress, rate in schedule)
        method += (
            " These are the rates of evaluation. In training, the masking rate follows the share "
            f"of the steps that is done: {points}."
        )
    return method, str(report)
