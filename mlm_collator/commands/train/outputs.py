"""The output folder: which checkpoints in it are whole, and what may be overwritten."""

from __future__ import annotations

import json
import re
import shutil
import warnings
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from .arguments import Job

FINISHED = "train_results.json"  # written once the final model is saved


def checkpoint_to_resume(job: Job) -> Path | None:
    """The checkpoint to carry on from, after refusing any run that would destroy earlier work."""
    if not job.do_train:
        return None
    folder, checkpoint = Path(job.training.output_dir), _named_checkpoint(job)
    if job.overwrite:
        return checkpoint
    # A run that was killed while it saved or pushed its model has left weights, but not finished.
    unfinished = checkpoint in _checkpoints(folder.resolve()) and not (folder / FINISHED).exists()
    if not unfinished and any([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        raise ValueError(
            f"{folder} holds a finished model. Choose another --output_dir, or replace it with "
            "--overwrite_output_dir."
        )
    if checkpoint is None and any(map(_has_state, _checkpoints(folder))):
        raise ValueError(
            f"{folder} holds checkpoints. Carry on with --resume_from_checkpoint, or start again "
            "with --overwrite_output_dir."
        )
    return checkpoint


def clear(folder: Path) -> None:
    """Remove what a reader or a later resume would mistake for this run's."""
    for name in (FINISHED, "eval_results.json", "all_results.json"):
        (folder / name).unlink(missing_ok=True)
    for checkpoint in _checkpoints(folder):
        shutil.rmtree(checkpoint)


def _named_checkpoint(job: Job) -> Path | None:
    if job.resume is None or job.resume.lower() == "false":
        return None
    latest = job.resume.lower() in ("latest", "true")
    named = Path(job.training.output_dir if latest else job.resume).resolve()
    if named in (siblings := _checkpoints(named.parent)):
        candidates = siblings[siblings.index(named) :]
    else:
        candidates = _checkpoints(named) or [named]  # perhaps a checkpoint that was renamed
    for candidate in candidates:
        if _is_whole(candidate):
            if candidate != candidates[0]:
                warnings.warn(f"{candidates[0]} is incomplete. Using {candidate}.", stacklevel=2)
            return candidate
    raise ValueError(
        f"There is no whole checkpoint in {named}. Check the path, or start again without "
        "--resume_from_checkpoint."
    )


def _checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    found = [p for p in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", p.name)]
    return sorted(found, key=lambda path: int(path.name.split("-")[1]), reverse=True)


def _has_state(checkpoint: Path) -> bool:
    return (checkpoint / "trainer_state.json").exists()


def _is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state last and deletes in any order, so look at every part."""
    weights = list(checkpoint.glob("*.safetensors"))
    try:
        for name in ("trainer_state", "config", "tokenizer_config", "mlm_collator"):
            json.loads((checkpoint / f"{name}.json").read_bytes())
        for path in weights:
            with safe_open(path, "pt"):
                pass
    except (OSError, ValueError, SafetensorError):
        return False
    generators = list(checkpoint.glob("rng_state*.pth"))  # one for each rank
    archives = [checkpoint / "optimizer.pt", checkpoint / "scheduler.pt", *generators]
    return bool(weights and generators) and all(map(zipfile.is_zipfile, archives))
