"""Pseudo-log-likelihood (Salazar et al., 2020): each token is masked in turn, and predicted."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..checks import integer
from ..columns import IGNORE_INDEX, NO_WORD
from ..fast.batch_layout import position_limit
from ..ragged import Array
from ..vocabulary import Snapshot, word_begins
from .predict import check_ids_fit, predicting

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST = 512  # for a model and a tokenizer that state no limit


@dataclass(frozen=True, repr=False, eq=False)
class TextScores:
    """The pseudo-log-likelihoods of texts, in nats and in the texts' order."""

    token_log_likelihoods: list[Array]  # for each text, a value for each of its `tokens`
    tokens: list[list[str]]
    words: int  # in all the texts, between white space

    @property
    def log_likelihoods(self) -> Array:
        return np.array([each.sum() for each in self.token_log_likelihoods])

    @property
    def pseudo_perplexity(self) -> float:
        """The pseudo-perplexity per token, over all the texts."""
        return self._perplexity(sum(map(len, self.tokens)))

    @property
    def pseudo_perplexity_per_word(self) -> float:
        """The pseudo-perplexity per word, which can be compared across tokenizers."""
        return self._perplexity(self.words)

    def _perplexity(self, count: int) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(-self.log_likelihoods.sum() / count)) if count else math.nan

    def __repr__(self) -> str:
        return (
            f"{len(self.tokens):,} texts, {sum(map(len, self.tokens)):,} tokens: pseudo-perplexity "
            f"{self.pseudo_perplexity:,.5g} per token, "
            f"{self.pseudo_perplexity_per_word:,.5g} per word"
        )


def score(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    texts: str | Iterable[str],
    *,
    within_word: bool = False,
    max_length: int | None = None,
    batch_tokens: int = 4096,
    progress: bool = True,
) -> TextScores:
    """The pseudo-log-likelihood of texts, and of each of their tokens.

    Special tokens are not scored, but unknown ones are. An empty text scores 0.

    Args:
        model: A masked language model, on any device.
        tokenizer: Its tokenizer.
        texts: One text, or many.
        within_word: Also mask the rest of a token's word, to its right (Kauf and Ivanova, 2023), so
            that a rare word's later pieces do not give its first away.
        max_length: The most tokens that the model sees at once. By default its limit. In a longer
            text, each token is scored in the middle of a window of this length.
        batch_tokens: The tokens in a batch, which bound the memory.
        progress: Show a progress bar, if the work takes more than a moment.

    Returns:
        `log_likelihoods`, one for each text; `tokens` and `token_log_likelihoods`, a list for each;
        `pseudo_perplexity` and `pseudo_perplexity_per_word`.

    >>> from tokenizers import Tokenizer, models, pre_tokenizers
    >>> from transformers import BertConfig, BertForMaskedLM, PreTrainedTokenizerFast
    >>> words = Tokenizer(models.WordLevel({"[MASK]": 0, "a": 1, "fox": 2}))
    >>> words.pre_tokenizer = pre_tokenizers.Whitespace()
    >>> tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, mask_token="[MASK]")
    >>> model = BertForMaskedLM(BertConfig(vocab_size=10, hidden_size=12, num_hidden_layers=1))
    >>> scores = score(model, tokenizer, ["a fox", ""])
    >>> scores.tokens, scores.log_likelihoods < 0
    ([['a', 'fox'], []], array([ True, False]))
    """
    texts = [texts] if isinstance(texts, str) else list(texts)
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"score takes texts, but number {number} is {text!r:.60}.")
    if tokenizer.mask_token_id is None:
        raise ValueError("The tokenizer has no mask token, so its model cannot be scored this way.")
    batch_tokens = integer("batch_tokens", batch_tokens, 1)
    length = _row_length(model, tokenizer, max_length)
    encoded = list(_encode(tokenizer, texts, within_word=within_word))
    check_ids_fit(model, max([tokenizer.mask_token_id, *(t.ids.max(initial=0) for t in encoded)]))
    wanted = [text.ids[text.scored] for text in encoded]
    if unknown := sum(np.count_nonzero(ids == tokenizer.unk_token_id) for ids in wanted):
        warnings.warn(
            f"{unknown:,} token(s) are unknown to the tokenizer. They are scored as "
            f"{tokenizer.unk_token}, which says nothing about the text that they stand for.",
            stacklevel=2,
        )

    values = [np.zeros(len(ids)) for ids in wanted]
    bar = tqdm(
        desc="Scoring", total=sum(map(len, wanted)), unit=" tokens", disable=not progress, delay=1
    )
    with predicting(model) as predict, bar:
        for places in _batches(encoded, length, batch_tokens):
            rows = [encoded[text].row(at, length, tokenizer.mask_token_id) for text, at in places]
            losses = predict(_stacked(rows))[0].tolist()
            for (number, at), loss in zip(places, losses, strict=True):
                values[number][at] = -loss
            bar.update(len(places))
    tokens = [tokenizer.convert_ids_to_tokens(ids.tolist()) for ids in wanted]
    return TextScores(values, tokens, sum(len(text.split()) for text in texts))


