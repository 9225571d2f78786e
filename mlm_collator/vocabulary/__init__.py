"""A tokenizer -> facts about its ids, its sentinels, and where its words begin."""

from .ids import Vocabulary, same_vocabulary, spelled, tokens_by_id
from .snapshot import Snapshot
from .token_bytes import full_stops
from .words import Spellings, word_begins

__all__ = [
    "Snapshot",
    "Spellings",
    "Vocabulary",
    "full_stops",
    "same_vocabulary",
    "spelled",
    "tokens_by_id",
    "word_begins",
]
