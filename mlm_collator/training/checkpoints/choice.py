"""Finds the last whole checkpoint. Trainer writes one in place, so a kill can leave half of it."""

from __future__ import annotations

import json
import re
import warnings
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

_STATE = "trainer_state.json"
_WEIGHTS = ("*.safetensors", "*model*.bin", "*/*.distcp", "*/*model_states.pt", "*/*.safetensors")


def last_whole_checkpoint(folder: Path, *, needs_optimizer: bool) -> Path:
    steps = {
        path: int(match[1])
        for path in folder.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    latest_first = sorted(steps, key=steps.__getitem__, reverse=True)
    for path in latest_first:
        if is_whole(path, needs_optimizer=needs_optimizer):
            if path != latest_first[0]:
                warnings.warn(f"{latest_first[0]} is incomplete. Using {path}.", stacklevel=3)
            return path
    raise ValueError(
        f"There is no complete checkpoint in {folder}. Check output_dir, or start afresh without "
        "resume_from_checkpoint."
    )


def is_whole(folder: Path, *, needs_optimizer: bool = True) -> bool:
    """Whether it has every kind of file that a resume reads, and none is cut short."""
    try:
        for path in {folder / _STATE, *folder.glob("*.json")}:
            json.loads(path.read_bytes())
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt"):
                pass
    except (OSError, ValueError, SafetensorError):
        return False
    has_weights = any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    has_optimizer = any(folder.glob("optimizer*")) or any(folder.glob("global_step*"))
    has_state = has_optimizer and any(folder.glob("rng_state*.pth"))
    archives = [*folder.rglob("*.pt"), *folder.glob("*.pth"), *folder.glob("*.bin")]
    return (
        has_weights
        and (has_state or not needs_optimizer)
        and all(map(zipfile.is_zipfile, archives))
    )
