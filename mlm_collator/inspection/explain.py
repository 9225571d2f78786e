"""One example's way through the masking, as aligned text and as HTML."""

from __future__ import annotations

import html
import shutil
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ..columns import Batch
from ..masking import GONE, Masked, Treatment
from ..ragged import Array
from ..vocabulary import spelled
from .audit import padded_arrays, without_schedule

_TREATMENTS = {"mask": Treatment.MASKED, "random": Treatment.RANDOM, "keep": Treatment.KEPT}
_COLOURS = {"mask": "#ffd591", "random": "#f7b2c4", "keep": "#b5e3c0"}
_HTML_WIDTH = 100  # characters to a line of the table


def explain(collator: Any, example: Any) -> Explanation:
    """Mask one example, and show every stage.

    Args:
        collator: A collator of this package whose masking is not overridden.
        example: A text, a list of ids or a row.

    Returns:
        An `Explanation`, which prints as aligned text and shows in colour in a notebook.

    >>> from mlm_collator import MLMCollator
    >>> collator = MLMCollator.from_ids(vocab_size=100, pad_token_id=0, mask_token_id=1)
    >>> sum(explain(collator, list(range(10, 30))).stages["selected"])
    3
    """
    if not hasattr(collator, "decide") or collator.overrides(
        "__call__", "mask", "torch_call", "numpy_call", "torch_mask_tokens", "numpy_mask_tokens"
    ):
        raise TypeError(
            "explain shows the stages of this package's own masking, which "
            f"{type(collator).__name__} does not use as it is. audit measures any collator."
        )
    if isinstance(example, str):
        if collator.tokenizer is None:
            raise ValueError("This collator has no tokenizer. Pass the example as a list of ids.")
        example = collator.tokenizer(example)
    batch = padded_arrays(collator, [example])
    masked, options = without_schedule(collator).decide(batch), collator.options
    stages = _stages(collator, batch, masked)
    if masked.inserted is not None:  # each gets a column of its own
        _, positions, ids = (each[::-1].tolist() for each in masked.inserted)
        for at, token in zip(positions, ids, strict=True):
            for name, cells in stages.items():
                blank = "" if isinstance(cells[0], str) else False
                cells.insert(at, spelled(collator.tokenizer, token) if name == "inputs" else blank)
    if masked.denoisers is None or options.denoisers is None:
        return Explanation(stages)
    return Explanation(stages, str(options.mixture[masked.denoisers[0]]))


def _stages(collator: Any, batch: Batch, masked: Masked) -> dict[str, list[Any]]:
    def spell(ids: Array) -> list[str]:
        return ["" if i == GONE else spelled(collator.tokenizer, i) for i in ids[0].tolist()]

    ids, positions = batch["input_ids"], range(batch["input_ids"].size)
    treatments = dict(zip(masked.targets.tolist(), masked.treatments.tolist(), strict=True))
    stages: dict[str, list[Any]] = {} if masked.order is None else {"unshuffled": spell(ids)}
    stages["tokens"] = tokens = spell(masked.shuffled(ids))
    stages["eligible"] = masked.eligible.tolist()
    if (weights := collator.plan.weights(batch)) is not None:
        stages["weight"] = [f"{each:.3g}" for each in weights]
    stages["selected"] = [at in treatments for at in positions]
    for name, treatment in _TREATMENTS.items():
        stages[name] = [treatments.get(at) == treatment for at in positions]
    stages["inputs"] = spell(masked.inputs(ids))
    label_pad = str(collator.plan.label_pad)
    stages["labels"] = [tokens[at] if at in treatments else label_pad for at in positions]
    if getattr(collator.options, "infills", False):
        stages["labels"] = spell(np.where(batch["attention_mask"], ids, GONE))
    if masked.loss_weights is not None:
        stages["loss weight"] = _loss_weights(masked, ids.size)
    return stages


def _loss_weights(masked: Masked, size: int) -> list[str]:
    weights = dict(zip(masked.targets.tolist(), np.asarray(masked.loss_weights), strict=True))
    return [f"{weights.get(at, 0):.3g}" for at in range(size)]


@dataclass(frozen=True, repr=False)
class Explanation:
    stages: dict[str, list[Any]]  # a flag or a token for each position
    denoiser: str | None = None  # the one that the example drew

    def __repr__(self) -> str:
        margin = max(map(len, self.stages))
        blocks = [f"denoiser {self.denoiser}"] if self.denoiser else []
        for positions in self._lines(shutil.get_terminal_size().columns - margin):
            lines = []
            for name in self.stages:
                cells = [_pad(self._cell(name, at), self._column_width(at)) for at in positions]
                lines.append("  ".join([name.ljust(margin), *cells]).rstrip())
            blocks.append("\n".join(lines))
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        tokens = self.stages["tokens"]
        text = [token for token, ok in zip(tokens, self.stages["eligible"], strict=True) if ok]
        direction = "rtl" if 2 * sum(map(_is_right_to_left, text)) > len(text) else "ltr"
        tables = [f"<p>denoiser {html.escape(self.denoiser)}</p>"] if self.denoiser else []
        for positions in self._lines(_HTML_WIDTH):
            rows = "".join(
                f'<tr style="background:none"><th style="text-align:start;padding:2px 8px">{name}'
                f"</th>{''.join(self._html_cell(name, at) for at in positions)}</tr>"
                for name in self.stages
            )
            style = "border-collapse:collapse;margin-block:0 1em;margin-inline:0 auto"
            tables.append(f'<table style="{style}">{rows}</table>')
        # The classes stop notebooks from reading the text between two dollar signs as mathematics.
        return (
            f'<div dir="{direction}" class="tex2jax_ignore mathjax_ignore" '
            f'style="font:14px sans-serif">{"".join(tables)}</div>'
        )

    def html(self) -> str:
        """A whole page."""
        return f'<!doctype html><meta charset="utf-8"><title>Masking</title>{self._repr_html_()}'

    def _html_cell(self, name: str, at: int) -> str:
        style = "text-align:center;padding:2px 6px;white-space:pre"
        treatment = next((each for each in _TREATMENTS if self.stages[each][at]), None)
        labels = "labels" if self.stages["labels"][at] == self.stages["tokens"][at] else None
        if treatment and name in (treatment, "tokens", "inputs", labels):
            style += f";background:{_COLOURS[treatment]};color:#000"
        elif not treatment and name not in ("tokens", "inputs"):
            style += ";opacity:.45"
        return f'<td style="{style}"><bdi>{html.escape(self._cell(name, at))}</bdi></td>'

    def _cell(self, name: str, at: int) -> str:
        value = self.stages[name][at]
        if isinstance(value, str):
            return value
        return "x" if value else ""

    def _column_width(self, at: int) -> int:
        return max(_width(self._cell(name, at)) for name in self.stages)

    def _lines(self, room: int) -> Iterator[range]:
        """The positions, in stretches that fit `room` characters."""
        start = used = 0
        for at in range(len(self.stages["tokens"])):
            width = self._column_width(at) + 2
            if used and used + width > room:
                yield range(start, at)
                start, used = at, 0
            used += width
        yield range(start, len(self.stages["tokens"]))


def _is_right_to_left(text: str) -> bool:
    return any(unicodedata.bidirectional(character) in ("R", "AL") for character in text)


@lru_cache(maxsize=2**14)
def _width(text: str) -> int:
    """The cells that `text` takes in a terminal."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def _pad(text: str, width: int) -> str:
    # Left-to-right marks keep a terminal from swapping Arabic neighbours out of their columns.
    shown = f"\u200e{text}\u200e" if _is_right_to_left(text) else text
    return shown + " " * (width - _width(text))
