"""A tokenizer -> facts about its ids, and where its words begin."""

from .conventions import spell
from .ids import Vocabulary, tokens_by_id
from .spellings import Spellings

__all__ = ["Spellings", "Vocabulary", "spell", "tokens_by_id"]
