"""A loader for a stream whose shards are dealt out, so that each rank reads only its own."""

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

from ..columns import IGNORE_INDEX
from .dataloader import Numbered, TrainingFeed
from .stream_position import Place, Reader

Batch = Mapping[str, Any]

# Where a checkpoint's trainer_state.json notes the current pass over a stream of unknown length.
STREAM_STATE = "mlm_collator.stream"


def can_be_dealt(stream: object, accelerator: Accelerator) -> bool:
    settings = accelerator.dataloader_config
    return (
        isinstance(stream, IterableDataset)
        and not has_length(stream)
        and hasattr(stream, "shard")
        and getattr(stream, "num_shards", 0) >= accelerator.num_processes
        and not (settings.dispatch_batches or settings.split_batches)
        and accelerator.parallelism_config is None  # under which several ranks need the same rows
    )


def was_dealt(checkpoint: Path) -> bool:
    """If not, the run carries on as it began: that is the only way to give it the same rows."""
    path = checkpoint / "trainer_state.json"
    state = json.loads(path.read_bytes()) if path.exists() else {}
    return "readers" in (state.get("stateful_callbacks") or {}).get(STREAM_STATE, {})


@dataclass
class _Share(IterableDataset[Any]):
    """One pass over a rank's shards, as (worker, its place, batch)."""

    stream: Any
    feed: TrainingFeed
    rank: int
    ranks: int
    batch_size: int
    drop_last: bool
    places: dict[int, Place]  # by worker, and the one whose batch was used last comes last

    def __iter__(self) -> Iterator[tuple[int, Place, Batch] | None]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if worker <= next(reversed(self.places), -1):
            yield None  # a loader begins with its first worker, whose turn it is not
        reader = Reader(self.stream, self.places.get(worker, Place()))
        while rows := list(islice(reader, self.batch_size)):
            if len(rows) == self.batch_size or not self.drop_last:
                places = np.arange(reader.place.given - len(rows), reader.place.given)
                numbers = (places * workers + worker) * self.ranks + self.rank
                yield worker, reader.place, self.feed(Numbered(numbers, rows))


class DealtLoader(DataLoader[Any]):
    """A pass lasts until the last rank runs dry. Until then the others get targetless batches."""

    collate_fn: TrainingFeed

    def __init__(
        self, stream: Any, like: DataLoader[Any], args: TrainingArguments, accelerator: Accelerator
    ) -> None:
        self._args, self._accelerator = args, accelerator
        if args.world_size > 1:
            stream = stream.shard(args.world_size, args.process_index, contiguous=False)
        super().__init__(stream, like.batch_size, collate_fn=like.collate_fn, **_settings(like))
        self._places: dict[int, Place] = {}

    def passes(self, state: TrainerState, checkpoint: Path | None) -> Iterator[int]:
        """Set up each pass in turn, the first from where `checkpoint` was, and give its number."""
        readers = [self._args.world_size, max(self.num_workers, 1)]
        saved = state.stateful_callbacks.get(STREAM_STATE, {"epoch": 0})
        first, places = saved["epoch"], {}
        if checkpoint is not None and saved["readers"] == readers:
            listed = json.loads(self._file(checkpoint).read_bytes())
            places = {worker: Place(*place) for worker, *place in listed}
        elif checkpoint is not None:
            first += 1
            warnings.warn(
                "The stream was read by {} rank(s) of {} worker(s), and now by {} of {}. So it "
                "starts its next pass.".format(*saved["readers"], *readers),
                stacklevel=1,
            )
        for epoch in count(first):
            state.stateful_callbacks[STREAM_STATE] = {"epoch": epoch, "readers": readers}
            self._places = places if epoch == first else {}
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            yield epoch

    def save_places(self, checkpoint: Path) -> None:
        """Each rank writes its own, as it does its generators."""
        checkpoint.mkdir(parents=True, exist_ok=True)
        listed = [[worker, *place] for worker, place in self._places.items()]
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
        share = _Share(self.dataset, self.collate_fn, *sizes, dict(self._places))
        for fetched in DataLoader(share, None, collate_fn=_as_it_is, **_settings(self)):
            if fetched is not None:
                worker, place, batch = fetched
                self._places.pop(worker, None)
                self._places[worker] = place
                yield batch

    def _without_targets(self, batch: Batch) -> Batch:
        ids = batch["input_ids"]
        if self.collate_fn.pads_only:
            return {**batch, "special_tokens_mask": torch.ones_like(ids)}
        return {**batch, "labels": torch.full_like(ids, IGNORE_INDEX)}


def _settings(loader: DataLoader[Any]) -> dict[str, Any]:
    names = (
        "num_workers pin_memory prefetch_factor multiprocessing_context worker_init_fn generator"
    )
    return {name: getattr(loader, name) for name in names.split()}


def _as_it_is(fetched: object) -> object:
    return fetched


class SharedStream(IterableDataset[Any]):
    """A stream that every rank reads in full, keeping only its own batches.

    Given a `datasets` stream itself, Accelerate may deal out whole shards, with no care for ranks
    that run dry at different steps.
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
            yield {**row, "special_tokens_mask": ~none}
