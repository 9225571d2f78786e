"""Runs each part of the check in a process of its own, as a CUDA error spoils the whole process."""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context

Part = tuple[str, ...]  # a function as module.name, and its arguments
Checks = Mapping[str, Callable[[], str]]  # what it returns. Each gives a line, or raises.


def run_together(parts: list[Part], deadline: float) -> list[str]:
    """Returns a line for each part that failed."""
    import psutil  # here, as --fetch runs on a bare Python

    if time.monotonic() > deadline:
        return [f"No time was left for {' '.join(part)}." for part in parts]
    processes = [get_context("spawn").Process(target=_call, args=each) for each in parts]
    for process in processes:
        process.start()
    failures = []
    for part, process in zip(parts, processes, strict=True):
        process.join(max(deadline - time.monotonic(), 0))
        if process.is_alive():
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            failures.append(f"No time was left to finish {' '.join(part)}.")
        elif process.exitcode:
            failures.append(f"FAILED: {' '.join(part)}")
    return failures


def _call(function: str, *arguments: str) -> None:
    module, _, name = function.partition(".")
    checks: Checks = getattr(import_module(f"{__package__}.{module}"), name)(*arguments)
    failed = False
    for title, check in checks.items():
        try:
            print(f"ok      {title}: {check()}", flush=True)
        except Exception:
            print(f"FAILED  {title}\n{traceback.format_exc()}", flush=True)
            failed = True
    sys.exit(failed)
