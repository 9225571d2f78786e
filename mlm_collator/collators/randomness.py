"""The `Step` that seeds a batch's masks, and its three sources: fresh, per epoch and fixed."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from ..ragged import Array

_DISTRIBUTED = dist.is_available()


class Step(NamedTuple):
    salt: int  # from the seed and the epoch
    examples: Array | None = None  # (rows,) each row's number, which tells copies apart
    progress: float | None = None  # the share of training that is done, for a rate schedule
    training: bool = True  # if not, copies of an example share a mask whatever their numbers

    @classmethod
    def of_epoch(
        cls, seed: int, epoch: int, examples: Array | None = None, progress: float | None = None
    ) -> Step:
        return cls(hashed("epoch", seed, epoch), examples, progress)


def hashed(*parts: object) -> int:
    """64 bits that depend on every part, and are the same in every process."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


class Fresh:
    """New masks for every call, worker and rank, without touching a global generator.

    A worker gets a copy of this object, so its calls never advance the parent's count. What tells
    one epoch's worker from the next is the seed that the DataLoader gives it. What tells an
    unseeded collator from one that was built an epoch earlier is how far torch's generator has got.
    """

    def __init__(self, calls: int = 0, parent_rank: int = 0, start: int = 0) -> None:
        self.calls, self.parent_rank, self.start = calls, parent_rank, start
        self._numbers = count(calls + 1)  # unlike `calls += 1`, it gives no two threads one number
        self._process, self._launched_rank = 0, parent_rank

    def step(self, seed: int | None, rows: int) -> Step:
        if not self.calls:
            self.start = _peek()
        self.calls = call = next(self._numbers)
        worker = get_worker_info()
        run = (torch.initial_seed(), self.start) if seed is None else seed
        process = None if worker is None else (worker.id, worker.seed)
        salt = hashed("fresh", run, self._rank(), process, call)
        return Step(salt, _row_numbers(rows))

    def _rank(self) -> int:
        if _DISTRIBUTED and dist.is_initialized():
            return dist.get_rank()
        if self._process != os.getpid():  # reading the environment would be 4% of a small batch
            self._launched_rank = int(os.environ.get("RANK", self.parent_rank))
            self._process = os.getpid()
        return self._launched_rank

    def __reduce__(self) -> tuple[type[Fresh], tuple[int, int, int]]:
        rank = self._rank()  # a spawned worker has no process group to ask
        return Fresh, (self.calls, rank, self.start)


@lru_cache(maxsize=8)
def _row_numbers(rows: int) -> Array:
    numbers = np.arange(rows)
    numbers.flags.writeable = False
    return numbers


def _peek() -> int:
    """The next draw of torch's global generator, which stays where it is."""
    twin = torch.Generator().set_state(torch.get_rng_state())
    return int(torch.randint(2**62, (), generator=twin, device="cpu"))


@dataclass
class PerEpoch:
    """Masks that depend on the seed and the epoch. Shared memory reaches persistent workers."""

    seed: int  # for a collator that has none
    epoch: torch.Tensor = field(default_factory=lambda: torch.tensor(0).share_memory_())

    def set_epoch(self, epoch: int) -> None:
        self.epoch.share_memory_().fill_(epoch)  # pickling and deep copies unshare it

    def step(self, seed: int | None, rows: int) -> Step:
        return Step.of_epoch(self.seed if seed is None else seed, int(self.epoch))


@dataclass(frozen=True)
class Fixed:
    """Masks that never change, and that no training epoch shares."""

    seed: int

    def step(self, seed: int | None = None, rows: int = 0) -> Step:
        return Step(hashed("fixed", self.seed), training=False)


class Evaluating(Fixed):
    """Fixed by `MaskingCallback` and not by the user's choice, so it is not saved as fixed."""


Randomness = Fresh | PerEpoch | Fixed
