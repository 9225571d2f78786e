"""train.py with no file on an idle machine, and on one whose cores other jobs keep busy."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from mlm_collator.workers import cores

from .inputs import Texts
from .results import Result

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
LONG_SPINS = {"GOMP_SPINCOUNT": "300000"}  # GNU OpenMP's own default


def measure(texts: Texts) -> Iterator[Result]:
    turns = [(_seconds(200, {}), _seconds(200, LONG_SPINS)) for _ in range(2)]
    ours, spinning = map(min, zip(*turns, strict=True))
    detail = f"{ours:.1f} s / {spinning:.1f} s"
    yield Result("idle, over OpenMP's default waiting", ours / spinning, detail, "{:.2f}×")

    for jobs in (cores(), 2 * cores()):
        with _busy(jobs):
            ours, alone = _seconds(40, {}), _seconds(40, ONE_THREAD)
        detail = f"{ours:.1f} s / {alone:.1f} s"
        yield Result(f"beside {jobs} busy jobs, over one thread", ours / alone, detail, "{:.2f}×")


def _seconds(steps: int, variables: dict[str, str]) -> float:
    """Of training alone, by the clock."""
    with TemporaryDirectory() as folder:
        flags = [f"--max_steps={steps}", f"--output_dir={folder}", "--do_train", "--use_cpu"]
        command = [sys.executable, "-m", "mlm_collator.pretrain", *flags]
        subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
        return json.loads(Path(folder, "train_results.json").read_bytes())["train_runtime"]


@contextmanager
def _busy(jobs: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(jobs):
            job = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(job.kill)
        yield
