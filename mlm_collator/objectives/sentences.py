"""Where sentences end, read from the tokens on the two sides of each join."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..ragged import Array
from ..vocabulary.ids import tokens_by_id
from ..vocabulary.token_bytes import convention_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FULL_STOP = re.compile(r"""[.!?。！？؟۔।։።]["'”’)\]]*\s*\Z""")
_NEEDS_SPACE = re.compile(r"[.!?]\Z")
_GLUED = re.compile(r"\A[0-9A-Za-z]")


class FullStops(NamedTuple):
    """Each table has a flag for every id."""

    is_stop: Array
    needs_space: Array  # it ends no sentence if the next token is glued on, as in 3.14
    is_glued: Array

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> FullStops:
        tokens = tokens_by_id(tokenizer)
        spelled = map(convention_of(tokenizer, tokens) or str.encode, tokens)
        texts = [each.decode(errors="replace") for each in spelled]

        def table(pattern: re.Pattern[str]) -> Array:
            return np.array([pattern.search(text) is not None for text in texts])

        return cls(table(_FULL_STOP), table(_NEEDS_SPACE), table(_GLUED))

    def find(self, ids: Array) -> Array:
        """Whether a sentence ends at each flat position of a padded batch."""
        stops = self.is_stop.take(ids).ravel()
        at = stops.nonzero()[0]
        at = at[(at + 1) % ids.shape[-1] > 0]  # those with a next token
        stops[at] = ~(self.needs_space[ids.take(at)] & self.is_glued[ids.take(at + 1)])
        return stops
