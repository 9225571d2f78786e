"""Users' files -> their texts, the same however a file was saved."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from . import detect
from .column_choice import choose
from .formats import ENDINGS, FORMATS, plain_texts
from .json_records import is_json_lines
from .reading import MAX_LINE_LENGTH, SAMPLE, Reading, tidy
from .records import Record
from .tables import columnar
from .text_column import TextColumns

_DOCUMENTS = (
    *(".md", ".markdown", ".rst", ".tex", ".adoc", ".py", ".c", ".h", ".cc", ".cpp", ".hpp", ".cs"),
    *(".java", ".kt", ".scala", ".js", ".ts", ".go", ".rs", ".rb", ".php", ".swift", ".sh", ".sql"),
)
_NOTES = re.compile(r"(readme|licen[cs]e|copying|notice|change(s|log)|citation|\w*sums)\b", re.I)
_SHARD = re.compile(r"[^.]*[-_]\d+|.*\.\d+")  # such as part-00000 and corpus.jsonl.1
# A folder's text may go unread up to so many bytes, or up to this share of what is read.
_SKIPPABLE_BYTES, _SKIPPABLE_SHARE = 2**12, 0.1
_ARCHIVES = (".zip", ".7z", ".tar", ".tgz")
_COMPRESSIONS: dict[str, tuple[str, Callable[[Path], Any]]] = {
    ".gz": ("gzip", gzip.open),
    ".bz2": ("bzip2", bz2.open),
    ".xz": ("xz", lzma.open),
    ".zst": ("Zstandard", lambda path: pa.input_stream(path, "zstd")),
}
_COLUMNAR = ("parquet", "arrow")
_ASCII_NEWLINES = ("utf-8", "ascii", "cp125", "iso8859")  # the byte 10 always ends a line

Ignore = Callable[[Path], bool] | None  # tells the files that a folder or a pattern leaves out


def is_saved_dataset(path: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (path / "dataset_info.json").is_file() and (path / "state.json").is_file()


def find(path: Path, reading: Reading, ignore: Ignore = None) -> list[Path]:
    """The file named, or those of a folder or a pattern in the order of their names."""

    def wanted(found: Iterable[Path]) -> list[Path]:
        return sorted(filterfalse(ignore, found) if ignore else found)

    if path.is_dir() and not is_saved_dataset(path):
        return _of_corpus_format(path, wanted(_visible_files(path)), reading)
    if path.exists():
        return [path]
    if set("*?[").isdisjoint(str(path)):
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    from datasets.data_files import DataFilesList

    with suppress(FileNotFoundError):
        if matches := wanted(map(Path, DataFilesList.from_patterns([str(path)]))):
            return matches
    raise FileNotFoundError(f"{path} does not exist, and matches no file.")


def _visible_files(folder: Path) -> Iterator[Path]:
    for file in filter(Path.is_file, folder.rglob("*")):
        if not any(part.startswith(".") for part in file.relative_to(folder).parts):
            yield file


def _of_corpus_format(folder: Path, visible: list[Path], reading: Reading) -> list[Path]:
    kept = {file for file in visible if ending_of(file) in ENDINGS}
    others = [file for file in visible if file not in kept and not _NOTES.match(file.name)]
    formats = {file: _format_of_stray(File(file, reading)) for file in others}
    has_others = bool(kept)
    for file, name in formats.items():
        is_shard = name and _SHARD.fullmatch(_plain_name(file))
        is_data = name and (reading.format or (name != "text" and not has_others))
        if (is_shard or is_data) and ending_of(file) not in _DOCUMENTS:
            kept.add(file)
    # Beside a corpus, a document is more likely its README or the script that made it.
    if not kept or reading.sample_by != "line":
        kept |= {file for file in visible if ending_of(file) in _DOCUMENTS}
    remedy = f"Name the files to read with a pattern, such as '{folder}/**' for all of them."
    if not kept:
        raise ValueError(
            f"{folder} holds no file that ends in {', '.join(ENDINGS)}, and no documents or source "
            f"code. {remedy}"
        )
    unread = [file for file, name in formats.items() if name and file not in kept]
    if _size(unread) > max(_SKIPPABLE_BYTES, _SKIPPABLE_SHARE * _size(kept)):
        raise ValueError(
            f"Much of the text in {folder} is in {len(unread):,} file(s) of no corpus format, such "
            f"as {max(unread, key=lambda file: _size([file]))}. {remedy}"
        )
    if skipped := [file for file in visible if file not in kept]:
        warnings.warn(
            f"Skipping {len(skipped)} file(s) of no corpus format, such as {skipped[0]}. {remedy}",
            stacklevel=2,
        )
    return [file for file in visible if file in kept]


def _format_of_stray(file: File) -> str | None:
    """None if it is binary. A file that is text and cannot be read is refused when it is."""
    try:
        name = file.format
        return name if name in _COLUMNAR or not detect.binary_kind(file.head()) else None
    except ValueError:
        is_binary = ending_of(file.path) in _ARCHIVES or detect.binary_kind(file.head())
        return None if is_binary else "text"


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _plain_name(path: Path) -> str:
    return (path.stem if path.suffix.lower() in _COMPRESSIONS else path.name).lower()


def ending_of(path: Path) -> str:
    """In lower case, and before any ending of compression."""
    return Path(_plain_name(path)).suffix


@dataclass(frozen=True)
class File:
    """A file of any format. Iterate for its texts, or call `records` for all that it holds."""

    path: Path
    reading: Reading
    span: range | None = None  # only the lines that begin within these bytes
    groups: range | None = None  # only these of Parquet's row groups
    share: int = 1  # into how many parts of row groups the file was cut

    @property
    def name(self) -> str:
        start = self.span.start if self.span else 0
        return f"{self.path}, counted from byte {start:,}," if start else str(self.path)

    @property
    def size(self) -> int:
        return self.path.stat().st_size // self.share if self.span is None else len(self.span)

    @cached_property
    def format(self) -> str:
        """Its name in `FORMATS`."""
        ending, reading = ending_of(self.path), self.reading
        if ending in _ARCHIVES:
            raise ValueError(f"{self.path} is an archive. Unpack it, and name the folder.")
        name = ENDINGS.get(ending, "text")
        if reading.format and (name == "text" or reading.overrides_endings):
            return reading.format
        if name != "text" or ending in _DOCUMENTS:
            return name
        return detect.format_of(self, self.head())

    def records(self) -> Iterator[Record]:
        return FORMATS[self.format].read(self)

    @cached_property
    def column(self) -> TextColumns | None:
        """Where the records have their text or token ids. None if there are no records."""
        if not FORMATS[self.format].has_columns:
            return TextColumns()
        sample = list(islice(File(self.path, self.reading).records(), SAMPLE))
        return choose(str(self.path), sample, self.reading) if sample else None

    @property
    def column_name(self) -> str | None:
        """None in a format that has no columns."""
        return self.column.name if FORMATS[self.format].has_columns and self.column else None

    def __iter__(self) -> Iterator[Any]:
        if self.format == "text":
            return tidy(plain_texts(self.lines(), self.reading), self.reading)
        if self.column is None:
            return iter(())
        if self.format in _COLUMNAR:
            groups = [self.groups] if self.groups else []
            records = FORMATS[self.format].read(self, self.column.needs, *groups)
        else:
            records = self.records()
        return self.column.read(self.name, records, self.reading)

    def split(self, size: int) -> list[File]:
        """Pieces of about `size` bytes, if the file can be read from its middle."""
        name, reading = self.format, self.reading
        if self._compression:
            return [self]
        if name == "parquet":
            count = columnar.row_groups(self)
            return [replace(self, groups=range(at, at + 1), share=count) for at in range(count)]
        has_ascii_newlines = codecs.lookup(reading.encoding).name.startswith(_ASCII_NEWLINES)
        if self.size <= size or not has_ascii_newlines:
            return [self]
        if name in ("json", "jsonl") and is_json_lines(self):
            reading = replace(reading, format="jsonl")
        elif name == "text" and reading.sample_by == "line":
            reading = replace(reading, format="text")
        else:
            return [self]
        cuts = [*range(0, self.size, size), self.size]
        return [File(self.path, reading, range(*span)) for span in pairwise(cuts)]

    def lines(self) -> Iterator[str]:
        return self._text(MAX_LINE_LENGTH + 1)

    def blocks(self) -> Iterator[str]:
        return self._text(2**16)

    def head(self) -> bytes:
        with self.open() as file:
            return file.read(detect.HEAD)

    @cached_property
    def _compression(self) -> tuple[str, Callable[[Path], Any]] | None:
        if (found := _COMPRESSIONS.get(self.path.suffix.lower())) is None:
            return None
        with self.path.open("rb") as file:  # pandas' users name Parquet's own compression so
            return None if file.read(4) == b"PAR1" else found

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        kind, opener = self._compression or ("readable", None)
        with opener(self.path) if opener else self._bytes() as file:
            try:
                yield file
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise ValueError(
                    f"{self.path} is not a whole {kind} file ({error}). Copy it again."
                ) from None

    def _text(self, limit: int) -> Iterator[str]:
        encoding = self.reading.encoding
        try:
            with self.open() as binary, io.TextIOWrapper(binary, encoding) as file:
                while line := file.readline(limit):
                    if len(line) > MAX_LINE_LENGTH:
                        raise self._too_long()
                    if "\0" in line:  # what UTF-16 and binary files look like when they do decode
                        raise self._no_text(
                            f"has NUL characters. If it is not {encoding.upper()} text, name its "
                            "encoding with --encoding, such as utf-16-le. If it is, remove them"
                        )
                    yield line.removeprefix("\ufeff")
        except UnicodeError:
            raise self._no_text(
                f"is not {encoding.upper()} text. Name its encoding with --encoding, such as "
                "--encoding cp1252 or --encoding utf-16"
            ) from None

    def _no_text(self, finding: str) -> ValueError:
        kind = detect.binary_kind(File(self.path, self.reading).head())
        return ValueError(f"{self.path} is {kind}." if kind else f"{self.path} {finding}.")

    def _bytes(self) -> BinaryIO:
        if self.span is None:
            return self.path.open("rb")
        with self.path.open("rb") as file:
            if self.span.start:  # the line that is under way belongs to an earlier span
                file.seek(self.span.start - 1)
                file.readline(len(self.span) + 1)
            body = file.read(self.span.stop - file.tell())
            rest = file.readline(4 * MAX_LINE_LENGTH) if body and body[-1:] != b"\n" else b""
        if len(rest) == 4 * MAX_LINE_LENGTH:
            raise self._too_long()
        return io.BytesIO(body + rest)

    def _too_long(self) -> ValueError:
        return ValueError(
            f"{self.path} has a line above the limit of {MAX_LINE_LENGTH:,} characters. Break it "
            "into shorter lines."
        )
