"""Runs the tests in tests/gpu, which are those that a stand-in for a GPU passes."""

from __future__ import annotations

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from .parts import Checks

ROOT = Path(__file__).parents[2]


def files() -> list[str]:
    return sorted(path.name for path in (ROOT / "tests" / "gpu").glob("test_*.py"))


def run(file: str, *options: str) -> Checks:
    return {file: partial(_pytest, file, options)}


def _pytest(file: str, options: tuple[str, ...]) -> str:
    """pytest's own settings name a plugin, and without CI a test that needs a download skips."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--override-ini=addopts="]
    variables = {name: value for name, value in os.environ.items() if name != "CI"}
    done = subprocess.run(
        [*command, f"tests/gpu/{file}", *options],
        cwd=ROOT,
        env=variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    return done.stdout.splitlines()[-1]
