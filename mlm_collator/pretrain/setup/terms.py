"""A domain's terms: as new tokens, and as targets that masking favours."""

from __future__ import annotations

import copy
import json
import math
import unicodedata
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tokenizers import AddedToken
from tokenizers.models import Unigram
from transformers import PreTrainedTokenizerBase

from ...collators.weights import Key
from ...models.loading import pieces_of
from ...ragged import Array
from ...vocabulary import Snapshot, tokens_by_id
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

    def survives(term: str, by: PreTrainedTokenizerBase) -> bool:
        text = f"a {term} a"
        return by.decode(by(text, add_special_tokens=False)["input_ids"]) == text

    trial, size = copy.deepcopy(tokenizer), len(tokenizer)
    _add(trial, list(new.values()))
    if garbled := [t for t in new.values() if survives(t, tokenizer) and not survives(t, trial)]:
        warnings.warn(
            f"{len(garbled):,} term(s), such as {garbled[0]!r:.40}, stay in pieces. As one token, "
            "this tokenizer would not decode them rightly. --new_vocabulary has no such limit.",
            stacklevel=2,
        )
    _add(tokenizer, [term for term in new.values() if term not in garbled])
    return len(tokenizer) - size


def _add(tokenizer: PreTrainedTokenizerBase, terms: list[str]) -> None:
    """A token leaves the space before it alone, as no decoder would put that back."""
    if isinstance(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None), Unigram):
        terms = _add_pieces(tokenizer, terms)
    has_words = Snapshot(tokenizer, with_spellings=True).spellings is not None
    tokenizer.add_tokens(
        [AddedToken(term, single_word=has_words and _stands_apart(term)) for term in terms]
    )


def _stands_apart(term: str) -> bool:
    """Whether a letter beside it makes another word. Korean joins its particles to a noun."""
    return has_letters_at_both_ends(term) and not unicodedata.name(term[-1], "").startswith(
        "HANGUL"
    )


def _add_pieces(tokenizer: PreTrainedTokenizerBase, terms: list[str]) -> list[str]:
    """Put words into a SentencePiece model itself, which loses the spaces around added tokens.

    Each is likelier than its pieces together. Returns the terms of several words.
    """
    backend = tokenizer.backend_tokenizer
    model, normalizer = json.loads(backend.to_str())["model"], backend.normalizer
    vocabulary = [*map(tuple, model["vocab"])]
    scores = dict(vocabulary)
    vocabulary += [(token, 0.0) for token in tokens_by_id(tokenizer)[len(vocabulary) :]]
    for term in (term for term in terms if len(term.split()) == 1):
        text = (normalizer.normalize_str(term) if normalizer else term).strip("▁ ")
        piece = text if not text or unicodedata.east_asian_width(text[0]) == "W" else f"▁{text}"
        if piece and piece not in scores:
            scores[piece] = 1 + sum(scores.get(t.value, 0) for t in backend.model.tokenize(piece))
            vocabulary.append((piece, scores[piece]))
    backend.model = Unigram(vocabulary, model["unk_id"], model.get("byte_fallback", False))
    return [term for term in terms if len(term.split()) > 1]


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
