"""Records -> their texts or token ids: which column holds them, and how to reach it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from .reading import Reading, Record, tidy

Keys = tuple[str, ...]  # the way to a value: `article.body` is ("article", "body")

PROMPTS = ("system", "instruction", "context", "input", "prompt", "question")
REPLIES = ("output", "response", "completion", "answer", "chosen", "rejected")
_SPEAKERS = ("role", "from", "speaker", "author")
_UTTERANCES = ("content", "value", "text", "message", "utterance")
_LABEL = re.compile(r"(.*_)?(u?u?id|key|url|path|label|tag|date|version|source|lang(uage)?)s?")
_WRITTEN_IDS = re.compile(r"\[?\s*-?\d+([\s,]+-?\d+)*\s*\]?")  # as a cell of a CSV holds them
_SURROGATE = re.compile("[\ud800-\udfff]")
_WORD_LENGTH = 12  # characters. Strings that are longer on average are not a sentence's words.


def folded(name: str) -> str:
    return name.strip().casefold()


def has_column(names: Iterable[str], reading: Reading) -> bool:
    return folded(reading.column or "text") in map(folded, names)


def find_column(names: Iterable[str], given: str | None, usual: Sequence[str] = ()) -> str | None:
    """The one column that has the `given` name in any letter case, or else a `usual` pattern.

    The first pattern that fits any name decides.
    """
    if given in (names := list(names)):
        return given
    for pattern in [re.escape(folded(given))] if given else usual:
        if found := [name for name in names if re.fullmatch(pattern, folded(name))]:
            return found[0] if len(found) == 1 else None
    return None


def values(value: Any, keys: Keys) -> Iterator[Any]:
    """What lies at `keys`, through any lists on the way. The key `*` stands for every key."""
    if isinstance(value, list) and (keys or _is_nested(value)):
        for item in value:
            yield from values(item, keys)
    elif not keys:
        yield value
    elif isinstance(value, dict):
        alike = (name for name in value if folded(keys[0]) in ("*", folded(name)))
        for name in keys[:1] if keys[0] in value else alike:
            yield from values(value[name], keys[1:])


def _is_nested(items: list[Any]) -> bool:
    return not {dict, list}.isdisjoint(map(type, items))


def _leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each plain value or list of plain values, and the way to it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, (*keys, name))
    elif isinstance(value, list) and _is_nested(value):
        for item in value:
            yield from _leaves(item, keys)
    else:
        yield keys, value


def _is_metadata(keys: Keys) -> bool:
    return len(keys) > 1 and (keys[0].startswith(("meta", "info")) or keys[-1] == "path")


def _items(cells: Iterable[Any]) -> list[Any]:
    return [item for cell in cells for item in (cell if isinstance(cell, list) else [cell])]


@dataclass(frozen=True)
class Column:
    """Where records hold their texts. A chat may have them in several places."""

    paths: tuple[Keys, ...] = (("text",),)
    kind: Literal["text", "words", "ids"] = "text"
    known: frozenset[Keys] = frozenset()  # what else the records that have it hold

    @property
    def name(self) -> str:
        return ", ".join(map(".".join, self.paths))

    def needs(self, names: Sequence[str]) -> list[str]:
        """Those of a table's columns that must be read."""
        roots = {keys[0] for keys in self.paths}
        return [name for name in names if self.kind == "ids" or roots & {name, "*"}]

    def read(self, source: str, records: Iterable[Record], reading: Reading) -> Iterator[Any]:
        """The texts or, if `reading.ids` asks for them, the rows of token ids."""
        if (self.kind == "ids") != reading.ids:
            held, wanted = ("text", "token ids") if reading.ids else ("token ids", "text")
            raise ValueError(f"{source} holds {held} in {self.name!r}. Expected {wanted}.")
        if reading.ids:
            return self._rows(source, records)
        return tidy(self._texts(source, records, reading), reading)

    def _texts(self, source: str, records: Iterable[Record], reading: Reading) -> Iterator[str]:
        (first, *deeper), *others = self.paths
        lacking = 0
        for number, record in enumerate(records, 1):
            if deeper or others or type(cell := record.get(first)) is not str:
                cells = [cell for keys in self.paths for cell in values(record, keys)]
                if not cells and not (reading.column or reading.is_legacy):
                    self._check_no_text_is_lost(f"Record {number} of {source}", record)
                lacking += not cells
                texts = [text for cell in cells for text in self._strings(source, cell) if text]
                texts = ["\n".join(texts)] if reading.sample_by == "document" else texts
            else:
                texts = [cell]
            for text in texts:
                if not text.isascii() and (half := _SURROGATE.search(text)):
                    raise ValueError(
                        f"Record {number} of {source} has half a character, {half[0]!a}. Remove it."
                    )
                yield text
        if lacking and not deeper:
            warnings.warn(
                f"Skipping {lacking:,} row(s) of {source} with no {self.name!r}.", stacklevel=2
            )

    def _strings(self, source: str, cell: Any) -> list[str]:
        if isinstance(cell, dict):  # a part of a message, which may be a picture
            if cell and cell.keys().isdisjoint(("text", "type")):
                raise ValueError(f"{source} has no text in {self.name!r}, but {cell!r:.60}.")
            cell = cell.get("text")
        items = [str(item) for item in _items([cell]) if isinstance(item, str | int | float)]
        return [" ".join(items)] if self.kind == "words" else items

    def _check_no_text_is_lost(self, place: str, record: Record) -> None:
        """A writer may leave out a null. Text under another name is another layout."""
        for keys, cell in _leaves(record):
            is_new = keys not in self.known and len(keys) >= len(self.paths[0])
            has_text = any(isinstance(item, str) and item.strip() for item in _items([cell]))
            if (
                is_new
                and has_text
                and not (_is_metadata(keys) or _LABEL.fullmatch(folded(keys[-1])))
            ):
                raise ValueError(
                    f"{place} has no {self.name!r}, but {'.'.join(keys)!r}. Give all records one "
                    "layout, or name a column with --text_column to skip those that lack it."
                )

    def _rows(self, source: str, records: Iterable[Record]) -> Iterator[Record]:
        (keys,) = self.paths
        for number, record in enumerate(records, 1):
            cells = [_numbers(cell) for cell in values(record, keys) if cell]
            others = {}
            if keys[-1] == "input_ids" and len(cells) == 1:  # such as its attention_mask
                beside = next(values(record, keys[:-1])).items()
                others = {k: _numbers(v) if _is_bracketed(v) else v for k, v in beside}
                others = {k: v for k, v in others.items() if isinstance(v, list | int | float)}
            for ids in cells:
                if not isinstance(ids, list) or set(map(type, ids)) != {int}:
                    raise ValueError(
                        f"Record {number} of {source} has {ids!r:.60} in {self.name!r}. Expected a "
                        "list of token ids."
                    )
                yield others | {"input_ids": ids}


