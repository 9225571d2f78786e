"""The timed part of the GPU check, at a small size."""

import sys

import pytest
from card import HAS_FLASH
from support import ROOT
from twins import needs_transformers_5

sys.path.append(str(ROOT))


@needs_transformers_5
@pytest.mark.thorough
def test_it_times_every_peer_in_a_precision_that_the_card_has():
    from benchmarks.gpu_check import speed

    runs = speed.measure("tiny", "eager", length=16, rows=2, steps=6)
    assert all("real tokens a second" in line() for line in runs.values())
    assert all(("bf16" if HAS_FLASH else "fp16") in title for title in runs)
    titles = " ".join(speed.measure("ModernBERT", "eager", length=16, rows=2, steps=6))
    assert "grouped by length" in titles
    assert "sparse_prediction" in titles
