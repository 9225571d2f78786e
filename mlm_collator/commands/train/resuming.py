"""Where a run starts from, and how it differs from the run that it carries on."""

from __future__ import annotations

import uuid
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import ranks
from .arguments import Job
from .checkpoints import STATE, Checkpoint, Record, checkpoints
from .groups import MODEL_FLAGS
from .outputs import OutputFolder

CORPUS, PROCESSES = "the corpus", "the number of processes"

# A checkpoint brings these with it, in its model, its optimizer and its state.
_FROM_THE_CHECKPOINT = {
    *(MODEL_FLAGS - {"dtype", "use_fast_tokenizer", "fast_model"}),
    *("add_tokens", "lora_rank"),
    *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("save_steps", "eval_steps", "logging_steps"),
}


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None
    record: Record  # the checkpoint's or a new one, with the folder's last serial number


def find_start(job: Job, folder: OutputFolder) -> Start | None:
    """None if the run is finished. A run that would destroy earlier work is refused."""
    offers = ranks.run_on(folder.writes, lambda: _offers(job))
    if all(ranks.run_on(folder.writes, lambda: _is_finished(job, folder))):
        return None
    # With a folder on each machine, a kill may have left the last checkpoint on only some.
    shared = [one for one in offers[0] if all(_find(one, others) for others in offers)]
    own = ranks.run_first_on(True, lambda: _find(shared[0], _candidates(job)) if shared else None)
    if own is None and job.resume not in (None, "auto"):
        raise ValueError(
            f"There is no whole checkpoint in {_named(job)}. Check the path, or pass "
            "--resume_from_checkpoint auto to start afresh where there is none."
        )
    ranks.run_on(folder.writes and not job.overwrite, lambda: _protect(job, folder, own, offers))
    serial = max(ranks.run_on(folder.writes, lambda: _last_serial(folder.path)))
    record = own.record if own else Record(uuid.uuid4().hex, first_rows=False)
    return Start(own.path if own else None, ranks.gather(replace(record, serial=serial))[0])


def _named(job: Job) -> Path:
    assert job.resume is not None
    return Path(job.training.output_dir if job.resume in ("auto", "latest") else job.resume)


def _candidates(job: Job) -> list[Checkpoint]:
    """The checkpoint that was asked for, and then the earlier ones of the same run."""
    if job.resume is None:
        return []
    named = _named(job).resolve()
    siblings = checkpoints(named.parent)
    if named in (paths := [each.path for each in siblings]):
        found = siblings[paths.index(named) :]
    else:  # perhaps a checkpoint that was renamed
        found = checkpoints(named) or [Checkpoint.at(named)] * (named / STATE).exists()
    unreadable = [each for each in found if each.record.files == {}]  # whose run is unknown
    return unreadable + [each for each in found if each.record.run == found[0].record.run]


def _offers(job: Job) -> list[Checkpoint]:
    candidates = _candidates(job)
    if job.resume == "auto" and job.overwrite:  # any other command's work is there to be replaced
        candidates = [each for each in candidates if each.record.command == job.digest]
    whole = [each for each in candidates if each.is_whole()]
    if whole and whole[0] != candidates[0]:
        warnings.warn(f"{candidates[0].path} is incomplete. Using {whole[0].path}.", stacklevel=2)
    return whole


def _find(wanted: Checkpoint, among: list[Checkpoint]) -> Checkpoint | None:
    def identity(each: Checkpoint) -> tuple[object, ...]:
        return each.path.name, each.record.run, each.record.serial

    return next((each for each in among if identity(each) == identity(wanted)), None)


def _is_finished(job: Job, folder: OutputFolder) -> bool:
    model = Record.read(folder.path)
    is_last = model.serial == _last_serial(folder.path)
    return job.resume == "auto" and folder.holds_model() and is_last and model.command == job.digest


def _last_serial(folder: Path) -> int:
    return max(each.record.serial for each in [Checkpoint.at(folder), *checkpoints(folder)])


def _protect(
    job: Job, folder: OutputFolder, checkpoint: Checkpoint | None, offers: list[list[Checkpoint]]
) -> None:
    model = Record.read(folder.path)
    unfinished = (
        checkpoint is not None
        and checkpoint.path.parent == folder.path.resolve()
        and (
            checkpoint.record.serial > model.serial  # it is of a run that replaces that model
            or not (folder.path / "train_results.json").exists()
            or (job.resume == "auto" and model.command == job.digest)  # on another machine
        )
    )
    if folder.holds_model() and not unfinished:
        raise ValueError(
            f"{folder.path} holds a finished model. Choose another --output_dir, or replace it "
            "with --overwrite_output_dir."
        )
    saved = [each for each in checkpoints(folder.path) if (each.path / STATE).exists()]
    # A kill can leave a run's very first checkpoint on only some machines.
    is_stray = len(offers) > 1 and [each.record.serial for each in saved] == [1] and job.resume
    if checkpoint is None and saved and not is_stray:
        advice = "None is whole everywhere" if job.resume else "--resume_from_checkpoint carries on"
        raise ValueError(
            f"{folder.path} holds checkpoints. {advice}, and --overwrite_output_dir starts again."
        )


def compare(job: Job, start: Start, corpus: str) -> tuple[Record, set[str]]:
    """This run's record, and the settings that it changes. Each difference is told."""
    then = start.record.settings
    now = job.settings | {CORPUS: corpus, PROCESSES: job.training.world_size}
    changed = set()
    for name in sorted({*then, *now} if then else ()):
        old, new = (each.get(name, job.default(name)) for each in (then, now))
        if old == new:
            continue
        if name in _FROM_THE_CHECKPOINT or (name not in now and job.inherits(name)):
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
    return replace(start.record, command=job.digest, settings=now), changed


def _change(name: str, old: Any, new: Any) -> str:
    if name == CORPUS:
        return "The corpus differs from the checkpoint's."
    title = name.capitalize() if name == PROCESSES else f"--{name}"
    old, new = ("the default" if value is None else value for value in (old, new))
    return f"{title} is {new}, and was {old} in the checkpoint."
