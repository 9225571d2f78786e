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
from . import wheels
from .parts import Part, run_together

SECONDS = 460


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=description)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is small.")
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
        print(_machine(flags.device), flush=True)
        failures = [
            failure
            for parts in _stages(flags.device)
            for failure in run_together(parts, flags.device, deadline)
        ]
    print("", *failures or ["Every check passed."], sep="\n")
    sys.exit(bool(failures))


def _machine(device: str) -> str:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. --device cpu runs a small check without one.")
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    versions = (f"{each} {metadata.version(each)}" for each in ("torch", "transformers"))
    return f"{name}, {', '.join(versions)}\n"


def _stages(device: str) -> list[list[Part]]:
    """The parts of one stage run at once. What is timed runs alone, and the slowest last."""
    checks: list[Part] = [("checks.routes",), ("checks.train_py",)]
    if device == "cpu":
        return [[*checks, ("checks.compiled", "bfloat16")], [("speed.measure", "tiny", "eager")]]
    checks += [("checks.compiled", dtype) for dtype in ("bfloat16", "float16", "float32")]
    models = ("base", "ModernBERT", "small", "tiny")
    timed: list[Part] = [
        ("speed.measure", model, how) for how in ("eager", "compiled") for model in models
    ]
    return [checks, *([part] for part in timed)]


if __name__ == "__main__":
    main()
