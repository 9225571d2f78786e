"""A corpus -> tokenized rows for training and for evaluation."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterator
from itertools import compress, islice
from typing import Any, NamedTuple, TypeGuard

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..batches.arrow import list_array
from ..batches.packing import Frame, map_tables, pack_dataset
from ..commands.train.arguments import Job
from ..ragged import Array, Groups
from ..vocabulary import Vocabulary
from .sources import Corpus, is_tokenized

STREAM_SAMPLE = 2000  # rows of a stream to evaluate on, and to count tokens in
_SHUFFLE_BUFFER = 10_000
_IDS = datasets.Features({"input_ids": datasets.Sequence(datasets.Value("int32"))})


def prepare(corpus: Corpus, tokenizer: Any, length: int, job: Job) -> Corpus:
    """Tokenize, hold out a validation part if there is none, pack, and apply the limits."""
    data, (train, validation) = job.data, corpus
    percentage = data.validation_split_percentage if validation is None else 0
    if _is_stream(train) and percentage:
        train, validation = _split_stream(train, percentage)
        percentage = 0
    if train is not None:
        train = _tokenized(train, tokenizer, length, job)
    if percentage:
        train, validation = _split(train, percentage)
    elif validation is not None and job.do_eval:
        validation = _tokenized(validation, tokenizer, length, job)
    if job.do_eval and validation is None:
        raise ValueError("There is nothing to evaluate on. Add --validation_file.")

    def finish(rows: Any, limit: int | None) -> Any:
        rows = pack_dataset(rows, length, tokenizer) if data.packing else rows
        if limit is None:
            return rows
        return rows.take(limit if _is_stream(rows) else min(limit, len(rows)))

    train = None if train is None else finish(train, data.max_train_samples)
    if _is_stream(train):
        train = train.shuffle(job.training.seed, buffer_size=_SHUFFLE_BUFFER)
    validation = finish(validation, data.max_eval_samples) if job.do_eval else None
    if _is_stream(validation):
        sample = list(islice(validation, data.max_eval_samples or STREAM_SAMPLE))
        if not sample:
            raise ValueError("The stream is too short to hold out a part. Add --validation_file.")
        validation = datasets.Dataset.from_list(sample)
    return Corpus(train, validation)


def _is_stream(rows: Any) -> TypeGuard[Any]:
    return isinstance(rows, datasets.IterableDataset)


def _split(rows: Any, percentage: float) -> tuple[Any, Any]:
    """The first part is held out, as in run_mlm.py."""
    held_out = max(round(len(rows) * percentage / 100), 1)
    if held_out >= len(rows):
        raise ValueError(
            f"The corpus makes only {len(rows)} row(s), too few to hold some out. Add text, lower "
            "--max_seq_length or add --validation_file."
        )
    return rows.select(range(held_out, len(rows))), rows.select(range(held_out))


def _split_stream(stream: Any, percentage: float) -> tuple[Any, Any]:
    """By a hash of each row, which gives the same parts however the stream is sharded."""
    column = "input_ids" if is_tokenized(stream) else "text"

    def part(held_out: bool) -> Any:
        def keep(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
            hashes = [zlib.crc32(str(value).encode()) for value in batch[column]]
            wanted = [(each < percentage / 100 * 2**32) == held_out for each in hashes]
            return {name: list(compress(values, wanted)) for name, values in batch.items()}

        # In datasets 3.6, `filter` fails on a stream that has been mapped.
        return stream.map(keep, batched=True, features=stream.features)

    return part(held_out=False), part(held_out=True)


def _tokenized(rows: Any, tokenizer: Any, length: int, job: Job) -> Any:
    if is_tokenized(rows):
        return rows
    data = job.data
    blocks = not (data.line_by_line or data.packing)
    settings: dict[str, Any] = {"add_special_tokens": not blocks}
    if data.truncates_lines:
        settings |= {"truncation": True, "max_length": length}
    caching = {
        "num_proc": data.preprocessing_num_workers,
        "load_from_cache_file": not data.overwrite_cache,
        "desc": "Tokenizing",
    }
    rows = rows.map(
        _tokenize,
        # In running text a line follows a space, which byte-level tokenizers need to see.
        fn_kwargs={"tokenizer": tokenizer, "prefix": " " if blocks else "", "settings": settings},
        batched=True,
        batch_size=256,
        remove_columns=["text"],
        features=_IDS,
        **({} if _is_stream(rows) else caching),
    )
    return map_tables(rows, _blocks, frame=Frame.of(tokenizer), length=length) if blocks else rows


def _tokenize(
    batch: dict[str, list[str]], tokenizer: Any, prefix: str, settings: dict[str, Any]
) -> dict[str, list[list[int]]]:
    texts = [prefix + text for text in batch["text"]]
    return {"input_ids": tokenizer(texts, verbose=False, **settings)["input_ids"]}


def _blocks(table: pa.Table, frame: Frame, length: int) -> pa.Table:
    """Running text cut into rows, each framed by the special tokens. The last row may be short."""
    ids = pc.list_flatten(table["input_ids"]).to_numpy()
    text = Groups(np.append(np.arange(0, len(ids), frame.room(length)), len(ids)))
    ends = text.bounds[1:].repeat(len(frame.closing))
    starts = text.starts.repeat(len(frame.opening))
    # Closings are listed first, so that where two rows meet they come before the opening.
    tokens = frame.closing * len(text) + frame.opening * len(text)
    framed = np.insert(ids, np.concatenate([ends, starts]), tokens)
    bounds = Groups.of_sizes(text.sizes + len(frame.opening) + len(frame.closing)).bounds
    return pa.table({"input_ids": list_array(framed, bounds)})


class Census(NamedTuple):
    counts: Array  # (vocabulary,) how often each id occurs
    longest: int


def census(rows: Any, vocabulary: Vocabulary) -> Census:
    """Count the tokens, of a stream only the first, and check that the tokenizer suits them."""
    counts, longest = np.zeros(vocabulary.size, np.int64), 0
    for column in _id_columns(rows):
        ids = pc.list_flatten(column).to_numpy()
        vocabulary.check("The data", ids)
        counts += np.bincount(ids, minlength=vocabulary.size)
        longest = max(longest, pc.max(pc.list_value_length(column)).as_py() or 0)
    text = counts[~vocabulary.is_delimiter].sum()
    unknown = 0 if vocabulary.unknown_id is None else counts[vocabulary.unknown_id]
    if text == unknown:
        raise ValueError("The corpus has no token that the tokenizer knows. Check both.")
    if unknown > 0.05 * text:
        warnings.warn(
            f"{unknown / text:.0%} of the tokens are unknown to the tokenizer. Use one for this "
            "language, or a larger --vocab_size.",
            stacklevel=2,
        )
    return Census(counts, longest)


def _id_columns(rows: Any) -> Iterator[Any]:
    if _is_stream(rows):
        sample = [row["input_ids"] for row in islice(rows, STREAM_SAMPLE)]
        yield pa.array(sample, pa.list_(pa.int64()))
    else:
        yield from (table["input_ids"] for table in rows.with_format("arrow").iter(1024))
