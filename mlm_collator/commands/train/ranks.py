"""How the processes of a run agree, and wait for each other.

They do so over a group of their own. It is on the CPU, so it never stalls an accelerator, and it
has no time-out to speak of, so a rank may prepare data for hours. Its death still ends the wait.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def _several() -> bool:
    return dist.is_available() and dist.is_initialized()


@cache
def _group() -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(days=14))


def gather(value: T) -> list[T]:
    """Every rank's value."""
    values = [value] * (dist.get_world_size() if _several() else 1)
    if _several():
        dist.all_gather_object(values, value, _group())
    return values


def on_any(*conditions: bool) -> list[bool]:
    """Whether each condition holds on some rank. This is cheap enough for every step."""
    if not _several():
        return list(conditions)
    votes = torch.tensor(conditions, dtype=torch.int32)
    dist.all_reduce(votes, group=_group())
    return votes.bool().tolist()


def wait() -> None:
    on_any(False)


def run_on(chosen: bool, work: Callable[[], T]) -> list[T]:
    """The results of `work` on the chosen ranks, in order. Bad input on one ends them all."""
    results, error = [], None
    try:
        results = [work()] if chosen else []
    except (ValueError, OSError) as raised:
        error = raised
    outcomes = gather((results, error and str(error)))
    if error is not None:
        raise error
    for rank, (_, message) in enumerate(outcomes):
        if message is not None:
            raise ValueError(f"Rank {rank}: {message}")
    return [result for results, _ in outcomes for result in results]


def run_first_on(chosen: bool, work: Callable[[], T]) -> T:
    """This rank's own result of `work`, which the others begin once the chosen ranks are done."""
    own: list[T] = []
    for turn in (chosen, not chosen):
        run_on(turn, lambda: own.append(work()))
    return own[0]


def close() -> None:
    if _several():
        wait()
        # Gloo's threads need the GIL to free their last tensors, and torch 2.6 holds it while it
        # waits for them to end. Nothing tells when they are idle, so give them ample time.
        time.sleep(0.2)
        _group.cache_clear()
        dist.destroy_process_group()