def _is_bracketed(cell: Any) -> bool:
    return isinstance(cell, str) and cell.startswith("[")


def _numbers(cell: Any) -> Any:
    if isinstance(cell, str) and _WRITTEN_IDS.fullmatch(cell.strip()):
        return list(map(int, re.findall(r"-?\d+", cell)))
    return cell


def choose(source: str, sample: Sequence[Record], reading: Reading) -> Column:
    """The column that `reading` names, or else the one that the first records plainly mean."""
    cells: dict[Keys, list[Any]] = {}
    for record in sample:
        for keys, cell in _leaves(record):
            if not reading.is_legacy or (keys[0] in record and record[keys[0]] is cell):
                cells.setdefault(keys, []).append(cell)
    parents = {keys[:end] for keys in cells for end in range(1, len(keys))}
    cells = {keys: own for keys, own in cells.items() if keys not in parents or any(own)}
    wanted = reading.column or "text"
    if "*" in wanted.split("."):
        return Column((tuple(wanted.split(".")),))

    paths = _named(cells, wanted, exactly=bool(reading.column))
    if len(paths) > 1 and any(sum(keys[0] in row for keys in paths) > 1 for row in sample):
        raise _unclear(source, f"several columns named {wanted!r}", cells)
    if paths := paths[:1] or _meant(cells, reading):
        having = (row for row in sample if any(list(values(row, keys)) for keys in paths))
        known = frozenset(keys for row in having for keys, _ in _leaves(row))
        return Column(tuple(paths), _kind(paths[0], cells.get(paths[0], []), reading), known)
    raise _unclear(source, f"no column named {wanted!r}", cells)


