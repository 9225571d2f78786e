"""How the run was launched: its threads, and what would fail or be ignored later on."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from accelerate import DistributedType
from transformers import TrainingArguments

from ...corpus.workers import cores
from .arguments import Job

_LAUNCHERS = {
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
    "torchrun",
    "torch.distributed.run",
}


def use_the_cores(args: TrainingArguments) -> None:
    """Share the machine's cores among its ranks, unless the user chose a number of threads."""
    if args.device.type == "cpu" and not _threads_were_chosen():
        torch.set_num_threads(max(cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1))


def _threads_were_chosen() -> bool:
    """A launcher sets OMP_NUM_THREADS=1 by itself, and only its own process shows if it did."""
    if "MKL_NUM_THREADS" in os.environ:
        return True
    if os.environ.get("OMP_NUM_THREADS") == "1":
        with suppress(psutil.Error):
            parent = psutil.Process(os.getppid())
            words = parent.cmdline()
            if _LAUNCHERS & {Path(word).name for word in words[:4]}:
                flags = [word.replace("-", "_") for word in words]
                by_flag = any(flag.startswith("__num_cpu_threads") for flag in flags)
                return by_flag or "OMP_NUM_THREADS" in parent.environ()
    return "OMP_NUM_THREADS" in os.environ


def sharding(args: TrainingArguments) -> str | None:
    """What shards the model or its optimizer, by a flag or by the launcher's configuration."""
    for name, flag in (("FSDP", args.fsdp), ("DeepSpeed", args.deepspeed)):
        if flag or os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            return name
    return None


def check(job: Job) -> None:
    args = job.training
    if args.n_gpu > 1:
        warnings.warn(
            f"One process will drive all {args.n_gpu} GPUs through DataParallel, which is slow and "
            "computes in fp32. Give each its own: accelerate launch --multi_gpu "
            f"--num_processes {args.n_gpu} train.py ...",
            stacklevel=2,
        )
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
