import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

# Set before the libraries load. Workers and launched ranks inherit them.
_CACHE = tempfile.TemporaryDirectory(prefix="mlm-tests-")
os.environ["HF_DATASETS_CACHE"] = _CACHE.name
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

_STAND_INS = Path(__file__).parent / "gpu" / "stand_ins"
if "POSE" in os.environ:  # the name of the card that a stand-in for a GPU is to pose as
    sys.path.insert(0, str(_STAND_INS))
    import posing_cuda  # noqa: F401

import torch  # noqa: E402

if torch.cuda.is_available():  # last, so that the real package wins
    sys.path.append(str(_STAND_INS / "flash_attention"))

from hypothesis import settings  # noqa: E402
from support import load_tokenizer  # noqa: E402

# With no GPU, test_stand_in_gpu.py runs the GPU's tests in a process of their own.
collect_ignore = ["gpu/stand_ins" if torch.cuda.is_available() else "gpu"]
collect_ignore.append("kernel/test_sanitized.py")  # which compiles the kernel again; see .ci/run

settings.register_profile("quick", max_examples=150, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


# These start processes throughout. Any other test that takes over three seconds has its own mark.
SLOW = (
    *("tests/pretrain/", "tests/project/test_install", "tests/project/test_notebooks"),
    *("tests/hub/test_pushing", "tests/kernel/test_sanitized"),
    *("tests/training/test_ranks", "tests/training/test_resume"),
)


def pytest_itemcollected(item):
    if item.nodeid.startswith(SLOW):
        item.add_marker("slow")


def pytest_runtest_logstart():
    """Each Trainer.train() collects garbage, and would visit all that is loaded by now."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def bert():
    return load_tokenizer("bert")


@pytest.fixture(autouse=True)
def _no_lasting_precision():
    """In transformers 4, `TrainingArguments` sets the precision of every later Trainer too."""
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture
def fresh_compiler(monkeypatch):
    from accelerate.state import AcceleratorState

    for name in ("BACKEND", "MODE"):  # TrainingArguments may leave these for later Trainers
        monkeypatch.setenv(f"ACCELERATE_DYNAMO_{name}", "")
        monkeypatch.delenv(f"ACCELERATE_DYNAMO_{name}")
    torch._dynamo.reset()
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