def _unclear(source: str, finding: str, paths: Iterable[Keys]) -> ValueError:
    names = list(map(".".join, paths))
    return ValueError(f"{source} has {finding} among {names!r:.400}. Pass --text_column NAME.")


def _named(paths: Iterable[Keys], name: str, *, exactly: bool = False) -> list[Keys]:
    alike = [keys for keys in paths if folded(".".join(keys)) == folded(name)]
    return [keys for keys in alike if exactly and ".".join(keys) == name] or alike


def _meant(cells: dict[Keys, list[Any]], reading: Reading) -> list[Keys]:
    """The columns to read if none has the very name: by a layout that is usual, or the only one."""
    nulls = [keys for keys, own in cells.items() if own.count(None) == len(own)]  # so far
    if reading.is_legacy:
        strings = [keys for keys, own in cells.items() if str in map(type, own)] or nulls
        return strings if len(strings) == 1 and not reading.column else []
    if reading.column:  # it may name an outer part of the way, such as `messages`, or the last
        part = f".{folded(reading.column)}."
        cells = {k: own for k, own in cells.items() if part in f".{folded('.'.join(k))}."}
        if len(cells) == 1:
            return list(cells)
    strings = [keys for keys, own in cells.items() if str in map(type, _items(own))] or nulls
    ids, texts = ([k for k in cells if folded(k[-1]) == name] for name in ("input_ids", "text"))
    only = [k for k in strings if not _is_metadata(k)]
    if len(ids) == 1:
        return ids
    if turns := _turns([keys for keys in cells if keys in strings or keys in nulls]):
        return turns
    if len(texts) == 1:
        return texts
    return only if len(only) == 1 and not _LABEL.fullmatch(folded(only[0][-1])) else []


def _turns(strings: list[Keys]) -> list[Keys]:
    """The columns of a chat: what each speaker says, or a prompt and its reply."""
    spoken = dict.fromkeys(k[:-1] if k[-2:] == ("content", "text") else k for k in strings)
    speakers = {keys[:-1] for keys in strings if folded(keys[-1]) in _SPEAKERS}
    said = [k for k in spoken if k[:-1] in speakers and folded(k[-1]) in _UTTERANCES]
    for outer in (keys[:-1] for keys in strings if folded(keys[-1]) in REPLIES and not said):
        beside = {folded(keys[-1]): keys for keys in strings if keys[:-1] == outer}
        if not beside.keys().isdisjoint(PROMPTS):
            return [beside[name] for name in (*PROMPTS, *REPLIES) if name in beside]
    return said


def _kind(keys: Keys, cells: list[Any], reading: Reading) -> Literal["text", "words", "ids"]:
    items = _items(cell for cell in cells if isinstance(cell, list))
    is_written = all(_is_bracketed(cell) and _numbers(cell) != cell for cell in cells)
    if reading.is_legacy or not cells:
        return "text"
    if folded(keys[-1]) == "input_ids" or is_written or set(map(type, items)) == {int}:
        return "ids"
    words = [item for item in items if isinstance(item, str)]
    are_short = words and " " not in "".join(words) and fmean(map(len, words)) <= _WORD_LENGTH
    return "words" if are_short or (words and keys[-1] in ("tokens", "words")) else "text"
