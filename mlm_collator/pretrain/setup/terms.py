"""A domain's terms: as new tokens, and as targets that masking favours."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from ...collators.weights import Key
from ...models.loading import pieces_of
from ...ragged import Array
from ...vocabulary import Snapshot
from ...vocabulary.words import has_letters_at_both_ends


def read_terms(path: str | None, weight: float = 1.0) -> dict[str, float]:
    """Each line's term, with the weight that follows it after a tab, or else `weight`."""
    if path is None:
        return {}
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8. Save the terms in that encoding.") from None
    terms = {}
    for number, line in enumerate(lines, 1):
        term, _, given = map(str.strip, line.strip().partition("\t"))
        try:
            value = float(given or weight)
        except ValueError:
            value = math.nan
        if "\0" in term or not 0 <= value < math.inf:
            raise ValueError(
                f"Line {number} of {path} is {line!r:.60}. Give a term, and perhaps a tab and a "
                "finite weight of at least 0."
            )
        if term:
            terms[term] = value
    if not terms:
        raise ValueError(f"{path} holds no terms. Give one a line.")
    return terms


def add_tokens(tokenizer: PreTrainedTokenizerBase, terms: Iterable[str]) -> int:
    """Make each term one token, unless it is that already. Returns how many were added."""
    new: dict[object, str] = {}  # by their pieces, in which an uncased tokenizer sees one term
    known = tokenizer.get_vocab()
    for term in terms:
        pieces = pieces_of(term, tokenizer)
        if term not in known and tokenizer.unk_token_id in pieces:
            new[term] = term
        elif term not in known and len(pieces) > 1:
            new.setdefault(tuple(pieces), term)
    has_words, size = Snapshot(tokenizer, with_spellings=True).spellings is not None, len(tokenizer)
    # A token takes in the space before it, as the vocabulary's own do, and splits no longer word.
    tokenizer.add_tokens(
        [
            AddedToken(term, single_word=has_words and has_letters_at_both_ends(term), lstrip=True)
            for term in new.values()
        ]
    )
    return len(tokenizer) - size


def token_weights(
    tokenizer: PreTrainedTokenizerBase, terms: dict[str, float], counts: Array | None, power: float
) -> dict[Key, float]:
    """The `token_weights` that favour these terms, and rare tokens by the given power."""
    by_id = np.ones(len(tokenizer)) if counts is None else (counts + 1.0) ** -power
    weights: dict[Key, float] = {int(at): by_id[at] for at in np.flatnonzero(by_id != 1)}
    absent = []
    for term, weight in terms.items():
        forms = {tuple(pieces_of(term, tokenizer, spaced=spaced)) for spaced in (True, False)}
        forms = {ids for ids in forms if ids and tokenizer.unk_token_id not in ids}
        for ids in forms:
            weights[ids if len(ids) > 1 else ids[0]] = weight * by_id[list(ids)].mean()
        if not any(counts is None or counts[list(ids)].all() for ids in forms):
            absent.append(term)
    if absent:
        warnings.warn(
            f"{len(absent):,} of the {len(terms):,} terms to weigh, such as {absent[0]!r:.40}, "
            "have tokens that are unknown or were not seen in the training text.",
            stacklevel=2,
        )
    return weights
