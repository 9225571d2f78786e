"""A tokenizer -> facts about its ids, and where its words begin."""

from .boundaries import word_begins
from .ids import Vocabulary, same_vocabulary, spelled, tokens_by_id
from .snapshot import Snapshot
from .spellings import Spellings

__all__ = [
    "Snapshot",
    "Spellings",
    "Vocabulary",
    "same_vocabulary",
    "spelled",
    "tokens_by_id",
    "word_begins",
]
