"""A random sample from all over something that is read once, and may not fit in memory."""

from __future__ import annotations

import heapq
from operator import itemgetter
from random import Random
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Reservoir(Generic[Item]):
    """Keeps items that just fill `room`, in their order. The same items give the same sample.

    >>> sample = Reservoir(room=3)
    >>> for number in range(100):
    ...     sample.add(number)
    >>> sample.items, sample.seen
    ([35, 40, 52], 100)
    """

    def __init__(self, room: float) -> None:
        self.seen = 0
        self._room, self._draw = room, Random(0).random
        self._kept: list[tuple[float, int, int, Item]] = []  # a heap, with the next to go on top
        self._highest = 1.0  # an item with a higher draw than one that has gone would go too

    def add(self, item: Item, size: int = 1) -> None:
        self.seen += 1
        if (draw := self._draw()) < self._highest:
            heapq.heappush(self._kept, (-draw, self.seen, size, item))
            self._room -= size
            while self._room + self._kept[0][2] <= 0:
                negative_draw, _, freed, _ = heapq.heappop(self._kept)
                self._room, self._highest = self._room + freed, -negative_draw

    @property
    def items(self) -> list[Item]:
        return [item for *_, item in sorted(self._kept, key=itemgetter(1))]
