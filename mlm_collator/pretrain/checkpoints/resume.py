"""Which checkpoint a run resumes from, and how its command differs from the checkpoint's."""

from __future__ import annotations

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerState

from ..arguments import Job
from ..flags import MODEL_FLAGS, MUON, token_count
from ..setup.data import Data
from ..setup.overrides import pairs_in
from . import files, version_3
from .held_out import History
from .record import CORPUS, DATA_VERSION, PROCESSES, STATE, Checkpoint, Record, checkpoints, step_of

_MAY_CHANGE_ON_RESUME = {
    *("dtype", "use_fast_tokenizer", "fast_model", "attn_implementation"),
    *("config_overrides", "trust_remote_code"),
}
# A checkpoint brings these with it, in its model, its optimizer and its state.
_FROM_THE_CHECKPOINT = {
    *(MODEL_FLAGS - _MAY_CHANGE_ON_RESUME),
    "recipe",  # a flag of format 2
    *("new_vocabulary", "add_tokens", "lora_rank", "validation_split_percentage"),
    *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("save_steps", "eval_steps", "logging_steps"),
}
_SHAPE_ROWS = {CORPUS, "max_seq_length", "line_by_line", "packing"}


class Survey(NamedTuple):
    """What one machine finds in its output folder."""

    candidates: list[Checkpoint]  # to resume from, the preferred one first
    complete: list[Checkpoint]  # those of them that are
    saved: list[Checkpoint]  # every run's
    model: Record | None  # the finished model's, if there is one
    serial: int  # of the latest save

    @classmethod
    def of(cls, job: Job) -> Survey:
        folder, found = Path(job.training.output_dir), _candidates(job)
        record, named = Record.read(folder), checkpoints(folder)
        return cls(
            found,
            [each for each in found if each.is_complete()],
            [each for each in named if (each.path / STATE).exists()],
            record if files.find(folder, files.WEIGHTS) else None,
            max([record.serial, *(each.record.serial for each in named)]),
        )

    def ends_with_model(self, serial: int) -> bool:
        """Whether the finished model is the save with this number."""
        return self.model is not None and self.model.serial == serial


def _candidates(job: Job) -> list[Checkpoint]:
    """The checkpoint that was asked for, and then the earlier ones of the same run."""
    if job.resume is None:
        return []
    named = _named(job).resolve()
    siblings = checkpoints(named.parent)
    if any(each.path == named for each in siblings):
        asked_for = Checkpoint.at(named)
        found = [each for each in siblings if not _is_later(each, asked_for)]
    else:
        found = checkpoints(named)
    if not found and (named / STATE).exists():  # a checkpoint that was renamed
        found = [Checkpoint.at(named)]

    readable = [each for each in found if not each.record.is_damaged]
    if not readable:
        return found
    latest = readable[0]
    # A damaged record names no run. A later one stays in the list, so that `choose` warns of it.
    damaged = [each for each in found if each.record.is_damaged and _is_later(each, latest)]
    return damaged + [each for each in readable if each.record.run == latest.record.run]


def _is_later(one: Checkpoint, other: Checkpoint) -> bool:
    """By the order of their saves or, where the records do not tell that, by their steps."""
    are_readable = not (one.record.is_damaged or other.record.is_damaged)
    if are_readable and one.record.serial != other.record.serial:
        return one.record.serial > other.record.serial
    return (step_of(one.path) or 0) > (step_of(other.path) or 0)


def _named(job: Job) -> Path:
    assert job.resume is not None
    return Path(job.training.output_dir if job.resume in ("auto", "latest") else job.resume)


def choose(job: Job, surveys: list[Survey]) -> Checkpoint | None:
    """The preferred checkpoint that is complete on every machine, as the first machine has it."""
    wanted = surveys[0].candidates
    usable = [each for each in wanted if all(_find(each, s.complete) for s in surveys)]
    if usable and usable[0] != wanted[0]:
        warnings.warn(f"{wanted[0].path} is incomplete. Using {usable[0].path}.", stacklevel=2)
    if not usable and (stock := next(filter(Checkpoint.is_another_scripts, wanted), None)):
        raise ValueError(
            f"{stock.path} was saved by another script, whose data and masks train.py cannot "
            "continue. Resume it in that script, with MLMTrainer, or start a new run from its "
            f"weights: pass --model_name_or_path {stock.path} in place of "
            "--resume_from_checkpoint, with another --output_dir."
        )
    if not usable and job.resume not in (None, "auto"):
        raise ValueError(
            f"There is no complete checkpoint in {_named(job)}. Check the path, or pass "
            "--resume_from_checkpoint auto to start afresh where there is none."
        )
    return usable[0] if usable else None


