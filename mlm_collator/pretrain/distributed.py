"""Coordination among a run's ranks, and checks of how it was launched.

The ranks coordinate over a gloo group of their own. It is on the CPU, so it never stalls an
accelerator, and its time-out is two weeks, so a rank may prepare data for hours. A rank's death
still ends the wait.
"""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import DistributedType
from transformers import TrainingArguments

from .. import compat
from ..workers import cores
from . import threads
from .arguments import Job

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
    """Leave the ranks' group. Otherwise a busy gloo thread can abort the process as it exits."""
    if _several():
        wait()
        if torch.__version__ < "2.13":
            # A gloo thread needs the GIL to free a finished collective's tensors, and the group's
            # destructor holds it while it joins that thread. No call waits for those threads: on
            # torch 2.6, a barrier and a wait for the last tensor to be freed both still deadlock.
            time.sleep(0.2)
        _group.cache_clear()
        dist.destroy_process_group()


def use_the_cores(args: TrainingArguments) -> None:
    """Share the machine's cores among its ranks, unless the user chose a number of threads."""
    if args.device.type == "cpu" and not threads.count_was_chosen():
        torch.set_num_threads(max(cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1))


def sharding(args: TrainingArguments) -> str | None:
    """ "FSDP" or "DeepSpeed" if a flag or the launcher's configuration asks for it, or None."""
    for name, flag in (("FSDP", args.fsdp), ("DeepSpeed", args.deepspeed)):
        if flag or os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            return name
    return None


def check_launch(job: Job) -> None:
    args = job.training
    if args.n_gpu > 1:
        warnings.warn(
            f"This process uses the first of {args.n_gpu} GPUs, and CUDA_VISIBLE_DEVICES chooses "
            f"another. To use all: accelerate launch --multi_gpu --num_processes {args.n_gpu} "
            "train.py ...",
            stacklevel=2,
        )
        compat.use_one_gpu(args)  # DataParallel would turn every speed-up off
    if (name := sharding(args)) is None:
        return
    if args.distributed_state.distributed_type in (DistributedType.NO, DistributedType.MULTI_CPU):
        raise ValueError(
            f"Accelerate would ignore {name} here: it needs GPUs, and a process for each. Start "
            f"the run with accelerate launch on such a machine, or drop {name}."
        )
    if job.push and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        raise ValueError(
            f"{name}'s checkpoints can hold local paths, so they are not pushed. Drop "
            "--hub_strategy."
        )
    if not job.do_train:
        raise ValueError(f"{name} is set up only by training. Drop it to evaluate a model.")
