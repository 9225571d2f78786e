"""Users' files -> their texts, the same however a file was saved."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, filterfalse, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from . import formats
from .formats import MAX_LINE_LENGTH, SAMPLE, Reading

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # the usual one first
_JSON = (".jsonl", ".ndjson", ".json")
_FASTA = (".fasta", ".fa", ".faa", ".fna", ".ffn", ".fas")
_STRUCTURED = (".parquet", *_SEPARATORS, *_JSON, *_FASTA)
_CORPORA = (".txt", ".text", *_STRUCTURED)
_DOCUMENTS = (
    *(".md", ".markdown", ".rst", ".tex", ".adoc", ".py", ".c", ".h", ".cc", ".cpp", ".hpp", ".cs"),
    *(".java", ".kt", ".scala", ".js", ".ts", ".go", ".rs", ".rb", ".php", ".swift", ".sh", ".sql"),
)
_ARCHIVES = (".zip", ".7z", ".tar", ".tgz")
_COMPRESSIONS: dict[str, tuple[str, Callable[[Path], Any]]] = {
    ".gz": ("gzip", gzip.open),
    ".bz2": ("bzip2", bz2.open),
    ".xz": ("xz", lzma.open),
    ".zst": ("Zstandard", lambda path: pa.input_stream(path, "zstd")),
}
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
    # Beside a corpus, a document is more likely its README or the script that made it.
    only_corpora = reading.sample_by == "line" and any(_format(f) in _CORPORA for f in visible)
    known = _CORPORA if only_corpora else _CORPORA + _DOCUMENTS
    skipped = [file for file in visible if _format(file) not in known]
    if len(skipped) == len(visible):
        raise ValueError(
            f"{folder} holds no file that ends in {', '.join(_CORPORA)}, and no documents or "
            f"source code. To read its files as plain text, name them: '{folder}/**'."
        )
    if skipped:
        warnings.warn(
            f"Skipping {len(skipped)} file(s) of no corpus format, such as {skipped[0]}. To read "
            f"them as plain text, name them: '{folder}/**'.",
            stacklevel=2,
        )
    return [file for file in visible if _format(file) in known]


def _format(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSIONS else name).suffix


@dataclass(frozen=True)
class File:
    """A text file, or the lines of it that begin within a span of its bytes."""

    path: Path
    reading: Reading
    span: range | None = None

    @property
    def name(self) -> str:
        start = self.span.start if self.span else 0
        return f"{self.path}, counted from byte {start:,}," if start else str(self.path)

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.span is None else len(self.span)

    def split(self, size: int) -> list[File]:
        """Pieces of about `size` bytes, if the file can be read from its middle."""
        kind, reading = _format(self.path), self.reading
        if (
            self.size <= size
            or self.path.suffix.lower() in _COMPRESSIONS
            or not codecs.lookup(reading.encoding).name.startswith(_ASCII_NEWLINES)
            or not (self._is_json_lines() if kind in _JSON else self._is_plain_lines())
        ):
            return [self]
        cuts = [*range(0, self.size, size), self.size]
        return [replace(self, span=range(*span)) for span in pairwise(cuts)]

    def _is_plain_lines(self) -> bool:
        return _format(self.path) not in _STRUCTURED and self.reading.sample_by == "line"

    def _is_json_lines(self) -> bool:
        return next(filter(None, map(str.strip, self._lines())), "").startswith("{")

    def __iter__(self) -> Iterator[str]:
        return formats.tidy(self._cells(), self.reading)

    def _cells(self) -> Iterable[str | None]:
        kind = _format(self.path)
        if kind in _ARCHIVES:
            raise ValueError(f"{self.path} is an archive. Unpack it, and name the folder.")
        if kind in _SEPARATORS:
            return formats.table_cells(self.name, self._lines(), _SEPARATORS[kind], self.reading)
        if kind in _JSON:
            return self._json_cells()
        if kind in _FASTA:
            return formats.fasta_cells(self.name, self._lines())
        return formats.plain_cells(self._lines(), self.reading)

    def _json_cells(self) -> Iterable[str | None]:
        whole = str(self.path)
        rows = formats.json_rows(whole, replace(self, span=None)._lines())
        start = list(islice(rows, SAMPLE))
        if not start:
            return []
        column = formats.json_column(whole, start, self.reading)
        own = formats.json_rows(self.name, self._lines()) if self.span else chain(start, rows)
        return formats.json_cells(self.name, own, column, self.reading)

    def _lines(self) -> Iterator[str]:
        path, encoding = self.path, self.reading.encoding
        compression, opener = _COMPRESSIONS.get(path.suffix.lower(), (None, None))
        binary = opener(path) if opener else self._bytes()
        try:
            with io.TextIOWrapper(binary, encoding) as file:
                while line := file.readline(MAX_LINE_LENGTH + 1):
                    if len(line) > MAX_LINE_LENGTH:
                        raise self._too_long()
                    if "\0" in line:  # what UTF-16 and binary files look like when they do decode
                        raise ValueError(
                            f"{path} has NUL characters. If it is not {encoding.upper()} text, "
                            "name its encoding with --encoding, such as utf-16-le. If it is, "
                            "remove them."
                        )
                    yield line.removeprefix("\ufeff")
        except UnicodeError:
            raise ValueError(
                f"{path} is not {encoding.upper()} text. Name its encoding with --encoding, such "
                "as --encoding cp1252 or --encoding utf-16."
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            kind = compression or "text"
            raise ValueError(
                f"{path} is not a whole {kind} file ({error}). Copy it again."
            ) from None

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


@dataclass(frozen=True)
class ParquetFile:
    """A Parquet file, or one of its row groups."""

    path: Path
    reading: Reading
    size: int
    groups: tuple[int] | None = None

    @property
    def name(self) -> str:
        return str(self.path)

    def split(self, size: int) -> list[ParquetFile]:
        with self._open() as file:
            count = file.num_row_groups
        return [replace(self, size=self.size // count, groups=(at,)) for at in range(count)]

    def __iter__(self) -> Iterator[str]:
        with self._open() as file:
            column = string_column(self.path, file.schema_arrow, self.reading)
            for batch in file.iter_batches(256, self.groups, [column]):
                yield from formats.tidy(batch[column].to_pylist(), self.reading)

    def _open(self) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(self.path)
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"{self.path} is not a whole Parquet file ({error}). Copy it again."
            ) from None


def string_column(source: object, schema: pa.Schema, reading: Reading) -> str:
    """The text's column in a table, whose schema tells which columns hold strings."""
    kinds = {field.name: field.type for field in schema}
    plain = {n: t.value_type if pa.types.is_dictionary(t) else t for n, t in kinds.items()}
    strings = [
        name for name, kind in plain.items() if not kind.num_fields and "string" in str(kind)
    ]
    return formats.text_column(source, strings, reading)


def read(path: Path, reading: Reading) -> File | ParquetFile:
    if _format(path) == ".parquet":
        return ParquetFile(path, reading, path.stat().st_size)
    return File(path, reading)
