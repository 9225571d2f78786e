"""Records -> the texts or token ids of the chosen columns."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .reading import Reading, tidy
from .records import Keys, Record, folded, items_in, leaves, prose_length, values_at

_WRITTEN_IDS = re.compile(r"\[?\s*-?\d+([\s,]+-?\d+)*\s*\]?")  # as a cell of a CSV holds them
_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_PASSED_OVER = 0.01  # characters of prose in other columns, for each one that is read
_CHECK_EVERY = 10_000  # records, so that a long file is refused early


@dataclass(frozen=True)
class TextColumns:
    """Where records hold their texts or their token ids."""

    paths: tuple[Keys, ...] = (("text",),)
    holds_ids: bool = False
    word_lists: frozenset[Keys] = frozenset()  # the paths that hold a sentence as a list of words
    is_guessed: bool = False  # if so, the prose in other columns is measured
    watched: frozenset[str] = frozenset()  # the other top-level columns that could hold prose
    beside_text: frozenset[Keys] = frozenset()  # what is filled in the first records that have text

    @property
    def name(self) -> str:
        return ", ".join(map(".".join, self.paths))

    def needs(self, names: Sequence[str]) -> list[str]:
        """Those of a table's columns that must be read."""
        roots = {keys[0] for keys in self.paths} | self.watched
        if self.holds_ids or "*" in roots:
            return list(names)
        return [name for name in names if name in roots]

    def read(self, source: str, records: Iterable[Record], reading: Reading) -> Iterator[Any]:
        """The texts or, if `reading.ids` asks for them, the rows of token ids."""
        if self.holds_ids != reading.ids:
            held, wanted = ("text", "token ids") if reading.ids else ("token ids", "text")
            raise ValueError(f"{source} holds {held} in {self.name!r}. Expected {wanted}.")
        if reading.ids:
            return self._rows(source, records)
        return tidy(self._texts(source, records, reading), reading)

    def _texts(self, source: str, records: Iterable[Record], reading: Reading) -> Iterator[str]:
        sizes, lacking = ProseSizes(source, self), 0
        is_flat = all(len(keys) == 1 for keys in self.paths)
        for number, record in enumerate(records, 1):
            texts = self._texts_of(source, record, reading)
            if reading.keeps_blanks and not texts:
                yield ""
            elif texts is None:
                lacking += 1
            if self.is_guessed:
                sizes.add(record, texts or [])
                if number % _CHECK_EVERY == 0:
                    sizes.check()
            for text in texts or ():
                if not text.isascii() and (half := _SURROGATE.search(text)):
                    raise ValueError(
                        f"Record {number} of {source} has half a character, {half[0]!a}. Remove it."
                    )
                yield text
        sizes.check()
        if lacking and is_flat:
            warnings.warn(
                f"Skipping {lacking:,} row(s) of {source} with no {self.name!r}.", stacklevel=2
            )

    def _texts_of(self, source: str, record: Record, reading: Reading) -> list[str] | None:
        """None if the record has none of the columns."""
        if len(self.paths) == 1 and len(self.paths[0]) == 1:  # most files, so it is kept quick
            cell = record.get(self.paths[0][0])
            if type(cell) is str:
                return [cell]
        cells = [(keys, cell) for keys in self.paths for cell in values_at(record, keys)]
        if not cells:
            return None
        texts = []
        for keys, cell in cells:
            strings = self._strings(source, cell, reading)
            texts += [" ".join(strings)] if keys in self.word_lists else strings
        texts = [text for text in texts if text]
        return ["\n".join(texts)] if reading.sample_by == "document" else texts

    def _strings(self, source: str, cell: Any, reading: Reading) -> list[str]:
        if isinstance(cell, dict):  # a part of a message, which may be a picture
            if cell and cell.keys().isdisjoint(("text", "type")):
                raise ValueError(f"{source} has no text in {self.name!r}, but {cell!r:.60}.")
            cell = cell.get("text")
        items = [item for item in items_in([cell]) if item is not None]
        try:
            return [
                item.decode(reading.encoding) if isinstance(item, bytes) else str(item)
                for item in items
            ]
        except UnicodeError:
            raise ValueError(
                f"{source} has bytes in {self.name!r} that are not {reading.encoding.upper()} "
                "text. Name their encoding with --encoding, or another --text_column."
            ) from None

    def _rows(self, source: str, records: Iterable[Record]) -> Iterator[Record]:
        (keys,) = self.paths
        for number, record in enumerate(records, 1):
            cells = [parsed_ids(cell) for cell in values_at(record, keys) if cell]
            others = {}
            if keys[-1] == "input_ids" and len(cells) == 1:
                others = _numeric_columns(next(values_at(record, keys[:-1])))
            for ids in cells:
                if not isinstance(ids, list) or set(map(type, ids)) != {int}:
                    raise ValueError(
                        f"Record {number} of {source} has {ids!r:.60} in {self.name!r}. Expected a "
                        "list of token ids."
                    )
                yield others | {"input_ids": ids}


class ProseSizes:
    """Counts the characters that guessed columns give, and those of prose that they pass over.

    A column called `text` is meant whatever stands beside it, unless it is blank. In a record with
    no text, even a single word is text if it stands where the other records have nothing.
    """

    def __init__(self, source: str, columns: TextColumns) -> None:
        self._source, self._columns = source, columns
        (*parent, name), *others = columns.paths
        # The object whose other values need not be read.
        self._owner_of_text = tuple(parent) if folded(name) == "text" and not others else None
        self._read = 0
        self._passed_over = Counter[str]()

    def add(self, record: Record, texts: list[str]) -> None:
        self._read += sum(map(len, texts))
        has_text = any(map(str.strip, texts))
        accounted_for = list(self._columns.paths)
        if has_text and self._owner_of_text is not None:
            if not self._owner_of_text:  # the whole record
                return
            accounted_for.append(self._owner_of_text)
        for keys, cell in leaves(record):
            if any(keys[: len(path)] == path for path in accounted_for):
                continue
            stands_in = not has_text and isinstance(cell, str) and self._is_another_layout(keys)
            length = len(cell.strip()) if stands_in else prose_length(cell)
            if length:
                self._passed_over[".".join(keys)] += length

    def _is_another_layout(self, keys: Keys) -> bool:
        usual, depth = self._columns.beside_text, len(self._columns.paths[0])
        return bool(usual) and keys not in usual and len(keys) >= depth

    def check(self) -> None:
        if self._passed_over.total() <= _MOST_PASSED_OVER * self._read:
            return
        sizes = [(self._columns.name, self._read), *self._passed_over.most_common(8)]
        listed = ", ".join(f"{name!r} ({size:,})" for name, size in sizes)
        raise ValueError(
            f"{self._source} has text in several columns, with so many characters so far: "
            f"{listed}. Name those to read: --text_column NAME [NAME ...]."
        )


def _numeric_columns(record: Record) -> Record:
    """Those that go with a record's `input_ids`, such as its `attention_mask`."""
    parsed = {
        name: parsed_ids(cell) if is_bracketed(cell) else cell for name, cell in record.items()
    }
    return {name: cell for name, cell in parsed.items() if isinstance(cell, list | int | float)}


def is_bracketed(cell: Any) -> bool:
    return isinstance(cell, str) and cell.startswith("[")


def parsed_ids(cell: Any) -> Any:
    """A list of ids that is written as text, parsed. Anything else stays as it is."""
    if isinstance(cell, str) and _WRITTEN_IDS.fullmatch(cell.strip()):
        return list(map(int, re.findall(r"-?\d+", cell)))
    return cell
