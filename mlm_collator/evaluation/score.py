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
from ..models.predict import check_ids_fit, predicting, row_length
from ..ragged import Array
from ..vocabulary import Snapshot, word_begins

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, repr=False, eq=False)
class TextScores:
    """The pseudo-log-likelihoods of texts, in nats and in the texts' order."""

    token_log_likelihoods: list[Array]  # for each text, a value for each of its `tokens`
    tokens: list[list[str]]
    words: int  # between white space, in all the texts that have a score

    @property
    def log_likelihoods(self) -> Array:
        return np.array([each.sum() for each in self.token_log_likelihoods])

    @property
    def pseudo_perplexity(self) -> float:
        """The pseudo-perplexity per token, over all the texts that have a score."""
        scored = [np.count_nonzero(~np.isnan(each)) for each in self.token_log_likelihoods]
        return self._perplexity(int(np.sum(scored)))

    @property
    def pseudo_perplexity_per_word(self) -> float:
        """The pseudo-perplexity per word, which can be compared across tokenizers."""
        return self._perplexity(self.words)

    def _perplexity(self, count: int) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(-np.nansum(self.log_likelihoods) / count)) if count else math.nan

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
    contexts: str | Iterable[str] | None = None,
    within_word: bool = False,
    max_length: int | None = None,
    batch_tokens: int = 4096,
    progress: bool = True,
) -> TextScores:
    """The pseudo-log-likelihood of texts, and of each of their tokens.

    Special tokens are not scored, but unknown ones are. An empty text scores 0, and one with no
    known token NaN.

    Args:
        model: A masked language model, on any device.
        tokenizer: Its tokenizer.
        texts: One text, or many.
        contexts: What comes before each text, or one context for all. The model sees it, with a
            space after it unless white space is there already, but only the text's tokens count.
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
    texts = _strings("texts", texts)
    if contexts is None or isinstance(contexts, str):
        contexts = [contexts or ""] * len(texts)
    contexts = _strings("contexts", contexts)
    if len(contexts) != len(texts):
        raise ValueError(f"There are {len(texts):,} texts and {len(contexts):,} contexts.")
    batch_tokens = integer("batch_tokens", batch_tokens, 1)
    length = row_length(model, tokenizer, max_length)
    encoded = list(_encode(tokenizer, texts, contexts, within_word=within_word))
    check_ids_fit(model, max([tokenizer.mask_token_id, *(t.ids.max(initial=0) for t in encoded)]))
    wanted = [text.ids[text.scored] for text in encoded]
    if unknown := sum(np.count_nonzero(ids == tokenizer.unk_token_id) for ids in wanted):
        warnings.warn(
            f"{unknown:,} token(s) are unknown to the tokenizer. They are scored as "
            f"{tokenizer.unk_token}, which says nothing about the text that they stand for. A "
            "text with no known token scores NaN.",
            stacklevel=2,
        )

    values = [np.zeros(len(ids)) for ids in wanted]
    bar = tqdm(
        desc="Scoring", total=sum(map(len, wanted)), unit=" tokens", disable=not progress, delay=1
    )
    with predicting(model) as predictor, bar:
        for places in _batches(encoded, length, batch_tokens):
            rows = [encoded[text].row(at, length, tokenizer.mask_token_id) for text, at in places]
            losses = predictor.scores(_stacked(rows))[0].tolist()
            for (number, at), loss in zip(places, losses, strict=True):
                values[number][at] = -loss
            bar.update(len(places))
    tokens = [tokenizer.convert_ids_to_tokens(ids.tolist()) for ids in wanted]
    words = 0
    for text, own, each in zip(texts, tokens, values, strict=True):
        if {*own} - {"▁"} == {tokenizer.unk_token}:  # SentencePiece knows any word's space
            each[:] = np.nan
        else:
            words += len(text.split())
    return TextScores(values, tokens, words)


def _strings(name: str, given: str | Iterable[str]) -> list[str]:
    strings = [given] if isinstance(given, str) else list(given)
    for number, each in enumerate(strings):
        if not isinstance(each, str):
            raise ValueError(f"The {name} must be strings, but number {number} is {each!r:.60}.")
    return strings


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
        ids = self.ids[seen]
        hidden = (at <= seen) & (seen < self.hidden_until[index])
        labels = np.where(seen == at, ids, IGNORE_INDEX)
        return np.stack([np.where(hidden, mask_id, ids), self.types[seen], labels])


def _encode(
    tokenizer: PreTrainedTokenizerBase, texts: list[str], contexts: list[str], *, within_word: bool
) -> Iterator[_Text]:
    snapshot = Snapshot(tokenizer, with_spellings=False)
    for text, context in zip(texts, contexts, strict=True):
        if context[-1:].strip() and text[:1].strip():
            context += " "
        row = tokenizer(context + text, return_special_tokens_mask=True, verbose=False)
        ids = np.array(row["input_ids"], np.int64)
        own = np.flatnonzero(np.equal(row["special_tokens_mask"], 0))
        if not context:
            scored = own
        elif tokenizer.is_fast:  # a token may hold the context's last space, and the text's start
            scored = own[[row.token_to_chars(at).end > len(context) for at in own.tolist()]]
        else:
            scored = own[len(tokenizer.tokenize(context.removesuffix(" "))) :]
        scored = scored[~snapshot.vocabulary.is_delimiter[ids[scored]]]
        ends = scored + 1
        if within_word and len(scored):
            words = row.word_ids() if tokenizer.is_fast else None
            begins = np.append(_word_begins(ids, words, snapshot), True).nonzero()[0]
            ends = begins[begins.searchsorted(scored, "right")]
        types = np.array(row.get("token_type_ids", np.zeros_like(ids)), np.int64)
        body = range(own[0], own[-1] + 1) if len(own) else range(0)
        yield _Text(ids, types, body, scored, ends)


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
