"""The noise of T5, BART and UL2: spans that leave the text, and sentences that change places.

Each sequence draws one of the denoisers. That fixes how many tokens it hides and in how many spans.
The hidden tokens are then divided among the spans, and the spans go into random gaps between the
tokens that stay, one to a gap. So the count is exact, and no two spans touch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import kernel
from ..masking import counts
from ..masking.draws import Draws, Purpose
from ..masking.pipeline import GONE, Insertions
from ..masking.recipe import ALL_MASKED
from ..masking.selection import lowest, sorting_order
from ..ragged import Array, Ragged

SPAN_KINDS = ("uniform", "poisson", "suffix")


@dataclass(frozen=True)
class Denoiser:
    rate: float = 0.15
    mean_span_length: float = 3.0
    spans: str = "uniform"
    shuffle_sentences: bool = False
    weight: float = 1.0  # its share of the sequences, relative to the others
    mode: str | None = None  # the name by which it gets a prefix

    @property
    def tokens_per_span(self) -> float:
        return math.inf if self.spans == "suffix" else self.mean_span_length

    def __str__(self) -> str:
        kind = "Poisson spans" if self.spans == "poisson" else "spans"
        where = "at the end" if self.spans == "suffix" else f"in {kind} of {self.tokens_per_span:g}"
        mode = f"{self.mode}: " if self.mode else ""
        shuffled = ", shuffled" if self.shuffle_sentences else ""
        return f"{mode}{100 * self.rate:g}% {where}{shuffled}"


class Noise(NamedTuple):
    """Positions count in the order that shuffling leaves."""

    denoisers: Array  # (sequences,) the index of the one that it drew
    order: Array | None  # (positions,) where each token comes from; None if none has moved
    hidden: Ragged  # ascending positions
    empty: Ragged  # for each span of no tokens, the position that it stands before


def add_noise(
    sequences: Ragged,
    eligible: Array,
    denoisers: Sequence[Denoiser],
    *,
    salt: int,
    numbers: Array | None = None,
    movable: Array | None = None,
    full_stops: Array | None = None,
) -> Noise:
    """Shuffle `sequences` of ids and choose their spans, changing no argument.

    Args:
        eligible: For each position, whether it may be hidden.
        salt: Decides the randomness, together with each sequence's tokens and number.
        numbers: For each sequence, a number that tells it from its copies.
        movable: For each position, whether shuffling may move it. Only shuffling needs this.
        full_stops: For each position, whether it ends a sentence. Only shuffling needs this.
    """
    first, *others = denoisers
    if kernel.enabled and first.spans == "uniform" and not (others or first.shuffle_sentences):
        arguments = eligible, first.rate, first.mean_span_length, salt, numbers
        if found := kernel.compiled.hide_spans(sequences.bounds, sequences.values, *arguments):
            zeros = np.zeros(len(sequences) + 1, np.int64)
            return Noise(zeros[1:], None, Ragged(*found), Ragged(zeros))

    sizes = sequences.sizes - sequences.subset((~eligible).nonzero()[0]).sizes
    draws = Draws(salt, Ragged.of_sizes(sizes, sequences.values[eligible]), numbers)
    shares = np.cumsum([each.weight for each in denoisers])
    drawn = shares.searchsorted(draws.fractions(Purpose.DENOISER) * shares[-1])
    rates = np.take([each.rate for each in denoisers], drawn)
    lengths = np.take([each.tokens_per_span for each in denoisers], drawn)
    kinds = np.take([each.spans for each in denoisers], drawn)
    shuffles = np.take([each.shuffle_sentences for each in denoisers], drawn)

    order = None
    if shuffles.any():
        assert movable is not None
        assert full_stops is not None
        order = _shuffled(sequences, movable & sequences.spread(shuffles), full_stops, draws)
        eligible = eligible.take(order)
    tokens = Ragged.of_sizes(sizes, eligible.nonzero()[0])
    hidden = counts.quota(sizes, rates, ALL_MASKED, draws).counts
    spans = Ragged.of_sizes(span_counts(sizes, hidden, lengths))
    return Noise(drawn, order, *_place_spans(tokens, hidden, spans, kinds, draws))


def span_counts(tokens: Array, hidden: Array, mean_length: Array | float) -> Array:
    """The number of spans that comes nearest to the mean length, as far as they can stay apart."""
    nearest = np.maximum(np.rint(hidden / mean_length).astype(np.int64), 1)
    return np.minimum(nearest, np.minimum(hidden, tokens - hidden + 1))


def _place_spans(
    tokens: Ragged, hidden: Array, spans: Ragged, kinds: Array, draws: Draws
) -> tuple[Ragged, Ragged]:
    """The positions of the hidden tokens, and of the empty spans."""
    lengths, poisson = np.empty(spans.bounds[-1], np.int64), kinds == "poisson"
    for divide, rows in ((_poisson_lengths, poisson), (_uniform_lengths, ~poisson)):
        if rows.any():
            their_tokens = Ragged.of_sizes(np.where(rows, hidden, 0))
            their_spans = Ragged.of_sizes(np.where(rows, spans.sizes, 0))
            lengths[spans.spread(rows)] = divide(their_tokens, their_spans, draws)

    kept = tokens.sizes - hidden
    kept_before = _pick(spans.sizes, kept + 1, draws, Purpose.ORDER).values
    kept_before = np.where(spans.spread(kinds == "suffix"), spans.spread(kept), kept_before)
    firsts = spans.spread(tokens.starts) + kept_before + spans.sums_before(lengths)
    positions = tokens.values[Ragged.of_sizes(lengths).ranges(firsts)]

    empty = spans.subset((lengths == 0).nonzero()[0])
    # An empty span stands before a token, or else just after its sequence's last one.
    before = firsts[empty.values]
    last = empty.spread(tokens.bounds[1:]) - 1
    places = tokens.values[np.minimum(before, last)]
    places[before > last] += 1
    return Ragged.of_sizes(hidden, positions), Ragged(empty.bounds, places)


def _uniform_lengths(hidden: Ragged, spans: Ragged, draws: Draws) -> Array:
    """Cut the hidden tokens at random joins, so that every division is equally likely."""
    joins = np.maximum(hidden.sizes - 1, 0)
    cuts = _pick(np.maximum(spans.sizes - 1, 0), joins, draws, Purpose.SPAN_LENGTH)
    starts = spans.spread(hidden.starts)
    starts[spans.ranks > 0] += cuts.values + 1
    return np.diff(starts, append=hidden.bounds[-1])


def _poisson_lengths(hidden: Ragged, spans: Ragged, draws: Draws) -> Array:
    """Give each hidden token to a random span. Poisson lengths with a given sum are just that."""
    chosen = draws.integers(Purpose.SPAN_LENGTH, hidden) * hidden.spread(spans.sizes) >> 32
    return np.bincount(chosen + hidden.spread(spans.starts), minlength=spans.bounds[-1])


def _pick(how_many: Array, out_of: Array, draws: Draws, purpose: Purpose) -> Ragged:
    """For each sequence, some of the numbers below `out_of`, ascending."""
    items, picks = Ragged.of_sizes(out_of), Ragged.of_sizes(how_many)
    picked = np.sort(lowest(draws.integers(purpose, items), items, picks))
    return Ragged(picks.bounds, picked - picks.spread(items.starts))


def _shuffled(sequences: Ragged, movable: Array, full_stops: Array, draws: Draws) -> Array:
    """The order that shuffles the sentences within each stretch of movable tokens."""
    opens_stretch = np.zeros(len(movable) + 1, bool)
    opens_stretch[1:-1] = movable[1:] != movable[:-1]
    opens_stretch[sequences.bounds] = True
    opens = opens_stretch.copy()
    opens[1:-1] |= movable[1:] & full_stops[:-1] & ~full_stops[1:]
    sentences = Ragged(opens.nonzero()[0])  # a stretch that cannot move counts as one

    scores, moves = np.zeros(len(sentences), np.uint32), movable[sentences.starts]
    scores[moves] = draws.integers(Purpose.SHUFFLE, sequences.subset(sentences.starts[moves]))
    order = sorting_order(scores, Ragged(opens_stretch[sentences.bounds].nonzero()[0]))
    return Ragged.of_sizes(sentences.sizes[order]).ranges(sentences.starts[order])


def splice(
    ids: Array, real: Array, targets: Array, shown: Array, inserted: Insertions | None = None
) -> Ragged:
    """The `real` ids of each padded row, with each target as it is shown, or else `GONE`."""
    if kernel.enabled and (found := kernel.compiled.splice(ids, real, targets, shown, GONE)):
        rows = Ragged(*found)
    else:
        edited = ids.copy()
        edited.reshape(-1)[targets] = shown
        kept = real & (edited != GONE)
        rows = Ragged.of_sizes(np.count_nonzero(kept, axis=1), edited[kept])
    if inserted is None:
        return rows
    left_out = np.flatnonzero(~real), targets[shown == GONE]
    places = inserted.positions - sum(each.searchsorted(inserted.positions) for each in left_out)
    sizes = rows.sizes + np.bincount(inserted.sequences, minlength=len(rows))
    return Ragged.of_sizes(sizes, np.insert(rows.values, places, inserted.ids))
