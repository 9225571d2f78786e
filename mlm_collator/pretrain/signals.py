"""SIGTERM as a request: the step under way is finished and saved before the run ends."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Terminated(BaseException):
    """The run was asked to end, and has saved a checkpoint."""


@dataclass
class StopRequest:
    made: bool = False


@contextmanager
def deferring_termination(request: StopRequest) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(request, "made", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def start_worker(seed_worker: Callable[[int], None] | None, number: int) -> None:
    """Make a loader's worker end only at its parent's SIGTERM.

    A scheduler signals every process of a job, and a worker's death would fail the last step.
    """
    if seed_worker is not None:
        seed_worker(number)
    if hasattr(signal, "sigwaitinfo"):
        signal.signal(signal.SIGTERM, lambda *_: None)  # for threads that are running already
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_await_parent, daemon=True).start()


def _await_parent() -> None:
    parent = multiprocessing.parent_process()  # under forkserver, os.getppid() is the server
    assert parent is not None
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        pass
    os._exit(0)
