"""Which columns of a file to read: those that the user names, or else those that it plainly means.

The first records only propose. `TextColumns` then measures, over the whole file, whether the
proposal passes over any prose.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, TypeVar

from .reading import Reading
from .records import Keys, Record, folded, is_number, items_in, leaves, values_at
from .text_column import TextColumns, is_bracketed, parsed_ids

Cells = dict[Keys, list[Any]]  # what the first records hold at each path
Name = TypeVar("Name")

_PROMPTS = ("system", "instruction", "context", "input", "prompt", "question")
_REPLIES = ("output", "response", "completion", "answer", "chosen", "rejected")
_SPEAKERS = ("role", "from", "speaker", "author")
_UTTERANCES = ("content", "value", "text", "message", "utterance")
_LABEL = re.compile(r"(.*_)?(u?u?id|key|url|path|label|tag|date|version|source|lang(uage)?)s?")
_WORD_LENGTH = 12  # characters. Strings that are longer on average are not a sentence's words.


def choose(source: str, sample: Sequence[Record], reading: Reading) -> TextColumns:
    cells = _cells_by_path(sample)
    paths: list[Keys] = []
    for name in reading.columns or ["text"]:
        paths += _paths_for(name, source, sample, cells, reading)
    paths = list(dict.fromkeys(paths))

    holds_ids = any(_holds_ids(keys, cells.get(keys, [])) for keys in paths)
    if holds_ids and len(paths) > 1:
        raise ValueError(f"{source} holds token ids, which are read from one column. Name one.")
    word_lists = frozenset(keys for keys in paths if _holds_words(keys, cells.get(keys, [])))
    is_guessed = not reading.columns
    watched = _could_hold_prose(cells) if is_guessed else frozenset()
    with_text = [row for row in sample if any(any(values_at(row, keys)) for keys in paths)]
    beside_text = frozenset(keys for row in with_text for keys, cell in leaves(row) if cell)
    return TextColumns(tuple(paths), holds_ids, word_lists, is_guessed, watched, beside_text)


def _cells_by_path(sample: Sequence[Record]) -> Cells:
    cells: Cells = {}
    for record in sample:
        for keys, cell in leaves(record):
            cells.setdefault(keys, []).append(cell)
    # An object or a list of them may be null or empty in some records. That is no column.
    parents = {keys[:end] for keys in cells for end in range(1, len(keys))}
    return {keys: own for keys, own in cells.items() if keys not in parents or any(own)}


def _paths_for(
    name: str, source: str, sample: Sequence[Record], cells: Cells, reading: Reading
) -> list[Keys]:
    """The paths that one name stands for. With no name given, it is "text"."""
    if "*" in name.split("."):
        return [tuple(name.split("."))]
    alike = [keys for keys in cells if folded(".".join(keys)) == folded(name)]
    exact = [keys for keys in alike if ".".join(keys) == name]
    if reading.columns and exact:
        alike = exact
    if any(sum(keys[0] in record for keys in alike) > 1 for record in sample):
        raise _unclear(source, f"several columns named {name!r}", cells)

    if alike:
        paths = alike[:1]
    elif reading.columns:  # it may name an outer part of the way, such as `messages`, or the last
        within = {k: own for k, own in cells.items() if f".{folded(name)}." in _dotted(k)}
        paths = list(within) if len(within) == 1 else _by_layout(within)
    else:
        paths = _by_layout(cells)
    if not paths:
        raise _unclear(source, f"no column named {name!r}", cells)
    return paths


def _dotted(keys: Keys) -> str:
    return f".{folded('.'.join(keys))}."


def _unclear(source: str, finding: str, paths: Iterable[Keys]) -> ValueError:
    names = list(map(".".join, paths))
    return ValueError(
        f"{source} has {finding} among {names!r:.400}. Pass --text_column NAME [NAME ...]. If "
        "those are the cells of a table's first row, add a header above it."
    )


def _by_layout(cells: Cells) -> list[Keys]:
    """Token ids, a chat, a nested `text`, or the column that holds most of the characters."""
    ids = [keys for keys in cells if folded(keys[-1]) == "input_ids"]
    if len(ids) == 1:
        return ids
    nulls = _nulls(cells)
    strings = [keys for keys, own in cells.items() if str in map(type, items_in(own))] or nulls
    if turns := _turns([keys for keys in cells if keys in strings or keys in nulls]):
        return turns
    texts = [keys for keys in cells if folded(keys[-1]) == "text"]
    if len(texts) == 1:
        return texts
    unlabelled = [keys for keys in strings if not _LABEL.fullmatch(folded(keys[-1]))]
    if len(strings) == 1:
        return unlabelled
    most = with_most_characters({keys: cells[keys] for keys in unlabelled})
    return [most] if most else []


def with_most_characters(columns: Mapping[Name, list[Any]]) -> Name | None:
    """The column that holds more than half of the characters, numbers aside."""

    def size_of(cells: list[Any]) -> int:
        return sum(len(x) for x in items_in(cells) if isinstance(x, str) and not is_number(x))

    sizes = {name: size_of(own) for name, own in columns.items()}
    return next((name for name, size in sizes.items() if 2 * size > sum(sizes.values())), None)


def _turns(strings: list[Keys]) -> list[Keys]:
    """The columns of a chat: what each speaker says, or a prompt and its reply."""
    # A message's content may be a list of parts, each with its `text`.
    spoken = dict.fromkeys(k[:-1] if k[-2:] == ("content", "text") else k for k in strings)
    messages = {keys[:-1] for keys in strings if folded(keys[-1]) in _SPEAKERS}
    said = [keys for keys in spoken if keys[:-1] in messages and folded(keys[-1]) in _UTTERANCES]
    if said:
        return said
    for reply in strings:
        beside = {folded(keys[-1]): keys for keys in strings if keys[:-1] == reply[:-1]}
        if folded(reply[-1]) in _REPLIES and not beside.keys().isdisjoint(_PROMPTS):
            return [beside[name] for name in (*_PROMPTS, *_REPLIES) if name in beside]
    return []


def _nulls(cells: Cells) -> list[Keys]:
    return [keys for keys, own in cells.items() if all(cell is None for cell in own)]


def _holds_ids(keys: Keys, cells: list[Any]) -> bool:
    if not cells:
        return False
    listed = items_in(cell for cell in cells if isinstance(cell, list))
    are_written = all(is_bracketed(cell) and parsed_ids(cell) != cell for cell in cells)
    return folded(keys[-1]) == "input_ids" or are_written or set(map(type, listed)) == {int}


def _holds_words(keys: Keys, cells: list[Any]) -> bool:
    listed = items_in(cell for cell in cells if isinstance(cell, list))
    words = [item for item in listed if isinstance(item, str)]
    if not words:
        return False
    are_short = " " not in "".join(words) and fmean(map(len, words)) <= _WORD_LENGTH
    return are_short or keys[-1] in ("tokens", "words")


def _could_hold_prose(cells: Cells) -> frozenset[str]:
    """The top-level columns with strings or with nothing so far, but no pictures or sound."""
    kinds: dict[str, set[type]] = {}
    for keys, own in cells.items():
        kinds.setdefault(keys[0], set()).update(map(type, items_in(own)))
    return frozenset(
        name
        for name, own in kinds.items()
        if bytes not in own and (str in own or own <= {type(None)})
    )