def asks_for_more(job: Job, finished: Path) -> bool:
    """Whether the command has a larger budget than the run whose model is in this folder."""
    record, args = Record.read(finished), job.training
    if not (finished / STATE).exists():
        return False
    state = TrainerState.load_from_json(finished / STATE)
    if job.adaptation.max_tokens:
        earlier_budget = token_count(record.flags.get("max_tokens", ""))
        return job.adaptation.token_budget > (earlier_budget or record.tokens or 0)
    if args.max_steps > 0:
        return args.max_steps > state.max_steps
    return args.num_train_epochs > max(state.epoch or 0, record.flags.get("num_train_epochs", 0))


def local_path(chosen: Checkpoint, job: Job) -> Path:
    """Where this machine has the checkpoint that the first one chose."""
    own = _find(chosen, _candidates(job))
    if own is None:
        raise ValueError(f"{chosen.path} is not on every machine. Copy it to each.")
    return own.path


def _find(wanted: Checkpoint, among: list[Checkpoint]) -> Checkpoint | None:
    def identity(each: Checkpoint) -> tuple[object, ...]:
        return each.path.name, each.record.run, each.record.serial

    return next((each for each in among if identity(each) == identity(wanted)), None)


def differences(record: Record, data: Data) -> list[str]:
    """How this command differs from the one that wrote `record`. Files count by their content."""
    then, now = record.flags | record.contents, data.job.result_flags | data.contents
    # If an input no longer exists, its path is compared in place of its digest.
    then |= {name: record.flags.get(name) for name in record.contents.keys() - data.contents}
    return sorted(_title(name) for name in {*then, *now} if then.get(name) != now.get(name))


def merge(record: Record, data: Data) -> tuple[Record, set[str]]:
    """This run's record, and the settings that it changes. Warns of each difference."""
    job, then = data.job, record.settings
    now = job.result_flags | {CORPUS: data.identity, PROCESSES: job.training.world_size}
    if "config_overrides" in then.keys() & now.keys():  # the checkpoint's config holds the old ones
        pairs = pairs_in(then["config_overrides"]) | pairs_in(now["config_overrides"])
        is_new = pairs != pairs_in(then["config_overrides"])
        joined = ",".join(map("=".join, pairs.items()))
        now["config_overrides"] = joined if is_new else then["config_overrides"]
    changed = set()
    for name in sorted({*then, *now} if then else ()):
        old, new = (each.get(name, job.default(name)) for each in (then, now))
        if old == new:
            continue
        if name == "optim" and (record.muon or new == MUON):
            # No resume changes to or from Muon. `RunTrainer.finish_resuming` tells of an attempt.
            now[name] = old
        elif name in _FROM_THE_CHECKPOINT or (name not in now and job.inherits(name)):
            if name in now:
                warnings.warn(f"{_change(name, old, new)} The checkpoint's stays.", stacklevel=2)
            now[name] = old
        else:
            changed.add(name)
            if name != "learning_rate":  # which is told once the optimizer is loaded
                warnings.warn(
                    f"{_change(name, old, new)} The new one is used from here on, so the result "
                    "will not be that of an unbroken run.",
                    stacklevel=2,
                )
    return replace(record, flags=job.result_flags, contents=data.contents, settings=now), changed


def inherit(data: Data, checkpoint: Path, record: Record, changed: set[str]) -> Data:
    """The data and its job, with the objective and the split that the checkpoint decides.

    Refuses a command that would evaluate on text that the run may have trained on.
    """
    job = data.job
    objective, percentage = (
        record.settings.get(name, job.default(name))
        for name in ("objective", "validation_split_percentage")
    )
    flags = replace(job.data, validation_split_percentage=percentage)
    job = replace(job, model=replace(job.model, objective=objective), data=flags)
    data = replace(data, job=job, resumed=History.read(checkpoint))
    if record.data_version < DATA_VERSION:
        data, has_same_split = version_3.resumed(data, checkpoint, record)
    else:
        has_same_split = record.held_out == data.split_identity
    if not has_same_split:
        raise ValueError(
            "The held-out text differs from the checkpoint's, so the run may have trained on it. "
            "Give --validation_file, --streaming and --sample_by as they were, or start a new run "
            "from the checkpoint with --model_name_or_path."
        )
    # The first rows of other text, or of another shape, may have been trained on.
    is_split_by_place = bool(data.history.first_rows)
    return data.with_untestable_past() if is_split_by_place and changed & _SHAPE_ROWS else data


def _title(name: str) -> str:
    return name if " " in name else f"--{name}"


def _change(name: str, old: Any, new: Any) -> str:
    if name == CORPUS:
        return "The corpus differs from the checkpoint's."
    old, new = ("the default" if value is None else value for value in (old, new))
    return f"{_title(name).capitalize()} is {new}, and was {old} in the checkpoint."
