"""The command line of the check, and the order of its parts."""

from __future__ import annotations

import argparse
import os
import sys
import time
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from . import __doc__ as description
from . import suite, wheels
from .parts import Part, run_together

SECONDS = 460
_COMPILING = "test_routes.py"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=description)
    parser.add_argument(
        "--fetch",
        nargs=argparse.REMAINDER,
        help=f"Only download {', '.join(wheels.OFTEN_LACKING)} into .wheels, for a machine that "
        "lacks them. What follows goes to pip download, as in: matplotlib --python-version 3.12",
    )
    flags, deadline = parser.parse_args(), time.monotonic() + SECONDS
    if flags.fetch is not None:
        wheels.fetch(flags.fetch)
        return

    with TemporaryDirectory() as scratch:
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=f"{scratch}/cache")
        wheels.use(Path(scratch))
        print(_machine(), flush=True)
        failures = [failure for parts in _stages() for failure in run_together(parts, deadline)]
    print("", *failures or ["Every check passed."], sep="\n")
    sys.exit(bool(failures))


def _machine() -> str:
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. Without one, `POSE=H100 pytest tests/gpu` uses a stand-in.")
    name = torch.cuda.get_device_name()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    versions = (f"{each} {metadata.version(each)}" for each in ("torch", "transformers"))
    return f"{name}, {', '.join(versions)}\n"


def _stages() -> list[list[Part]]:
    """The parts of one stage run at once. What is timed runs alone, and the slowest last."""
    tests: list[Part] = [("suite.run", file) for file in suite.files() if file != _COMPILING]
    # Compiling takes longest, so each model's routes get a process.
    for family in ("bert and not modernbert and not roberta", "modernbert", "roberta"):
        tests.append(("suite.run", _COMPILING, "-m", "thorough", "-k", family))
    tests.append(("suite.run", _COMPILING, "-m", "not thorough"))
    models = ("base", "tiny", "ModernBERT", "small")
    timed: list[Part] = [
        ("speed.measure", model, how) for how in ("eager", "compiled") for model in models
    ]
    return [tests, *([part] for part in timed)]


if __name__ == "__main__":
    main()
