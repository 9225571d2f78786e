"""train.py's preparation and training, on a corpus and on ten copies of it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread

from mlm_collator.commands.train.arguments import parse
from mlm_collator.commands.train.assembly import set_up

from .inputs import TOKENIZERS, Texts
from .results import Result
from .runs import in_new_process, megabytes, new_trainer


def measure(texts: Texts) -> Iterator[Result]:
    text = "\n".join([*texts.lines(), ""]).encode()
    (short, small), (long, large) = (in_new_process(_job, text, copies) for copies in (1, 10))
    sizes = f"{10 * len(text) / 1e6:.0f} MB over {len(text) / 1e6:.0f} MB"
    yield Result(f"tokenizing and packing, {sizes}", long / short, f"{long:.0f} s / {short:.0f} s")
    detail = f"{large:,.0f} MB / {small:,.0f} MB"
    yield Result(f"peak memory of the run, {sizes}", large / small, detail, "{:.2f}×")


def _job(text: bytes, copies: int) -> tuple[float, float]:
    """The seconds to prepare, and the peak memory of preparing and training, mapped files aside."""
    samples, done = [], Event()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(megabytes("RssAnon"))

    with TemporaryDirectory() as folder:
        with Path(folder, "corpus.txt").open("wb") as file:
            file.writelines([text] * copies)
        flags = [f"--train_file={file.name}", f"--cache_dir={folder}", "--use_cpu", "--packing"]
        job = parse([*flags, "--max_seq_length=256", f"--tokenizer_name={TOKENIZERS['BERT']}"])
        Thread(target=watch, daemon=True).start()
        start = time.perf_counter()
        setup = set_up(job, None)
        seconds = time.perf_counter() - start
        new_trainer(setup.model, folder, ours=True, rows=setup.corpus.train, max_steps=20).train()
    done.set()
    return seconds, max(samples)
