"""The numbers that the algorithm follows."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SpanLengths:
    """A geometric distribution of words per span, cut to `shortest..longest` and renormalised."""

    p: float
    shortest: int
    longest: int


@dataclass(frozen=True)
class Recipe:
    rate: float
    mask_share: float
    random_share: float  # the rest of the targets are kept as they are
    exact: bool  # counts that hold in each sequence, or else a Bernoulli draw per unit
    at_least: int = 0  # targets per sequence
    at_most: int | None = None
    spans: SpanLengths | None = None


# For objectives that give each sequence a rate of its own, and hide every target.
ALL_MASKED = Recipe(rate=0.0, mask_share=1.0, random_share=0.0, exact=True)
