"""Wheels for a machine with no network: fetched beforehand, and used without installing them."""

from __future__ import annotations

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

FOLDER = Path(__file__).parents[2] / ".wheels"
OFTEN_LACKING = [
    *("datasets", "dill", "multiprocess", "xxhash", "peft"),
    *("pytest", "pluggy", "iniconfig", "pygments", "hypothesis", "sortedcontainers"),
]


def fetch(arguments: list[str]) -> None:
    """`arguments` are for `pip download`: more packages, or the other machine's Python."""
    download = ["download", "--no-deps", "--only-binary=:all:", f"--dest={FOLDER}"]
    subprocess.run([sys.executable, "-m", "pip", *download, *OFTEN_LACKING, *arguments], check=True)


def use(unpacked: Path) -> None:
    """Let the processes that we start import the fetched packages that this machine lacks."""
    for wheel in FOLDER.glob("*.whl"):
        if not any(metadata.distributions(name=wheel.name.partition("-")[0])):
            with ZipFile(wheel) as archive:
                archive.extractall(unpacked)
    sys.path.append(str(unpacked))
    paths = [str(FOLDER.parent), os.environ.get("PYTHONPATH"), str(unpacked)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
