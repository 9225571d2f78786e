"""A reader's place in a stream, from which a resumed run carries on without a replay.

A stream's `state_dict` may not hold all of it: `datasets` leaves out a shuffle buffer. So a place
is a state from some rows back, with a checksum of those rows. A resume reads them again, and trusts
the state only if they are the same.
"""

from __future__ import annotations

import json
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

_CHECKED = 64  # the fewest rows between a state and the place that uses it


class Place(NamedTuple):
    given: int = 0  # rows of this pass
    state: str | None = None  # as JSON. None stands for the start of the pass.
    since: int = 0  # rows after that state
    checksum: int = 0  # of those

    def after(self, mark: bytes) -> Place:
        return Place(self.given + 1, self.state, self.since + 1, zlib.crc32(mark, self.checksum))


class Reader(Iterator[Any]):
    """The rows of a stream after a place. `place` moves along with them."""

    def __init__(self, stream: Any, place: Place) -> None:
        if not self._jump(stream, place):
            self._stream = _copy(stream)
            self._rows = iter(self._stream)
            next(islice(self._rows, place.given, place.given), None)
            place = Place(place.given)
        self.place = self._next_place = place

    def _jump(self, stream: Any, place: Place) -> bool:
        if place.state is None:
            return False
        self._stream, checksum = _copy(stream), 0
        self._stream.load_state_dict(json.loads(place.state))
        self._rows = iter(self._stream)
        with suppress(LookupError, TypeError):  # the state is that of another kind of stream
            for row in islice(self._rows, place.since):
                checksum = zlib.crc32(_mark(row), checksum)
        if checksum != place.checksum:
            warnings.warn(
                "The stream's saved state gives other rows, as it does behind a shuffle buffer. "
                f"So its first {place.given:,} rows are read again.",
                stacklevel=1,
            )
        return checksum == place.checksum

    def __next__(self) -> Any:
        row = next(self._rows)
        mark = _mark(row)
        self.place, self._next_place = self.place.after(mark), self._next_place.after(mark)
        if self._next_place.since >= _CHECKED:
            self.place, self._next_place = self._next_place, Place(self.place.given, self._state())
        return row

    def _state(self) -> str | None:
        with suppress(AttributeError, TypeError):  # it has none, or none that JSON can hold
            return json.dumps(self._stream.state_dict())
        return None


def _copy(stream: object) -> Any:
    """`copy.copy` would leave a `datasets` stream and its copy with one `__dict__`."""
    twin = object.__new__(type(stream))
    vars(twin).update(vars(stream))
    return twin


def _mark(row: Any) -> bytes:
    """Enough of a row to tell it from others."""
    ids = row.get("input_ids", str(row)) if isinstance(row, Mapping) else row
    return f"{len(ids)}{np.asarray(ids[:: len(ids) // 16 + 1]).tolist()}".encode(errors="replace")
