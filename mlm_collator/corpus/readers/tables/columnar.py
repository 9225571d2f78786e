"""Parquet and Arrow files -> records, a batch at a time."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..reading import Input
from ..records import Record

Needs = Callable[[Sequence[str]], list[str]]  # a table's columns -> those to read

_BATCH = 256  # rows


def parquet(file: Input, needs: Needs = list, groups: range | None = None) -> Iterator[Record]:
    with _opened(file, "Parquet") as source:
        table = pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
        for batch in table.iter_batches(_BATCH, groups, needs(table.schema_arrow.names)):
            yield from batch.to_pylist()


def row_groups(file: Input) -> int:
    with _opened(file, "Parquet") as source:
        return int(pq.ParquetFile(source).num_row_groups)


def arrow(file: Input, needs: Needs = list) -> Iterator[Record]:
    """Either form: the stream that `datasets` writes, or the file that Feather is."""
    with _opened(file, "Arrow") as source:
        batches = reader = _arrow_reader(source)
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            wanted = batch.select(needs(batch.schema.names))
            for at in range(0, len(wanted), _BATCH):
                yield from wanted.slice(at, _BATCH).to_pylist()


def schema(file: Input, format: str) -> pa.Schema:
    with _opened(file, format.capitalize()) as source:
        return pq.read_schema(source) if format == "parquet" else _arrow_reader(source).schema


def _arrow_reader(source: pa.NativeFile) -> Any:
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    return pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)


@contextmanager
def _opened(file: Input, kind: str) -> Iterator[pa.NativeFile]:
    """These formats are read from their end, so a compressed file is first unpacked to disk."""
    try:
        with file.open() as source, ExitStack() as stack:
            if isinstance(source, BufferedReader):
                path = source.name
            else:
                path = Path(stack.enter_context(TemporaryDirectory()), "unpacked")
                with path.open("wb") as unpacked:
                    shutil.copyfileobj(source, unpacked)
            yield stack.enter_context(pa.OSFile(str(path)))
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"{file.name} is not a whole {kind} file ({error}). Copy it again."
        ) from None
