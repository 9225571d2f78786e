"""Where the words of a batch begin, from the best evidence that it has."""

from __future__ import annotations

from ..columns import Batch
from ..ragged import Array
from .ids import Vocabulary
from .spellings import Spellings


def word_begins(
    batch: Batch, sequence_starts: Array, vocabulary: Vocabulary, spellings: Spellings | None
) -> Array | None:
    """Whether a word begins at each flat position. None if neither columns nor spellings tell."""
    ids = batch["input_ids"].reshape(-1)
    apart = vocabulary.is_delimiter.take(ids)
    if "attention_mask" in batch:
        apart |= batch["attention_mask"].reshape(-1) == 0
    known = apart.copy()
    known[1:] |= apart[:-1]
    known[sequence_starts] = True

    if "word_ids" in batch:
        words = batch["word_ids"].reshape(-1)
        known[1:] |= (words[1:] != words[:-1]) | (words[1:] < 0)
        return known
    if spellings is None:
        return None
    begins = spellings.word_begins(ids, known)
    if "offset_mapping" in batch:
        joined = spellings.joined_to_added(ids, batch["offset_mapping"].reshape(len(ids), 2))
        begins[joined] = known[joined]
    return begins
