"""Runs that began in format 3 or earlier."""

from __future__ import annotations

from ...collators.randomness import Fixed, Step


class FixedWithoutPrompts(Fixed):
    """Their evaluation masks, which a resume must keep, took no notice of protected text."""

    def step(self, seed: int | None = None, rows: int = 0) -> Step:
        return super().step(seed, rows)._replace(reads_protected_text=False)
