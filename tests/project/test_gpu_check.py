"""The GPU check, at its size for a CPU, and what it does when a part fails or a package lacks."""

import sys
import time
from zipfile import ZipFile

import pytest
from support import ROOT, environment, run

pytest.importorskip("transformers", minversion="5")


def python(code):
    return run([sys.executable, "-c", code], cwd=ROOT).stdout


@pytest.mark.slow
def test_it_passes_offline_with_no_cached_model(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device=cpu"]
    lines = run(command, cwd=ROOT, env=environment(HF_HOME=str(tmp_path))).stdout.splitlines()
    assert lines[-1] == "Every check passed."
    for part in ("dropout", "packed", "compiled", "after a resume", "waiting for data"):
        assert any(line.startswith("ok") and part in line for line in lines)


def test_a_part_that_fails_or_has_no_time_does_not_stop_the_others():
    printed = python(
        "from benchmarks.gpu_check.parts import run_together as run\n"
        f"failures = run([('none.a',), ('none.b',)], 'cpu', {time.monotonic() + 600})\n"
        "print(failures, run([('c',)], 'cpu', 0))"
    )
    assert printed.strip() == "['FAILED: none.a', 'FAILED: none.b'] ['No time was left for c.']"


def test_a_fetched_wheel_is_used_only_if_its_package_is_lacking(tmp_path):
    for name in ("lacking", "numpy"):
        with ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"from_{name}.py", "print('imported')")
    printed = python(
        "import pathlib, subprocess, sys; from benchmarks.gpu_check import wheels\n"
        f"wheels.FOLDER = pathlib.Path({str(tmp_path)!r}); wheels.use(wheels.FOLDER / 'site')\n"
        "subprocess.run([sys.executable, '-c', 'import from_lacking'])"
    )
    assert printed == "imported\n"
    assert not (tmp_path / "site" / "from_numpy.py").exists()
