"""Checkpoints of format 1. They have no record, and Trainer wrote and deleted them in place."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

_JSON_FILES = ("trainer_state.json", "config.json", "tokenizer_config.json", "mlm_collator.json")


def is_checkpoint(folder: Path) -> bool:
    """Complete or not. The collator's settings were the first file to be written."""
    return (folder / "mlm_collator.json").exists()


def is_complete(folder: Path) -> bool:
    weights = list(folder.glob("*.safetensors"))
    try:
        for name in _JSON_FILES:
            json.loads((folder / name).read_bytes())
        for path in weights:
            with safe_open(path, "pt"):
                pass
    except (OSError, ValueError, SafetensorError):
        return False
    optimizers = [*folder.glob("optimizer.*"), *folder.glob("global_step*/*.pt")]
    archives = [*optimizers, folder / "scheduler.pt", *_generators(folder)]
    has_every_file = bool(weights and optimizers) and _has_all_generators(folder)
    return has_every_file and all(map(zipfile.is_zipfile, archives))


def files_of_unfinished_run(checkpoint: Path) -> set[str]:
    """Format 1 saved its model beside its checkpoints before the run had finished."""
    folder = checkpoint.parent
    has_finished = (folder / "train_results.json").exists()
    if has_finished or not (folder / "training_args.bin").exists():
        return set()
    return {path.name for path in checkpoint.iterdir()}


def _generators(folder: Path) -> list[Path]:
    return list(folder.glob("rng_state*.pth"))


def _has_all_generators(folder: Path) -> bool:
    """Each of several ranks writes its own. Only the other checkpoints tell how many there were."""
    if (folder / "rng_state.pth").exists():
        return True
    siblings = [p for p in folder.parent.glob("checkpoint-*") if not (p / "mlm_run.json").exists()]
    return len(_generators(folder)) >= max(2, *(len(_generators(p)) for p in [folder, *siblings]))
