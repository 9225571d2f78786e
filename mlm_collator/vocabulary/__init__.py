"""A tokenizer -> facts about its ids, its sentinels, its words and its sentences."""

from .ids import Vocabulary, same_vocabulary, spelled, tokens_by_id
from .snapshot import Snapshot
from .words import Spellings, word_begins

__all__ = [
    "Snapshot",
    "Spellings",
    "Vocabulary",
    "same_vocabulary",
    "spelled",
    "tokens_by_id",
    "word_begins",
]