class _Text(NamedTuple):
    ids: Array  # with the special tokens around it
    types: Array
    body: range  # the positions between those
    scored: Array  # positions
    hidden_until: Array  # for each of those, where the masking that starts at it ends

    def row(self, index: int, length: int, mask_id: int) -> Array:
        """(3, at most `length`): the ids, token types and labels that score one token."""
        at, body = self.scored[index], self.body
        room = len(body) - max(len(self.ids) - length, 0)
        start = min(max(at - room // 2, body.start), body.stop - room)
        seen = np.r_[: body.start, start : start + room, body.stop : len(self.ids)]
        ids, hidden = self.ids[seen], (at <= seen) & (seen < self.hidden_until[index])
        labels = np.where(seen == at, ids, IGNORE_INDEX)
        return np.stack([np.where(hidden, mask_id, ids), self.types[seen], labels])


def _row_length(model: nn.Module, tokenizer: PreTrainedTokenizerBase, wanted: int | None) -> int:
    limit, stated = position_limit(model), tokenizer.model_max_length
    if wanted is None:
        wanted = min(limit or (stated if stated < 10**9 else _LONGEST), stated)
    least = tokenizer.num_special_tokens_to_add() + 1
    return integer("max_length", wanted, least, limit or math.inf)


def _encode(
    tokenizer: PreTrainedTokenizerBase, texts: list[str], *, within_word: bool
) -> Iterator[_Text]:
    snapshot = Snapshot(tokenizer, with_spellings=False)
    for text in texts:
        row = tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids = np.array(row["input_ids"], np.int64)
        own = np.flatnonzero(np.equal(row["special_tokens_mask"], 0))
        scored = own[~snapshot.vocabulary.is_delimiter[ids[own]]]
        ends = scored + 1
        if within_word and len(scored):
            words = row.word_ids() if tokenizer.is_fast else None
            begins = np.append(_word_begins(ids, words, snapshot), True).nonzero()[0]
            ends = begins[begins.searchsorted(scored, "right")]
        types = np.array(row.get("token_type_ids", np.zeros_like(ids)), np.int64)
        yield _Text(ids, types, range(own[0], own[-1] + 1) if len(own) else range(0), scored, ends)


def _word_begins(ids: Array, words: list[int | None] | None, snapshot: Snapshot) -> Array:
    """Where words begin: by the tokenizer's `word_ids` if it has them, as in the paper."""
    batch, spellings = {"input_ids": ids}, None
    if words is None:
        spellings = snapshot.spellings
    else:
        batch["word_ids"] = np.array([NO_WORD if word is None else word for word in words])
    begins = word_begins(batch, np.zeros(1, np.int64), snapshot.vocabulary, spellings)
    if begins is None:
        raise ValueError("This tokenizer shows no word boundaries. Drop within_word.")
    return begins


def _batches(texts: list[_Text], length: int, tokens: int) -> Iterator[list[tuple[int, int]]]:
    """(text, token) pairs whose rows are equally long, so that no padding can touch a score.

    The longest come first, so that a lack of memory shows at once.
    """

    def width(text: int) -> int:
        return min(len(texts[text].ids), length)

    for size, members in groupby(sorted(range(len(texts)), key=width, reverse=True), width):
        places = ((text, at) for text in members for at in range(len(texts[text].scored)))
        while batch := list(islice(places, max(tokens // max(size, 1), 1))):
            yield batch


def _stacked(rows: list[Array]) -> dict[str, Tensor]:
    ids, types, labels = torch.from_numpy(np.stack(rows, axis=1))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    return batch | ({"token_type_ids": types} if types.any() else {})  # not every model takes them
