"""What version 0.1.0 stored opens whole. If a test here fails, fix the code, never the files."""

import json
from pathlib import Path

import pytest
import transformers
from support import unpadded

from mlm_collator import MLMCollator

STORED = Path(__file__).parent / "version_1"
needs_transformers_5 = pytest.mark.skipif(
    transformers.__version__ < "5", reason="the tokenizer was saved by transformers 5"
)
COLLATORS = [
    pytest.param(path, id=path.name, marks=[needs_transformers_5] * (path.name == "tokenizer"))
    for path in sorted((STORED / "collators").iterdir())
]


@pytest.mark.parametrize("folder", COLLATORS)
def test_a_saved_collator_gives_the_masks_that_it_gave_and_again_once_saved_anew(folder, tmp_path):
    stored = json.loads((folder / "masks.json").read_text())
    MLMCollator.from_pretrained(folder).save_pretrained(tmp_path)
    for collator in map(MLMCollator.from_pretrained, (folder, tmp_path)):
        by_epoch = collator.per_epoch(5)
        by_epoch.set_epoch(2)
        for name, view in {"fixed": collator.fixed(3), "epoch": by_epoch}.items():
            assert list(map(list, unpadded(view(stored["examples"])))) == stored[name]
