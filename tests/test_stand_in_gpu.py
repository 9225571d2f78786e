"""Runs a selection of the GPU's tests on a stand-in, which needs a process of its own."""

import shutil
import sys

import pytest
import torch
from support import ROOT, environment, missing, run


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on this machine's GPU")
def test_the_quick_ones_pass_on_a_stand_in_for_an_h100():
    is_cpu_build = torch.version.cuda is None and torch.version.hip is None
    if not (sys.platform == "linux" and shutil.which("g++")):
        missing("the stand-in for a GPU needs Linux and g++")
    if not (is_cpu_build and torch.__version__.startswith("2.13.")):
        missing("the stand-in for a GPU needs a CPU build of torch 2.13")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "tests/gpu",
        "-m",
        "not thorough",
    ]
    assert " passed" in run(command, cwd=ROOT, env=environment(POSE="H100")).stdout
