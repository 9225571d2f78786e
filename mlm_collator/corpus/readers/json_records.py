"""JSON Lines and JSON documents -> records, in bounded memory.

The loader of `datasets` would rewrite dates, and cannot start in the middle of a file.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import dropwhile
from typing import Any

from .reading import Input
from .records import Record

_WHOLE = 2**18  # characters. A document's array or object that is larger is read piece by piece.
_MEMBERS = 100  # of such an object, in a piece
_LINE_END = 9  # characters: room for a closing brace and the white space after it
_TOO_LARGE = object()


class _Float(float):
    """A number that prints as it was written, for a text such as 1.50."""

    def __init__(self, written: str) -> None:
        self._written = written

    def __str__(self) -> str:
        return self._written


_JSON = json.JSONDecoder(parse_float=_Float, parse_constant=lambda _: None)  # NaN: pandas' null


def records(file: Input) -> Iterator[Record]:
    """The objects that hold anything, or with `keeps_blanks` all that have a key."""
    found = _lines(file) if is_json_lines(file) else Document(file).records()
    if file.reading.keeps_blanks:
        return filter(None, found)
    return (row for row in found if any(map(_is_filled, row.values())))


def _is_filled(value: object) -> bool:
    return bool(value) or type(value) in (int, _Float)  # 0 is a value


def is_json_lines(file: Input) -> bool:
    """Whether the first line is a whole object, and another one follows."""
    if file.reading.format == "jsonl":
        return True
    blocks = dropwhile(lambda block: block.strip() in ("", "null"), file.blocks())
    block = next(blocks, "")
    if not block.lstrip().startswith("{"):
        return False

    # The first line may be a whole document, so only its end is kept.
    line_end = block
    while not line_end.endswith("\n"):
        more = next(blocks, None)
        if more is None:
            return False
        line_end = line_end[-_LINE_END:] + more
    second_line = next(filter(str.strip, blocks), "")
    return line_end.rstrip().endswith("}") and second_line.lstrip().startswith(("{", "null"))


def _lines(file: Input) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        try:
            row = _JSON.decode(line.strip() or "null")
        except (ValueError, RecursionError):
            row = line
        if row and not isinstance(row, dict):
            raise ValueError(
                f"Line {number} of {file.name} is not a JSON object. Write one array of objects, "
                'or JSON Lines: one object a line, such as {"text": "..."}.'
            )
        yield row or {}


class Document:
    """JSON values one after another, however they are laid out in lines."""

    def __init__(self, file: Input, read_ahead: int = 2**14) -> None:
        self._read_ahead = read_ahead  # characters
        self._name, self._reading, self._blocks = file.name, file.reading, file.blocks()
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        """An array's items. Those of `{"data": [...]}` keep their way: each is `{"data": item}`."""
        is_first = True
        while opening := self._peek():
            if opening == "[":
                item: Any = {}
                for item in self._pieces():
                    yield item if isinstance(item, dict) else {"text": item}
                if not isinstance(item, dict) and self._peek():
                    raise self._broken("several arrays that hold no objects")
            elif (value := self._value(_WHOLE)) is _TOO_LARGE and opening == "{":
                yield from self._pieces()
            elif isinstance(value, dict):
                yield from self._unwrapped(value) if is_first and not self._peek() else [value]
            elif value is not None:
                raise self._broken("a value that is no object or array")
            is_first = False

    def _unwrapped(self, document: Record) -> list[Record]:
        """A record for each item, if the document is a wrapping around one list of objects."""
        lists = [k for k, v in document.items() if isinstance(v, list) and dict in map(type, v)]
        if len(lists) != 1 or self._reading.has_column(document.keys() - lists):
            return [document]
        rest = {key: value for key, value in document.items() if key != lists[0]}
        return [rest, *({lists[0]: item} for item in document[lists[0]])]

    def _pieces(self) -> Iterator[Any]:
        """The items of the array that comes next, or the object as several smaller ones."""
        closing = "]" if self._take("[{") == "[" else "}"
        members: Record = {}
        while self._peek() != closing:
            if closing == "]":
                yield self._value()
            else:
                key = str(self._value())
                self._take(":")
                value = self._value(_WHOLE if self._peek() in "[{" else None)
                if value is _TOO_LARGE or len(members) == _MEMBERS:
                    yield members
                    members = {}
                if value is _TOO_LARGE:
                    yield from ({key: piece} for piece in self._pieces())
                else:
                    members[key] = value
            if self._peek() != closing:
                self._take(",")
        self._take(closing)
        if members:
            yield members

    def _value(self, limit: int | None = None) -> Any:
        self._peek()
        while True:
            left = len(self._text) - self._at
            try:
                value, end = _JSON.raw_decode(self._text, self._at)
                if len(self._text) - end > 2 or not self._fill(1):  # a number may go on
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if is_cut and limit and left > limit:
                    return _TOO_LARGE
                if not (is_cut and self._fill(left)):
                    self._at = error.pos
                    raise self._broken(error.msg) from None
            except RecursionError:
                raise self._broken("too deeply nested") from None

    def _peek(self) -> str:
        """The next character that is no white space, or "" at the end."""
        while self._at < len(self._text) or self._fill(1):
            if not (character := self._text[self._at]).isspace():
                return character
            self._at += 1
        return ""

    def _take(self, expected: str) -> str:
        if not (character := self._peek()) or character not in expected:
            raise self._broken(f"Expecting {expected!r}")
        self._at += 1
        return character

    def _fill(self, size: int) -> bool:
        """Read at least `size` more characters, and drop those that are done. False at the end."""
        more, size = [], max(size, self._read_ahead)
        while size > 0 and (block := next(self._blocks, "")):
            more.append(block)
            size -= len(block)
        if more:
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)

    def _broken(self, cause: str) -> ValueError:
        line = self._line + self._text.count("\n", 0, self._at)
        return ValueError(
            f"{self._name} is not one whole JSON array or object ({cause}: line {line}), nor JSON "
            'Lines: one object a line, such as {"text": "..."}.'
        )
