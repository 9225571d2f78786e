"""The pool of workers that prepares a corpus."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlm_collator import workers


def test_windows_gets_no_more_workers_than_its_pool_takes(monkeypatch):
    sizes = []

    def pool(size, **_):
        sizes.append(size)
        return ThreadPoolExecutor(1)

    monkeypatch.setattr(workers.sys, "platform", "win32")
    monkeypatch.setattr(workers, "ProcessPoolExecutor", pool)
    monkeypatch.setattr(workers, "_function", abs, raising=False)
    assert list(workers.in_parallel(abs, range(-99, 0), 64)) == list(range(99, 0, -1))
    assert sizes == [61]


@pytest.fixture
def without_fork():
    usual = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(usual, force=True)


def with_process(item):
    return item, os.getpid()


@pytest.mark.usefixtures("without_fork")
def test_without_fork_a_short_job_starts_no_worker():
    found = list(workers.in_parallel(with_process, range(9), 3))
    assert found == [(item, os.getpid()) for item in range(9)]


@pytest.mark.slow
@pytest.mark.usefixtures("without_fork")
def test_and_a_long_one_hands_the_rest_to_workers_in_order(monkeypatch):
    monkeypatch.setattr(workers, "_STARTING_SECONDS", -1)
    items, processes = zip(*workers.in_parallel(with_process, range(9), 2), strict=True)
    assert items == tuple(range(9))
    assert [each == os.getpid() for each in processes] == [True] + [False] * 8
