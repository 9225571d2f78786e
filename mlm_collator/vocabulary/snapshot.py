"""What has been read from a tokenizer, and whether it still holds."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from .ids import Vocabulary, tokens_by_id
from .token_bytes import spell
from .words import Spellings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Snapshot:
    """A cache of what was read from a tokenizer, which takes a second for a large one.

    `with_spellings` reads the spellings in the same pass.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, with_spellings: bool) -> None:
        tokens = tokens_by_id(tokenizer)
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer, tokens)
        self._is_fast = tokenizer.is_fast
        self._signs = self._current_signs()
        if with_spellings:
            self.spellings = spell(tokenizer, tokens)

    @cached_property
    def spellings(self) -> Spellings | None:
        return spell(self.tokenizer, tokens_by_id(self.tokenizer))

    def holds_for(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        """False once tokens are added, or the padding or mask token changes. This is cheap."""
        return tokenizer is self.tokenizer and self._current_signs() == self._signs

    def _current_signs(self) -> tuple[object, ...]:
        tokenizer, size = self.tokenizer, self.vocabulary.size
        # In transformers 4, the length of a fast tokenizer takes milliseconds.
        growth = tokenizer.convert_ids_to_tokens(size) if self._is_fast else len(tokenizer)
        return growth, tokenizer.pad_token, tokenizer.mask_token
