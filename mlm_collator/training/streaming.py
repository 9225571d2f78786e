"""Streams on several ranks: sharded among them where possible, or else read by each."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers import TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from .batch import without_labels
from .dataloader import Filler, Numbered, TrainingCollate
from .stream_position import StreamPosition, StreamReader

Batch = Mapping[str, Any]

# Where a checkpoint's trainer_state.json notes the current pass over a stream of unknown length.
STREAM_STATE = "mlm_collator.stream"


def can_shard(stream: object, accelerator: Accelerator) -> bool:
    settings = accelerator.dataloader_config
    return (
        isinstance(stream, IterableDataset)
        and not has_length(stream)
        and hasattr(stream, "shard")
        and getattr(stream, "num_shards", 0) >= accelerator.num_processes
        and not (settings.dispatch_batches or settings.split_batches)
        and accelerator.parallelism_config is None  # under which several ranks need the same rows
    )


def was_sharded(checkpoint: Path) -> bool:
    """Whether a checkpoint's stream was sharded. A resume must read it in the same way."""
    path = checkpoint / "trainer_state.json"
    state = json.loads(path.read_bytes()) if path.exists() else {}
    return "readers" in (state.get("stateful_callbacks") or {}).get(STREAM_STATE, {})


@dataclass
class _RankBatches(IterableDataset[Any]):
    """One pass over a rank's shards, as (worker, its position, batch)."""

    stream: Any
    feed: TrainingCollate
    rank: int
    ranks: int
    batch_size: int
    drop_last: bool
    positions: dict[int, StreamPosition]  # by worker, the one whose batch was used last at the end

    def __iter__(self) -> Iterator[tuple[int, StreamPosition, Batch] | None]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        last_used = next(reversed(self.positions), -1)
        if worker <= last_used:
            yield None  # a loader begins with its first worker, whose turn it is not
        reader = StreamReader(self.stream, self.positions.get(worker, StreamPosition()))
        while rows := list(islice(reader, self.batch_size)):
            if len(rows) == self.batch_size or not self.drop_last:
                indices = np.arange(reader.position.rows - len(rows), reader.position.rows)
                numbers = (indices * workers + worker) * self.ranks + self.rank
                yield worker, reader.position, self.feed(Numbered(numbers, rows))


class ShardedStreamLoader(DataLoader[Any]):
    """Each rank reads its own shards. One that runs out gets batches with no target."""

    collate_fn: TrainingCollate

    def __init__(
        self, stream: Any, like: DataLoader[Any], args: TrainingArguments, accelerator: Accelerator
    ) -> None:
        self._args, self._accelerator = args, accelerator
        if args.world_size > 1:
            stream = stream.shard(args.world_size, args.process_index, contiguous=False)
        super().__init__(stream, like.batch_size, collate_fn=like.collate_fn, **_settings(like))
        self._positions: dict[int, StreamPosition] = {}

    def passes(self, state: TrainerState, checkpoint: Path | None) -> Iterator[int]:
        """Set up each pass in turn, the first from where `checkpoint` was, and give its number."""
        readers = [self._args.world_size, max(self.num_workers, 1)]
        saved = state.stateful_callbacks.get(STREAM_STATE, {"epoch": 0})
        first, positions = saved["epoch"], {}
        if checkpoint is not None and saved["readers"] == readers:
            listed = json.loads(self._file(checkpoint).read_bytes())
            positions = {worker: StreamPosition(*position) for worker, *position in listed}
        elif checkpoint is not None:
            first += 1
            warnings.warn(
                "The stream was read by {} rank(s) of {} worker(s), and now by {} of {}. So it "
                "starts its next pass.".format(*saved["readers"], *readers),
                stacklevel=1,
            )
        for epoch in count(first):
            state.stateful_callbacks[STREAM_STATE] = {"epoch": epoch, "readers": readers}
            self._positions = positions if epoch == first else {}
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            yield epoch

    def save_positions(self, checkpoint: Path) -> None:
        """Write this rank's positions into a checkpoint."""
        checkpoint.mkdir(parents=True, exist_ok=True)
        listed = [[worker, *position] for worker, position in self._positions.items()]
        self._file(checkpoint).write_text(json.dumps(listed))

    def _file(self, checkpoint: Path) -> Path:
        return checkpoint / f"stream_state_{self._args.process_index}.json"

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        own = self._own_batches()
        if self._args.world_size == 1:
            yield from own
            return
        while True:
            batch = next(own, None)
            has_one = torch.tensor([batch is not None], dtype=torch.int32, device=self._args.device)
            supplied = self._accelerator.gather(has_one).tolist()
            if not any(supplied):
                return
            if not all(supplied):
                (lent,) = broadcast_object_list([batch], supplied.index(1))
                batch = self._without_targets(lent) if batch is None else batch
            assert batch is not None
            yield batch

    def _own_batches(self) -> Iterator[Batch]:
        assert self.batch_size is not None
        args = self._args
        sizes = args.process_index, args.world_size, self.batch_size, args.dataloader_drop_last
        share = _RankBatches(self.dataset, self.collate_fn, *sizes, dict(self._positions))
        for fetched in DataLoader(share, None, collate_fn=_as_it_is, **_settings(self)):
            if fetched is not None:
                worker, position, batch = fetched
                self._positions.pop(worker, None)
                self._positions[worker] = position
                yield batch

    def _without_targets(self, batch: Batch) -> Batch:
        ids = batch["input_ids"]
        batch = without_labels(batch, torch.ones(len(ids), dtype=torch.bool))
        if self.collate_fn.pads_only:  # so it is yet to be masked
            batch["special_tokens_mask"] = torch.ones_like(ids)
        return batch


def _settings(loader: DataLoader[Any]) -> dict[str, Any]:
    names = (
        "num_workers pin_memory prefetch_factor multiprocessing_context worker_init_fn generator"
    )
    return {name: getattr(loader, name) for name in names.split()}


def _as_it_is(fetched: object) -> object:
    return fetched


class SharedStream(IterableDataset[Any]):
    """A stream that every rank reads in full, keeping only its own batches.

    Given a `datasets` stream itself, Accelerate may give each rank its own shards, although they
    run out at different steps.
    """

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.stream)


class EvenStream(SharedStream):
    """A shared stream, filled up to a multiple of `rows` with rows that can have no target.

    Accelerate would fill the last round by repeating rows, which an evaluation would count twice.
    """

    def __init__(self, stream: Any, rows: int) -> None:
        super().__init__(stream)
        self.rows = rows

    def __iter__(self) -> Iterator[Any]:
        count = 0
        for example in self.stream:
            row = example if isinstance(example, Mapping) else {"input_ids": example}
            none = np.zeros(len(row["input_ids"]), bool)
            count += 1
            yield {"special_tokens_mask": none, **row}
        for _ in range(-count % self.rows):
            yield Filler(row, special_tokens_mask=~none)
