"""How to read a corpus, and what a format's reader is given."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from .records import folded

MAX_LINE_LENGTH = 2**27  # characters
SAMPLE = 20  # lines or records from which to tell a file's layout


@dataclass(frozen=True)
class Reading:
    encoding: str = "utf-8"
    column: str | Sequence[str] | None = None  # one name or several
    separator: str | None = None
    quotes: bool = True
    sample_by: str = "line"  # or "paragraph" or "document"
    format: str | None = None  # in place of what a file's ending or content says
    overrides_endings: bool = True  # if not, `format` is only for endings that say nothing
    trusts_quotes: bool = False  # a quoted cell may hold lines that look like rows
    ids: bool = False  # rows of token ids are wanted, and not texts
    header_names: Sequence[str] = ()  # others than `column` that would show a table's header
    numbers_columns: bool = False  # a table may lack a header. Its columns are then "1", "2", ...
    keeps_blanks: bool = False  # a row with no text gives "", so that results line up with rows

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(
                f"--encoding {self.encoding} is unknown. Try cp1252 or utf-16."
            ) from None
        if self.separator in ("tab", r"\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f"--separator must be one character or tab, got {self.separator!r}.")

    @classmethod
    def of_table(cls, encoding: str, separator: str | None, quotes: bool | None) -> Reading:
        """`quotes` is None unless the user has said whether quotation marks quote cells."""
        return cls(encoding, None, separator, quotes is not False, trusts_quotes=quotes is True)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,) if isinstance(self.column, str) else tuple(self.column or ())

    def has_column(self, names: Iterable[str]) -> bool:
        """Whether these names hold the first that was asked for, or else a usual one."""
        wanted = self.columns[:1] or self.header_names or ["text"]
        return not {*map(folded, wanted)}.isdisjoint(map(folded, names))

    @property
    def description(self) -> str:
        """Part of the corpus digest that checkpoints store, so keep this text as it is."""
        return (
            f"Reading(encoding={self.encoding!r}, column={self.column!r}, "
            f"separator={self.separator!r}, quotes={self.quotes!r}, "
            f"sample_by={self.sample_by!r}, indentation=True, "
            f"{self.format, self.overrides_endings}, version=4)"
        )


class Input(Protocol):
    """A file, as a reader sees it. Each method reads from the start, and decompresses."""

    @property
    def name(self) -> str: ...

    @property
    def reading(self) -> Reading: ...

    def lines(self) -> Iterator[str]: ...

    def blocks(self) -> Iterator[str]:
        """The lines, with each long one in several parts."""

    def open(self) -> AbstractContextManager[BinaryIO]: ...


def tidy(cells: Iterable[str | None], reading: Reading) -> Iterator[str]:
    """Drop null and blank cells, and strip what an editor may have added to the others."""
    for cell in cells:
        if cell and (text := cell.removeprefix("\ufeff").rstrip()):
            start = len(text) - len(text.lstrip())
            if start:  # drop blank lines, and keep the first line's indentation
                start = text.rfind("\n", 0, start) + 1
            yield text[start:].replace("\r\n", "\n")
        elif reading.keeps_blanks:
            yield ""
