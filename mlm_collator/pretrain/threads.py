"""How a run uses a CPU's threads. This file loads before torch, so it must not import it."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

# GNU OpenMP's default is 300,000. Other builds of OpenMP do not read this setting.
_SPINS = "2000"
_LAUNCHERS = {
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
    "torchrun",
    "torch.distributed.run",
}


def spin_briefly() -> None:
    """Have idle threads sleep soon, unless the user has said how they should wait.

    A spinning thread keeps the core from the one that it waits for, whenever other jobs load the
    machine. OpenMP reads the setting when torch loads.
    """
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)


def count_was_chosen() -> bool:
    """Whether the user set a thread count. Launchers set OMP_NUM_THREADS=1 by themselves."""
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
