"""The pool of workers that prepares a corpus."""

from concurrent.futures import ThreadPoolExecutor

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
