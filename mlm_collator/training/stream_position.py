"""A reader's position in a stream, from which a resumed run continues without a replay.

A stream's `state_dict` may be incomplete: `datasets` leaves out a shuffle buffer. So a position is
a state from some rows back, with a checksum of those rows. A resume reads them again, and trusts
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

_CHECKED = 64  # the fewest rows between a state and the position that uses it


class StreamPosition(NamedTuple):
    rows: int = 0  # read in this pass
    state: str | None = None  # as JSON. None stands for the start of the pass.
    since: int = 0  # rows after that state
    checksum: int = 0  # of those

    def after(self, mark: bytes) -> StreamPosition:
        return StreamPosition(
            self.rows + 1, self.state, self.since + 1, zlib.crc32(mark, self.checksum)
        )


class StreamReader(Iterator[Any]):
    """The rows of a stream after a position. `position` moves along with them."""

    def __init__(self, stream: Any, position: StreamPosition) -> None:
        if not self._jump(stream, position):
            self._stream = _copy(stream)
            self._rows = iter(self._stream)
            next(islice(self._rows, position.rows, position.rows), None)
            position = StreamPosition(position.rows)
        self.position = position
        self._next = position  # the same place from a later state, once that has enough rows

    def _jump(self, stream: Any, position: StreamPosition) -> bool:
        if position.state is None:
            return False
        self._stream, checksum = _copy(stream), 0
        self._stream.load_state_dict(json.loads(position.state))
        self._rows = iter(self._stream)
        with suppress(LookupError, TypeError):  # the state is that of another kind of stream
            for row in islice(self._rows, position.since):
                checksum = zlib.crc32(_mark(row), checksum)
        if checksum != position.checksum:
            warnings.warn(
                "The stream's saved state gives other rows, as it does behind a shuffle buffer. "
                f"So its first {position.rows:,} rows are read again.",
                stacklevel=1,
            )
        return checksum == position.checksum

    def __next__(self) -> Any:
        row = next(self._rows)
        mark = _mark(row)
        self.position = self.position.after(mark)
        self._next = self._next.after(mark)
        if self._next.since >= _CHECKED:
            self.position = self._next
            self._next = StreamPosition(self.position.rows, self._state())
        return row

    def _state(self) -> str | None:
        with suppress(AttributeError, TypeError):  # it has none, or none that JSON can hold
            return json.dumps(self._stream.state_dict())
        return None


def _copy(stream: object) -> Any:
    """Copy a stream. `copy.copy` would leave a `datasets` stream and its copy one `__dict__`."""
    twin = object.__new__(type(stream))
    vars(twin).update(vars(stream))
    return twin


def _mark(row: Any) -> bytes:
    """A fingerprint of a row, for the checksum."""
    ids = row.get("input_ids", str(row)) if isinstance(row, Mapping) else row
    sample = np.asarray(ids[:: len(ids) // 16 + 1]).tolist()
    return f"{len(ids)}{sample}".encode(errors="replace")
