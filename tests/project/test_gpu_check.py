"""What the GPU check does when a part fails or a package lacks. tests/gpu runs its parts."""

import sys
import time
from zipfile import ZipFile

import pytest
from support import ROOT, run

pytest.importorskip("transformers", minversion="5")


def python(code):
    return run([sys.executable, "-c", code], cwd=ROOT).stdout


def test_a_part_that_fails_or_has_no_time_does_not_stop_the_others():
    printed = python(
        "from benchmarks.gpu_check.parts import run_together as run\n"
        f"failures = run([('none.a',), ('none.b',)], {time.monotonic() + 600})\n"
        "print(failures, run([('c',)], 0))"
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
