"""An ordered parallel map in bounded memory, whose workers end when their parent is killed.

joblib's workers would outlive it.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any, TypeVar

from accelerate.utils import patch_environment

Item = TypeVar("Item")
Result = TypeVar("Result")

_STARTING_SECONDS = 5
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
    if not _can_fork():
        # A new worker spends seconds on its imports, which only a long job wins back.
        deadline = time.monotonic() + _STARTING_SECONDS
        for item in items:
            yield function(item)
            if time.monotonic() > deadline:
                break
    first = list(islice(items, workers))
    if len(first) < 2:
        yield from map(function, chain(first, items))
        return
    pending: deque[Future[Result]] = deque()
    with (
        patch_environment(tokenizers_parallelism="false"),  # its threads do not survive a fork
        _for_workers(function) as given,
        ProcessPoolExecutor(len(first), initializer=_start, initargs=(given,)) as pool,
    ):
        for item in chain(first, items):
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _can_fork() -> bool:
    return multiprocessing.get_context().get_start_method() == "fork"


@contextmanager
def _for_workers(function: Callable[[Any], Any]) -> Iterator[Callable[[Any], Any] | Path]:
    """Without fork, a file. Through a pipe, each worker would load it before the next starts."""
    if _can_fork():
        yield function
        return
    with TemporaryDirectory() as folder:
        path = Path(folder, "function.pickle")
        path.write_bytes(pickle.dumps(function))
        yield path


def _start(given: Callable[[Any], Any] | Path) -> None:
    global _function
    _function = pickle.loads(given.read_bytes()) if isinstance(given, Path) else given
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
