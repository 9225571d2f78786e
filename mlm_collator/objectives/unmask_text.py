"""A text that `unmask` works on: its ids, and the way back from those to the user's characters."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..ragged import Array

Text = str | tuple[str, str]

_USUAL_MASKS = re.compile(r"\[mask\]|<mask>", re.I)
_CONTEXT = 16  # the tokens before a run of masks that can bear on its spelling


class Room(NamedTuple):
    masks: int  # that a prompt gets
    prompt_and_masks: int  # the most tokens that these may come to
    limit: int  # the tokens that the model takes


class Draft:
    """A text whose masks are being filled."""

    def __init__(self, tokenizer: Any, text: Any, room: Room, seed: int) -> None:
        self._tokenizer, self._mask = tokenizer, tokenizer.mask_token
        self._runs = re.compile(rf"( *)((?: *{re.escape(self._mask)})+)")
        self._parts = parts = self._checked_parts(text)
        has_own_masks = bool(parts[-1]) and self._mask in "".join(parts)
        is_prompt = room.masks > 0 and not has_own_masks
        if is_prompt:
            prompt_length = len(self._encoded(parts[-1] + self._mask)["input_ids"]) - 1
            masks = min(room.masks, room.prompt_and_masks - prompt_length)
            parts[-1] += self._mask * max(masks, 1)

        row = self._encoded(parts[-1])
        self.ids = np.array(row["input_ids"], np.int64)
        self.types = np.array(row.get("token_type_ids", np.zeros_like(self.ids)), np.int64)
        self._masks = self.unfilled = np.flatnonzero(self.ids == tokenizer.mask_token_id)
        if len(self.ids) > room.limit and len(self._masks):
            raise ValueError(
                f"The text {text!r:.40} needs {len(self.ids):,} tokens, and the model takes "
                f"{room.limit:,}. Shorten it."
            )
        if len(self._masks) != sum(part.count(self._mask) for part in parts):
            raise ValueError(f"The tokenizer does not read each {self._mask} in {text!r:.40}.")

        # A user's own masks at the end may close too, but the first of them must be filled.
        *_, last_run, rest = ["", *self._runs.split(parts[-1])]
        closable = 0 if rest.strip() else last_run.count(self._mask)
        if closable and not is_prompt:
            closable -= 1
        self.closes_from = self._masks[-closable] if closable else len(self.ids)
        self._end = len(self.ids)  # where the first closing token was drawn
        self.random = np.random.default_rng([seed, *self.ids.tolist()])

    def _checked_parts(self, text: Any) -> list[str]:
        parts = [*text] if isinstance(text, tuple | list) and len(text) == 2 else [text]
        if not all(isinstance(part, str) for part in parts):
            raise ValueError(f"A text must be a string or a pair of strings, got {text!r:.60}.")
        whole = "".join(parts)
        other = _USUAL_MASKS.search(whole)
        if other and self._mask not in whole:
            raise ValueError(f"This tokenizer's mask is {self._mask}, but a text has {other[0]}.")
        return parts

    def _encoded(self, last: str) -> dict[str, list[int]]:
        # In a batch of one, as a pair whose second text is empty would otherwise be no pair.
        batch = self._tokenizer(*([part] for part in (*self._parts[:-1], last)), verbose=False)
        return {name: rows[0] for name, rows in batch.items()}

    @property
    def is_finished(self) -> bool:
        return not (self.unfilled < self._end).any()

    def due(self, step: int, steps: int | None) -> int:
        """The tokens to keep at a step. They are spread evenly, with any remainder first."""
        each, remainder = divmod(len(self._masks), steps or len(self._masks))
        return each + 1 if step < remainder else each

    def keep(self, places: Array, tokens: Array, closes: Array) -> None:
        self.ids[places] = tokens
        self.unfilled = np.setdiff1d(self.unfilled, places)
        self._end = places[closes].min(initial=self._end)

    def text(self) -> Text:
        """The user's own characters, with what the ids now spell in place of each run of masks."""
        places, written = iter(self._masks.tolist()), []
        for part in self._parts:
            text, *pieces = self._runs.split(part)
            for gap, run, following in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
                own = list(islice(places, run.count(self._mask)))
                if own[0] < self._end:
                    stop = min(own[-1] + 1, self._end)
                    text += self._filling(own[0], stop, text, gap, run)
                text += following
            written.append(text)
        return written[0] if len(written) == 1 else (written[0], written[1])

    def _filling(self, start: int, stop: int, before: str, gap: str, run: str) -> str:
        """These ids as text, spaced as their masks were unless that would make other tokens of it.

        ([MASK])             (tea)       where decoding would give "( tea )"
        MA<mask><mask>T      MAKKT       where it would give "M A K K T"
        the kettle [MASK]    the kettles if the token is "##s"
        """
        first = max(start - _CONTEXT, 0)
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        context = decode(self.ids[first:start].tolist())
        both = decode(self.ids[first:stop].tolist())
        decoded = both[len(os.path.commonprefix([context, both])) :]  # noqa: RUF071
        spaced = gap + decoded.lstrip(" ")
        if not before[-1:].strip() or context[-1:].isspace():  # no word stands just before it
            return spaced
        compact = spaced if " " in run else gap + decoded.replace(" ", "")
        word = before.rsplit(maxsplit=1)[-1]
        tokenize = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        for filling in (compact, spaced):
            with suppress(Exception):  # which a tokenizer with no unknown token raises
                if tokenize(word + filling) == tokenize(word + decoded):
                    return filling
        return decoded
