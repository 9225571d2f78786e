"""train.py's preparation, beside run_mlm.py's, on a corpus and on one ten times as large."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import NamedTuple

import datasets
import psutil

from mlm_collator.pretrain.arguments import parse
from mlm_collator.pretrain.setup.build import set_up
from mlm_collator.workers import cores

from .inputs import TOKENIZERS, Texts, tokenizer
from .results import Result
from .runs import in_new_process

LENGTH = 512


class Cost(NamedTuple):
    seconds: float
    core_seconds: float  # which other work on the machine disturbs less
    megabytes: float  # at the peak, in the process and its workers, mapped files aside


def measure(texts: Texts) -> Iterator[Result]:
    # Numbered, so that the split has ten times as many distinct texts to keep track of.
    copies = ["".join(f"{line} {n}\n" for line in texts.lines()).encode() for n in range(10)]
    size, tenfold = (f"{count * len(copies[0]) / 1e6:.0f} MB" for count in (1, 10))
    with TemporaryDirectory() as folder:
        (small := Path(folder, "small.txt")).write_bytes(copies[0])
        (large := Path(folder, "large.txt")).write_bytes(b"".join(copies))
        little, much, again = (in_new_process(_cost, _ours, p) for p in (small, large, large))
        peer = in_new_process(_cost, _run_mlm, large)

    detail = f"{much.seconds:.0f} s against {peer.seconds:.0f} s, on {cores()} cores"
    yield Result(f"preparing {tenfold}, against run_mlm.py", peer.seconds / much.seconds, detail)
    detail = f"{much.core_seconds:.0f} s against {peer.core_seconds:.0f} s"
    yield Result("the same, in processor time", peer.core_seconds / much.core_seconds, detail)
    yield Result("the same again, from the cache", again.seconds, "", "{:.1f} s")
    detail = f"{much.megabytes:,.0f} MB / {little.megabytes:,.0f} MB"
    ratio = much.megabytes / little.megabytes
    yield Result(f"peak memory of preparing, {tenfold} over {size}", ratio, detail, "{:.2f}×")


def _ours(path: Path) -> None:
    flags = [f"--train_file={path}", f"--cache_dir={path.parent}", f"--max_seq_length={LENGTH}"]
    set_up(parse([*flags, "--prepare_only", f"--tokenizer_name={TOKENIZERS['BERT']}"]), None)


def _run_mlm(path: Path) -> None:
    """That script's steps: load, tokenize, and group into blocks, with a process for each core."""
    bert = tokenizer()

    def tokenize(batch: dict[str, list[str]]) -> object:
        return bert(batch["text"], return_special_tokens_mask=True, verbose=False)

    def group(batch: dict[str, list[list[int]]]) -> object:
        columns = {name: list(chain(*batch[name])) for name in batch}
        starts = range(0, len(columns["input_ids"]) - LENGTH + 1, LENGTH)
        return {name: [ids[at : at + LENGTH] for at in starts] for name, ids in columns.items()}

    texts = datasets.Dataset.from_text(str(path), cache_dir=str(path.parent))
    rows = texts.map(tokenize, batched=True, num_proc=cores(), remove_columns=["text"])
    rows.map(group, batched=True, num_proc=cores())


def _cost(prepare: Callable[[Path], None], path: Path) -> Cost:
    samples, done = [], Event()

    def watch() -> None:
        while not done.wait(0.5):
            samples.append(_megabytes())

    multiprocessing.set_start_method("fork", force=True)  # as in a script, not a spawned process
    tokenizer()  # which may be a download
    samples.append(_megabytes())
    Thread(target=watch, daemon=True).start()
    start, busy = time.perf_counter(), sum(os.times()[:4])
    prepare(path)
    done.set()
    return Cost(time.perf_counter() - start, sum(os.times()[:4]) - busy, max(samples))


def _megabytes() -> float:
    """Linux's count, in which a page that forked workers share counts once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(OSError, IndexError):  # it has ended
            status = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += int(status.partition("Pss_Anon:")[2].split()[0])
    return total * 1024 / 1e6
