"""Launches, shapes and waits, which stand for speed on a GPU until one has measured it."""

import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, run
from twins import needs_transformers_5


@pytest.mark.slow
@needs_transformers_5
@pytest.mark.skipif(torch.__version__ < "2.13", reason="the counting device needs torch 2.13")
def test_on_the_counting_device():
    tests = Path(__file__).with_name("on_device.py")
    printed = run([sys.executable, "-m", "pytest", "-q", "--tb=short", tests], cwd=ROOT).stdout
    assert "skipped" not in printed
