"""An ordered parallel map in bounded memory, whose workers end when their parent is killed.

joblib's workers would outlive it.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from accelerate.utils import patch_environment

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_ON_WINDOWS = 61  # a process pool there refuses more workers

_function: Callable[[Any], Any]  # a worker's own, which spares sending it with every item


def cores() -> int:
    """The cores that this process may use, under a scheduler's affinity or a container's quota."""
    count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # there is no quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, math.ceil(quota / period))
    return count


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    if sys.platform == "win32":
        workers = min(workers, _MOST_ON_WINDOWS)
    items = iter(items)
    first = list(islice(items, workers))
    if len(first) < 2:
        yield from map(function, chain(first, items))
        return
    pending: deque[Future[Result]] = deque()
    with (
        patch_environment(tokenizers_parallelism="false"),  # its threads do not survive a fork
        ProcessPoolExecutor(len(first), initializer=_start, initargs=(function,)) as pool,
    ):
        for item in chain(first, items):
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A pool's workers would outlive a parent that is killed, and keep hold of its locks."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
