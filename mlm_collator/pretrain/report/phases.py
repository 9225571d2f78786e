"""What each stretch of a run did. A resume may change the batches, the rate or the text."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ...hub.settings import FILE_NAME
from ...training.trainer import MLMTrainer
from ..arguments import Job
from ..checkpoints.publish import public_name
from ..checkpoints.record import STATE, Record
from ..checkpoints.resume import PROCESSES

Phase = dict[str, Any]  # as `mlm_run.json` holds it


def current(job: Job, trainer: MLMTrainer) -> Phase:
    return {
        "after_step": trainer.state.global_step,
        "rows": trainer.get_total_train_batch_size(trainer.args),
        "length": trainer.data_collator.options.max_length,
        "learning_rate": trainer.args.learning_rate,
        "text": ", ".join(map(public_name, job.data.train_names)),
    }


def extended(phases: list[Phase], new: Phase) -> list[Phase]:
    """A search for the batch size starts at one step several times, and the last try counts."""
    earlier = [phase for phase in phases if phase["after_step"] < new["after_step"]]
    is_unchanged = bool(earlier) and earlier[-1] | {"after_step": new["after_step"]} == new
    return earlier if is_unchanged else [*earlier, new]


def before_format_4(checkpoint: Path, new: Phase) -> list[Phase]:
    """Such a checkpoint lists no phases. It tells the size of its latest batches."""
    settings = Record.read(checkpoint).settings
    state, collator = (json.loads((checkpoint / name).read_bytes()) for name in (STATE, FILE_NAME))
    batches = settings.get("gradient_accumulation_steps", 1) * settings.get(PROCESSES, 1)
    rows, length = state["train_batch_size"] * batches, collator["options"]["max_length"]
    return [new | {"after_step": 0, "rows": rows, "length": length}]


def described(phases: list[Phase], last_step: int) -> dict[str, str]:
    """A line for each phase that took a step."""
    lines = {}
    has_several_texts = len({phase["text"] for phase in phases}) > 1
    ends = [*(phase["after_step"] for phase in phases[1:]), last_step]
    for phase, end in zip(phases, ends, strict=True):
        if end > phase["after_step"]:
            line = (
                f"{phase['rows']:,} rows a step of up to {phase['length']:,} tokens, at a peak "
                f"learning rate of {phase['learning_rate']:.3g}"
            )
            text = f", on {phase['text']}" if has_several_texts else ""
            lines[f"steps {phase['after_step'] + 1:,} to {end:,}"] = line + text
    return lines
