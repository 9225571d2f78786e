"""Settles the `TrainingArguments` that the flags leave open.

They depend on the model, the rows and the checkpoint, so this runs after those are built, and
before there is a Trainer.
"""

from __future__ import annotations

from pathlib import Path

import torch
from transformers.trainer_utils import has_length

from .arguments import Job
from .checkpoints.manager import CheckpointManager
from .flags import DATA_FLAGS
from .setup import recipe
from .setup.build import Setup
from .setup.data import CORPUS


def settle(job: Job, setup: Setup, manager: CheckpointManager, changed: set[str]) -> None:
    """`changed` names the settings that differ from those of the checkpoint to resume from."""
    args, config = job.training, setup.model.config
    args.save_on_each_node = manager.has_folder_per_machine
    if "learning_rate" not in job.given:
        saved = _saved_learning_rate(manager.checkpoint)
        default = recipe.learning_rate(job, manager.record, setup.model)
        args.learning_rate = default if saved is None else saved
    if not has_length(setup.corpus.train) and changed & {*DATA_FLAGS, CORPUS, "seed", "data_seed"}:
        args.ignore_data_skip = True  # the saved position is one in another stream
    if args.ddp_find_unused_parameters is None and config.model_type == "bert":
        # Looking for them costs time, and BERT has one only if its output layer is untied.
        args.ddp_find_unused_parameters = not config.tie_word_embeddings


def _saved_learning_rate(checkpoint: Path | None) -> float | None:
    if checkpoint is None or not (checkpoint / "scheduler.pt").exists():
        return None
    rates = torch.load(checkpoint / "scheduler.pt", weights_only=True).get("base_lrs")
    return float(rates[0]) if rates else None
