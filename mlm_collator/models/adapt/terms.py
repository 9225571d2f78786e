"""A domain's terms: as new tokens, and as targets that masking favours."""

from __future__ import annotations

import copy
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import AddedToken
from tokenizers.models import Unigram
from transformers import PreTrainedTokenizerBase

from ...collators.weights import Key
from ...corpus.sources import Source, sample
from ...ragged import Array
from ...vocabulary import Snapshot, tokens_by_id
from ...vocabulary.words import has_letters_at_both_ends
from ..loading import pieces_of

# To check that added terms are used:
_SAMPLE_SIZE = 2**22  # characters of the corpus
_PLACES = 20  # of each term
_CONTEXT = 12  # characters on each side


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
    decodable = [term for term in new.values() if survives(term, tokenizer)]
    garbled = [term for term in decodable if not survives(term, trial)]
    if garbled:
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
    is_korean = unicodedata.name(term[-1], "").startswith("HANGUL")
    return has_letters_at_both_ends(term) and not is_korean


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
        pieces = [f"▁{text}"] if text else []
        if text and unicodedata.east_asian_width(text[0]) == "W":  # it needs no space before it
            pieces.append(text)
        for piece in (piece for piece in pieces if piece not in scores):
            scores[piece] = 1 + sum(scores.get(t.value, 0) for t in backend.model.tokenize(piece))
            vocabulary.append((piece, scores[piece]))
    backend.model = Unigram(vocabulary, model["unk_id"], model.get("byte_fallback", False))
    return [term for term in terms if len(term.split()) > 1]


def check_use(
    tokenizer: PreTrainedTokenizerBase,
    first_new_id: int,
    terms: Iterable[str],
    sources: list[Source],
) -> None:
    """Tokenize some places at which the corpus has each added term, and tell of any miss."""

    def new_tokens_in(text: str) -> set[str]:
        ids = [index for index in pieces_of(text, tokenizer) if index >= first_new_id]
        return {token.removeprefix("▁") for token in tokenizer.convert_ids_to_tokens(ids)}

    text = "\n".join(sample(sources, None, _SAMPLE_SIZE))
    missed: dict[str, str] = {}  # a place for each term
    for term in terms:
        if not (own := new_tokens_in(term)):  # it was one token already, or it stays in pieces
            continue
        for place in islice(_places(term, text), _PLACES):
            if own.isdisjoint(new_tokens_in(place)):
                missed.setdefault(term, place)
    if missed:
        term, place = next(iter(missed.items()))
        warnings.warn(
            f"{len(missed):,} added term(s) do not get their token wherever they stand. The "
            f"tokenizer still splits {term!r:.40} in {place!r:.80}.",
            stacklevel=2,
        )


def _places(term: str, text: str) -> Iterator[str]:
    """The term with its neighbours, wherever it is not just a part of a longer word."""
    for found in re.finditer(re.escape(term), text):
        before = text[max(found.start() - _CONTEXT, 0) : found.start()].rpartition("\n")[2]
        after = text[found.end() : found.end() + _CONTEXT].partition("\n")[0]
        is_joined = re.match(r"\w", before[-1:]) or re.match(r"\w", after)
        if not (is_joined and _stands_apart(term)):
            yield before + term + after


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
