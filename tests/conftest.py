import os
import tempfile

import pytest

# Set before the libraries load. Workers and launched ranks inherit them.
_CACHE = tempfile.TemporaryDirectory(prefix="mlm-tests-")
os.environ["HF_DATASETS_CACHE"] = _CACHE.name
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

from hypothesis import settings  # noqa: E402
from support import load_tokenizer  # noqa: E402

# These need their own process.
collect_ignore = ["fast/attention/counting_device.py", "fast/attention/on_device.py"]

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


@pytest.fixture
def bert():
    return load_tokenizer("bert")


@pytest.fixture(autouse=True)
def _no_lasting_precision():
    """In transformers 4, `TrainingArguments` sets the precision of every later Trainer too."""
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
