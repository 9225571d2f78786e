"""Stored collators and datasets open whole. If a test fails, fix the code, never the files."""

import json
from pathlib import Path

import datasets
import pytest
import transformers
from support import same_batch, toy_collator, unpadded

from mlm_collator import DiffusionCollator, MLMCollator, SpanCorruptionCollator

STORED, VERSION_2, VERSION_3, VERSION_4 = (
    Path(__file__).parent / f"version_{number}" for number in (1, 2, 3, 4)
)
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


@pytest.mark.parametrize(
    ("release", "name", "kind"),
    [
        (VERSION_2, "mlm", MLMCollator),
        (VERSION_2, "weighted", MLMCollator),
        pytest.param(VERSION_2, "tokenizer", MLMCollator, marks=needs_transformers_5),
        (VERSION_2, "diffusion", DiffusionCollator),
        (VERSION_2, "span_corruption", SpanCorruptionCollator),
        (VERSION_3, "ul2", SpanCorruptionCollator),
        (VERSION_3, "bart", SpanCorruptionCollator),
        (VERSION_3, "mixture", SpanCorruptionCollator),
        (VERSION_4, "protected", MLMCollator),
    ],
)
def test_each_kind_of_collator_gives_the_batches_that_it_gave(release, name, kind, tmp_path):
    folder = release / "collators" / name
    stored = json.loads((folder / "batches.json").read_text())
    kind.from_pretrained(folder).save_pretrained(tmp_path)
    for collator in map(kind.from_pretrained, (folder, tmp_path)):
        by_epoch = collator.per_epoch(5)
        by_epoch.set_epoch(2)
        for key, view in {"fixed": collator.fixed(3), "epoch": by_epoch}.items():
            assert same_batch(view(stored["examples"]), stored[key])


def test_a_packed_dataset_of_format_2_gives_the_masks_that_it_gave():
    features = json.loads((VERSION_2 / "packed" / "dataset_info.json").read_text())["features"]
    if not hasattr(datasets.features, features["input_ids"]["_type"]):
        pytest.skip("this version of datasets cannot read what a later one saved")
    batch = toy_collator().fixed(3)(list(datasets.load_from_disk(VERSION_2 / "packed")))
    assert list(map(list, unpadded(batch))) == json.loads((VERSION_2 / "packed.json").read_text())
