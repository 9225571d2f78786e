"""Settles what the flags leave open: the learning rate, the steps and a CPU's precision.

They depend on the model, the rows and the checkpoint, so this runs after those are built, and
before there is a Trainer.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch
from transformers import TrainerState
from transformers.trainer_utils import has_length

from ..fast.cpu import processor
from . import distributed
from .arguments import Job
from .checkpoints.manager import CheckpointManager
from .checkpoints.record import STATE
from .flags import DATA_FLAGS
from .setup import budget, recipe
from .setup.build import Setup
from .setup.data import CORPUS

_NARROWEST_IN_BFLOAT16 = 128  # below this width, converting costs more than the products gain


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
    manager.record = replace(manager.record, cpu_bfloat16=_uses_cpu_bfloat16(job, setup, manager))
    if job.adaptation.max_tokens is not None:
        args.max_steps = _steps_for_the_budget(job, setup, manager, changed)


def _saved_learning_rate(checkpoint: Path | None) -> float | None:
    if checkpoint is None or not (checkpoint / "scheduler.pt").exists():
        return None
    rates = torch.load(checkpoint / "scheduler.pt", weights_only=True).get("base_lrs")
    return float(rates[0]) if rates else None


def _uses_cpu_bfloat16(job: Job, setup: Setup, manager: CheckpointManager) -> bool:
    args = job.training
    if args.device.type != "cpu" or job.has_mixed_precision:
        return False
    if (chosen := manager.record.settings.get("bf16")) is not None:
        return chosen
    if manager.checkpoint:
        return manager.record.cpu_bfloat16
    is_wide = getattr(setup.model.config, "hidden_size", 0) >= _NARROWEST_IN_BFLOAT16
    is_faster = is_wide and processor.has_bfloat16() and processor.is_underused_by_mkl()
    return all(distributed.gather(is_faster)) and not distributed.sharding(args)


def _steps_for_the_budget(
    job: Job, setup: Setup, manager: CheckpointManager, changed: set[str]
) -> int:
    """The budget is the whole run's, so a resume spends what its checkpoint has left."""
    args, rows, record = job.training, setup.corpus.train, manager.record
    state = TrainerState()
    if manager.checkpoint:
        state = TrainerState.load_from_json(manager.checkpoint / STATE)
        if not changed:
            return state.max_steps
        if record.tokens is None:
            raise ValueError(
                "The checkpoint's format has no count of its tokens. Give --max_steps in place of "
                "--max_tokens."
            )
    is_first = args.process_index == 0
    (row_tokens,) = distributed.run_on(is_first, lambda: budget.mean_tokens(rows, setup.collator))
    tokens_left = max(job.adaptation.token_budget - (record.tokens or 0), 0)
    return max(state.global_step + budget.steps_for(tokens_left / row_tokens, rows, args), 1)
