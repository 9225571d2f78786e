"""The three ways to salt a batch's draws: fresh at every call, by epoch, or fixed."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info


def hashed(*parts: object) -> int:
    """64 bits that depend on every part, and are the same in every process."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _peek() -> int:
    """The next draw of torch's global generator, which stays where it is."""
    twin = torch.Generator().set_state(torch.get_rng_state())
    return int(torch.randint(2**62, (), generator=twin, device="cpu"))


@dataclass
class Fresh:
    """New masks for every call, worker and rank, without touching a global generator.

    A worker gets a copy of this object, so its calls never advance the parent's count. What tells
    one epoch's worker from the next is the seed that the DataLoader gives it. What tells an
    unseeded collator from one that was built an epoch earlier is how far torch's generator has got.
    """

    calls: int = 0
    parent_rank: int = 0
    start: int = 0

    def salt(self, seed: int | None) -> int:
        if not self.calls:
            self.start = _peek()
        self.calls += 1
        worker = get_worker_info()
        run = (torch.initial_seed(), self.start) if seed is None else seed
        return hashed("fresh", run, self._rank(), worker and (worker.id, worker.seed), self.calls)

    def _rank(self) -> int:
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank()
        return int(os.environ.get("RANK", self.parent_rank))

    def __reduce__(self) -> tuple[Any, ...]:
        rank = self._rank()  # a spawned worker has no process group to ask
        return Fresh, (self.calls, rank, self.start)


@dataclass
class PerEpoch:
    """Masks that depend on the seed and the epoch. Shared memory reaches persistent workers."""

    seed: int
    epoch: torch.Tensor = field(default_factory=lambda: torch.tensor(0).share_memory_())

    def set_epoch(self, epoch: int) -> None:
        self.epoch.share_memory_().fill_(epoch)  # pickling and deep copies unshare it

    def salt(self, seed: int | None) -> int:
        return hashed("epoch", self.seed, int(self.epoch))


@dataclass
class Fixed:
    """Masks that never change, and that no training epoch shares."""

    seed: int

    def salt(self, seed: int | None) -> int:
        return hashed("fixed", self.seed)


class Evaluating(Fixed):
    """Fixed by `MaskingCallback` and not by the user's choice, so it is not saved as fixed."""


Randomness = Fresh | PerEpoch | Fixed
