"""Runs that began in format 3 or earlier, whose releases read and split a corpus by other rules.

Such a run is migrated when it is resumed: today's readers read its corpus, and it keeps what it
held out. If they may give other rows than it trained on, it says so and has no held-out score.
"""

from __future__ import annotations

import warnings
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ...corpus.cache import digest, glimpse
from ...corpus.copies.sketch import Sketch
from ...corpus.readers.files import File, ending_of
from ...corpus.sources import Part, Source
from ...corpus.split import HashSplit, KeySplit
from ...corpus.tokenize import Encoder
from ...models.loading import own_tokenizer
from ..setup.data import Data, is_too_large_to_digest
from . import version_2
from .record import CORPUS, DATA_VERSION, PROCESSES, VALIDATION, Record

# What these releases read as today's do, beside plain text.
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_SINCE_FORMAT_3 = ("fasta", "fastq", "wikiextractor")


def with_todays_digests(record: Record, data: Data) -> Record:
    """If the command's files are those that the record knows, it now knows them as `data` does."""
    if record.data_version >= DATA_VERSION:
        return record
    version, job = record.data_version, data.job

    def corpus_identity(source: Source) -> str:
        is_unread = is_too_large_to_digest(source, job) or (job.data.streaming and version < 3)
        return glimpse(source) if is_unread else data.cache.identity(source)

    train, validation = (_as_described(sources, version) for sources in data.sources)
    todays = {
        digest(list(map(corpus_identity, train))): data.identity,
        digest(list(map(data.cache.identity, validation))): data.contents[VALIDATION],
    }
    flags, settings = record.flags, dict(record.settings)
    contents = {name: todays.get(old, old) for name, old in record.contents.items()}
    if CORPUS in settings:
        settings[CORPUS] = todays.get(settings[CORPUS], settings[CORPUS])
    if record.format_version == 2:
        flags = version_2.flags_of(record.contents, settings, job.result_flags, job.given)
        contents = data.contents | {CORPUS: settings[CORPUS]}
    return replace(record, flags=flags, contents=contents, settings=settings)


def _as_described(sources: list[Source], version: int) -> list[Source]:
    """The sources as that format described them for its digests. Format 1 made them one."""

    def described(source: Source) -> Source:
        text = source.description.replace(", version=4)", ")")
        if version < 3:
            text = text.replace(", (None, True))", ")").replace(", (None, False))", ")")
        if version == 1:
            text = text.replace("indentation=True", "indentation=False")
        return replace(source, description=text)

    sources = list(map(described, sources))
    if version > 1 or not sources:
        return sources
    paths = tuple(chain.from_iterable(source.paths for source in sources))
    return [Source("", (), paths, "".join(source.description for source in sources))]


def resumed(data: Data, checkpoint: Path, record: Record) -> tuple[Data, bool]:
    """The data with the run's split, and whether the command leaves that split as it was."""
    flags, history = data.job.data, data.history
    if record.data_version < 3:  # which left validation text in training, and had no keys
        percentage = 0 if data.sources.validation else flags.validation_split_percentage
        if flags.streaming and percentage:
            history = history._replace(split=HashSplit(percentage))
        else:
            history = history._replace(first_rows=percentage)
    data = replace(data, resumed=history._replace(trained=[]))
    if not _has_same_split(data, checkpoint):
        return data, False

    is_read_alike = _is_read_alike(data, checkpoint, record.data_version)
    if not is_read_alike:
        warnings.warn(
            "The release that began this run may have read its corpus into other rows. Today's "
            "are used from here on, so the result may not be that of an unbroken run.",
            stacklevel=2,
        )
    # A text that has a stored key was held out, however it is read.
    is_held_out = is_read_alike or isinstance(history.split, KeySplit)
    past = Sketch.of_nothing_known(data.held_out_name if is_held_out else "")
    return replace(data, resumed=history._replace(trained=[past])), True


def _has_same_split(data: Data, checkpoint: Path) -> bool:
    stored, job = Record.read(checkpoint), data.job
    if stored.format_version > 2:
        if data.sources.validation:
            return with_todays_digests(stored, data).contents[VALIDATION] == data.held_out_name
        return stored.held_out == data.held_out_name
    is_same = None
    if stored.format_version == 2:
        flags = {k: v for k, v in stored.settings.items() if k not in (CORPUS, PROCESSES)}
        is_same = version_2.has_same_validation(stored.contents, flags, job.given)
    if is_same is None:
        warnings.warn(
            "The checkpoint's format does not record its validation data. The held-out score is "
            "valid only if --validation_file is as it was when the run began.",
            stacklevel=2,
        )
    return is_same is not False


def _is_read_alike(data: Data, checkpoint: Path, version: int) -> bool:
    """Whether that format is known to have given the rows that today's does."""
    parts = [part for sources in data.sources for source in sources for part in source.parts]
    if not all(_has_same_texts(part, version) for part in parts):
        return False
    if version == 1 and sum(len(source.parts) for source in data.sources.train) > 1:
        return False  # it read them as one file
    if version == 3 or data.is_tokenized:
        return True
    tokenizer = own_tokenizer(str(checkpoint), **data.job.model.hub_arguments(str(checkpoint)))
    if tokenizer is None:
        return False
    # Format 1 dropped line breaks and indentation. Formats 1 and 2 put no spaces into proteins.
    encoder = Encoder(tokenizer)
    return not (encoder.spaces_letters or (version == 1 and encoder.keeps_line_breaks))


def _has_same_texts(part: Part, version: int) -> bool:
    if isinstance(part, File):
        if part.format == "text" or (version == 3 and part.format in _SINCE_FORMAT_3):
            return True
        if ending_of(part.path) not in _TABLES:
            return False
    column = getattr(part, "column", None)
    if column is None:
        return True
    is_plain = not (column.word_lists or column.holds_ids)
    return is_plain and (column.name.lower() == "text" or not column.is_guessed)
