"""What each phase of a run did. A resume that changes the batches, rates or text begins one."""

from __future__ import annotations

import json
import math
import warnings
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from ...hub.settings import FILE_NAME
from ...training.trainer import MLMTrainer
from ..arguments import Job
from ..checkpoints.manager import CheckpointManager
from ..checkpoints.publish import public_name
from ..checkpoints.record import PROCESSES, STATE, Record

# As `mlm_run.json` holds it: the phase's settings, and under "ran" what its steps really used.
Phase = dict[str, Any]


def current(job: Job, trainer: MLMTrainer) -> Phase:
    options = trainer.data_collator.options
    has_one_rate = job.model.objective != "diffusion" and not getattr(options, "denoisers", None)
    masking = options.rate_schedule or options.mlm_probability
    return {
        "after_step": trainer.state.global_step,
        "rows": trainer.get_total_train_batch_size(trainer.args),
        "length": options.max_length,
        "learning_rate": trainer.args.learning_rate,
        "text": ", ".join(map(public_name, job.data.train_names)),
        "weights": job.data.file_weights,
        "masking": json.loads(json.dumps(masking)) if has_one_rate else None,
        "schedule": trainer.args.lr_scheduler_type.value,
        "planned_steps": trainer.state.max_steps,
    }


def extended(phases: list[Phase], new: Phase) -> list[Phase]:
    """A search for the batch size starts at one step several times, and the last try counts."""
    earlier = [phase for phase in phases if phase["after_step"] < new["after_step"]]
    settings = new.keys() - {"after_step"}
    is_unchanged = bool(earlier) and all(earlier[-1].get(name) == new[name] for name in settings)
    return earlier if is_unchanged else [*earlier, new]


def before_format_4(checkpoint: Path, new: Phase) -> list[Phase]:
    """Such a checkpoint lists no phases. It tells the size of its latest batches."""
    settings = Record.read(checkpoint).settings
    state, collator = (json.loads((checkpoint / name).read_bytes()) for name in (STATE, FILE_NAME))
    batches = settings.get("gradient_accumulation_steps", 1) * settings.get(PROCESSES, 1)
    rows, length = state["train_batch_size"] * batches, collator["options"]["max_length"]
    assumed = {name: new[name] for name in ("learning_rate", "text")}
    return [{"after_step": 0, "rows": rows, "length": length, **assumed}]


class Observer(TrainerCallback):
    """Notes each step's learning rate and masking rate in the record's last phase."""

    def __init__(self, trainer: MLMTrainer, manager: CheckpointManager) -> None:
        self._trainer, self._manager = trainer, manager

    def on_step_begin(self, args: Any, state: TrainerState, *rest: Any, **kwargs: Any) -> None:
        *earlier, phase = self._manager.record.phases
        rate = float(kwargs["optimizer"].param_groups[0]["lr"])
        masking = phase["masking"]
        if isinstance(masking, list):
            progress = state.global_step / state.max_steps
            masking = self._trainer.data_collator.options.rate_at(progress)
        if "ran" not in phase:
            phase["ran"] = {"rates": [rate, rate], "masking": [masking, masking]}
            phase["ran"] |= {"warm_up_steps": 0, "decay_steps": 0}
            if earlier:
                _announce_a_jump_in_masking(earlier[-1], phase)
        ran = phase["ran"]
        ran["warm_up_steps"] += rate > ran["rates"][1]
        ran["decay_steps"] += rate < ran["rates"][1]
        ran["rates"][1], ran["masking"][1] = rate, masking


def _announce_a_jump_in_masking(earlier: Phase, phase: Phase) -> None:
    """A schedule spans all the steps, so it moves with their number."""
    has_schedule = any(isinstance(each.get("masking"), list) for each in (earlier, phase))
    if not (has_schedule and "ran" in earlier):
        return
    old, new = earlier["ran"]["masking"][1], phase["ran"]["masking"][0]
    if not math.isclose(old, new, abs_tol=0.001):
        warnings.warn(
            f"The masking rate jumps from {old:.1%} to {new:.1%} after step "
            f"{phase['after_step']:,}, as its schedule now spans {phase['planned_steps']:,} steps.",
            stacklevel=2,
        )


def described(phases: list[Phase], last_step: int) -> dict[str, str]:
    """Some lines for each phase that took a step."""
    lines = {}
    has_several_texts = len({(phase["text"], str(phase.get("weights"))) for phase in phases}) > 1
    ends = [*(phase["after_step"] for phase in phases[1:]), last_step]
    for phase, end in zip(phases, ends, strict=True):
        if end <= phase["after_step"]:
            continue
        parts = [
            f"{phase['rows']:,} rows a step of up to {phase['length']:,} tokens, at a peak "
            f"learning rate of {phase['learning_rate']:.3g}"
        ]
        if has_several_texts:
            weights = f", with the weights {phase['weights']}" if phase.get("weights") else ""
            parts[0] += f", on {phase['text']}{weights}"
        if ran := phase.get("ran"):  # which formats before 5 lack
            parts.append(
                f"learning rate {_from_to(ran['rates'], '.3g')} ({phase['schedule']}), with "
                f"{ran['warm_up_steps']:,} steps of warm-up and {ran['decay_steps']:,} of decay"
            )
            if phase["masking"] is not None:
                parts.append(f"masking rate {_from_to(ran['masking'], '.1%')}")
        lines[f"steps {phase['after_step'] + 1:,} to {end:,}"] = "\n    ".join(parts)
    return lines


def _from_to(ends: list[float], spec: str) -> str:
    first, last = (format(value, spec) for value in ends)
    return first if first == last else f"from {first} to {last}"
