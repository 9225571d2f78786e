"""The checkpoint manager: the only code that saves into a run's output folder."""

from __future__ import annotations

import json
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from transformers import TrainerState

from ... import atomic
from .. import distributed
from ..arguments import Job
from ..setup.data import Data
from . import files, resume, version_1, version_3
from .carried import Carried
from .files import ADAPTER, CARD
from .ownership import Ownership
from .publish import Publisher
from .record import Checkpoint, Record, checkpoints
from .results import add_results
from .resume import Survey

Write = Callable[[Path], None]  # fills the folder that it is given

# The workspace is a hidden subfolder of the output folder. These lie in it.
_LOCK, _PARTIAL, _TRASH = "lock", "partial", "trash"
_READY, _MODEL, _OLD_NAMES = "ready", "model", "old_names.json"  # complete, and to be put in place


class CheckpointManager:
    """Claims the output folder, finds where to start, saves, rotates, finishes and publishes.

    A run may be killed at any moment. So everything is written in a hidden workspace and renamed
    into place once it is complete, and the next run finishes a rename that a kill cut short.

    `Ownership` says what may be replaced. What would be in the way is refused at the start, and
    looked for again at each save.

    Machines may share the folder or each have their own. One rank writes to each folder, and only
    this class knows which. Every rank must make the same calls.
    """

    has_folder_per_machine = False  # `claim` finds out
    # `find_start` sets these.
    record: Record  # of this run. Each save stores it.
    checkpoint: Path | None = None  # to resume from
    is_finished = False
    carried = Carried()  # `carry` sets it

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self.path = Path(job.training.output_dir)
        self._job, self._cleanup = job, cleanup
        self._workspace = self.path / files.WORKSPACE
        self._publisher: Publisher | None = None
        self._ownership = Ownership(job)

    # Claiming

    @classmethod
    @contextmanager
    def claim(cls, job: Job) -> Iterator[CheckpointManager]:
        """Lock the folder: one for all machines if they share it, or else one on each."""
        with ExitStack() as cleanup:
            manager, args = cls(job, cleanup), job.training
            (sign,) = distributed.run_on(args.process_index == 0, manager._lock)
            on_another_machine = args.local_process_index == 0 and args.process_index > 0
            apart = distributed.run_on(on_another_machine, lambda: not sign.exists())
            if any(apart) and not all(apart):
                raise ValueError(
                    f"Only some machines share {manager.path}. Share it among all, or among none."
                )
            if any(apart) and (name := distributed.sharding(args)):
                raise ValueError(f"{name} needs an --output_dir that all machines share.")
            manager.has_folder_per_machine = any(apart)
            distributed.run_on(on_another_machine and any(apart), manager._lock)
            yield manager

    @property
    def _writes(self) -> bool:
        args = self._job.training
        rank = args.local_process_index if self.has_folder_per_machine else args.process_index
        return rank == 0

    def _lock(self) -> Path:
        """Returns a new file, by which other machines can tell whether they share the folder."""
        if not self.path.exists():
            self._cleanup.callback(_remove_if_empty, self.path)
        self._workspace.mkdir(parents=True, exist_ok=True)
        try:
            self._cleanup.enter_context(FileLock(self._workspace / _LOCK).acquire(timeout=0))
        except Timeout:
            raise ValueError(
                f"Another run is writing to {self.path}. Wait for it, or choose another "
                "--output_dir."
            ) from None
        self._cleanup.callback(self._clear_workspace)
        shutil.rmtree(self._workspace / _PARTIAL, ignore_errors=True)
        (self._workspace / _PARTIAL).mkdir()
        self._put_in_place()
        sign = self._workspace / _PARTIAL / uuid.uuid4().hex
        sign.touch()
        return sign

    def _clear_workspace(self) -> None:
        """Except for a complete save that an error kept from its place. The next run needs that."""
        shutil.rmtree(self._workspace / _PARTIAL, ignore_errors=True)
        if not ((self._workspace / _MODEL).exists() or any(self._workspace.glob(f"{_READY}/*"))):
            shutil.rmtree(self._workspace, ignore_errors=True)

    # Finding the start

    def find_start(self, data: Data) -> None:
        """Decide whether to resume, start or do nothing, and refuse what would lose a file."""
        job = self._job
        surveys = distributed.run_on(self._writes, lambda: Survey.of(job))
        serial = max(survey.serial for survey in surveys)
        model_record = surveys[0].model and version_3.with_todays_digests(surveys[0].model, data)

        # With --resume_from_checkpoint auto, the command that made a finished model may come again.
        changes: list[str] = []
        is_repeated = False
        if model_record and model_record.files and job.resume == "auto":
            changes = resume.differences(model_record, data)
            is_repeated = not changes
            if is_repeated and all(survey.ends_with_model(serial) for survey in surveys):
                return self._take_as_finished(model_record)

        chosen = resume.choose(job, surveys)
        record = chosen.record if chosen else Record(run=_new_run(job, surveys), tokens=0)
        record = version_3.with_todays_digests(record, data)
        is_same_run = chosen is not None and model_record and model_record.run == record.run
        if model_record and is_same_run and job.resume == "auto":
            # A script of several phases is run again from its top.
            earlier = [replace(record, **each) for each in record.finished]
            if not all(resume.differences(each, data) for each in earlier):
                return self._take_as_finished(model_record)
            if changes and model_record.command not in record.finished:
                record = replace(record, finished=[*record.finished, model_record.command])

        if chosen is not None:
            self.checkpoint = distributed.run_first_on(True, lambda: resume.local_path(chosen, job))
        # Every rank takes the first one's record, so that a new run has one id.
        self.record = distributed.gather(replace(record, serial=serial))[0]
        self._ownership.run = self.record.run

        def check() -> None:
            self._check_inputs()
            self._ownership.own_files = self._replaceable_files(chosen, is_repeated=is_repeated)
            if is_same_run and changes and not self._ownership.own_files:
                raise ValueError(
                    f"{self.path} holds a finished model, but {changes[0]} differs from that "
                    "run's. To train it further, raise --max_steps or --max_tokens. To start "
                    "again, choose another --output_dir, or pass --overwrite_output_dir in place "
                    "of --resume_from_checkpoint."
                )
            if not job.overwrite:
                self._check_earlier_work(chosen, changes)
            self._ownership.check_free(self._ownership.in_the_way(self.checkpoint))

        distributed.run_on(self._writes, check)

    def _take_as_finished(self, record: Record) -> None:
        self.record, self._ownership.run = record, record.run
        self.is_finished = True

    def open_repository(self) -> None:
        """With --push_to_hub. Call it before any work, so that a refusal costs none."""

        def open_() -> None:
            self._publisher = Publisher(self._job, self._workspace / _PARTIAL)
            self._cleanup.callback(self._publisher.wait)

        distributed.run_on(self._job.push and self._job.training.process_index == 0, open_)

    def _replaceable_files(self, chosen: Checkpoint | None, *, is_repeated: bool) -> set[str]:
        """Those of a model in the folder that the run to resume has saved itself."""
        if chosen is None:
            return set()
        model_record = Record.read(self.path)
        is_format_1 = model_record.files is None and chosen.record.run is None
        if is_format_1:
            return version_1.files_of_unfinished_run(self.path / chosen.path.name)
        if model_record.run != chosen.record.run:
            return set()
        # The model is older than the checkpoint, or a kill kept it from reaching every machine.
        is_older = model_record.serial < chosen.record.serial
        is_latest = self._job.resume in ("auto", "latest")
        goes_on = is_latest and resume.asks_for_more(self._job, self.path)
        return model_record.names if is_older or is_repeated or goes_on else set()

    def _check_earlier_work(self, chosen: Checkpoint | None, changes: list[str]) -> None:
        """Refuse to start beside a model or checkpoints, unless this run carries them on."""
        survey = Survey.of(self._job)
        if survey.model and not self._ownership.own_files:
            why = f", but {changes[0]} differs from that run's" if changes else ""
            raise ValueError(
                f"{self.path} holds a finished model{why}. Choose another --output_dir, or replace "
                "the model with --overwrite_output_dir."
            )
        others = [each for each in survey.saved if each.record.run != self.record.run]
        if chosen is None and others and self._job.resume:
            raise ValueError(
                f"No checkpoint in {self.path} is complete on every machine. Pass "
                "--overwrite_output_dir to start again."
            )
        if chosen is None and others:
            raise ValueError(
                f"{self.path} holds checkpoints. Pass --resume_from_checkpoint to carry on, or "
                "--overwrite_output_dir to start again."
            )

    # Keeping other files safe

    def protect(self, corpus: Iterable[Path]) -> None:
        """Count these files among the inputs, as those that the flags name are already."""
        if self._writes:
            self._ownership.add_inputs(corpus)
        if not self.is_finished:
            distributed.run_on(self._writes, self._check_inputs)

    def _check_inputs(self) -> None:
        self._ownership.check_inputs(self._ownership.in_the_way(self.checkpoint))

    def reserve(self, names: Iterable[str]) -> None:
        """Check that the run may write these, which not every run does."""
        distributed.run_on(
            self._writes, lambda: self._ownership.check_free([self.path / name for name in names])
        )

    def carry(self, carried: Carried) -> None:
        """Add these parts of the starting model to every save."""
        self.reserve({Path(name).parts[0] for name in carried.files})
        self.carried = carried

    # Saving

    def save_checkpoint(self, state: TrainerState, write: Write, complete: Write) -> None:
        """Every rank calls `write`, and then the writing ranks call `complete`."""
        name = f"checkpoint-{state.global_step}"
        self._save_folder(name, write, complete)
        if self._writes:
            self._rotate(best=state.best_model_checkpoint)
        if self._publisher is not None:
            self._publisher.push_checkpoint(self.path / name)

    def save_adapter(self, write: Write, complete: Write) -> None:
        self._save_folder(ADAPTER, write, complete)

    def save_model(self, write: Write, complete: Write) -> None:
        """The model and its results appear together, so a folder with a model is a finished run's.

        A README.md that is the user's stays, in place of the new card.
        """

        def finish(staged: Path) -> None:
            complete(staged)
            if (self.path / CARD).exists() and self.path / CARD not in self._ownership.old_model():
                (staged / CARD).unlink()

        def commit(staged: Path) -> None:
            new = {file.name for file in staged.iterdir()}
            old = {path.name for path in self._ownership.old_model()} - {ADAPTER, *new}
            self._ownership.check_free([self.path / name for name in sorted(old | new)])
            (self._workspace / _OLD_NAMES).write_text(json.dumps(list(old)))
            atomic.move(staged, self._workspace / _MODEL)

        self._stage(_MODEL, write, finish, commit)

    def add_results(self, results: dict[str, float]) -> None:
        """To those of the finished model."""
        if self._writes:
            add_results(self.path / files.ALL_RESULTS, results)

    def end_card_with(self, heading: str, section: str) -> None:
        """In place of any earlier section with that heading. A README of the user's stays."""
        card = self.path / CARD
        if self._writes and card.is_file() and files.is_generated_card(card.read_bytes()):
            earlier = card.read_text(encoding="utf-8").partition(heading)[0]
            card.write_text(earlier + section, encoding="utf-8")

    def _save_folder(self, name: str, write: Write, complete: Write) -> None:
        def commit(staged: Path) -> None:
            self._ownership.check_free([self.path / name])
            (self._workspace / _READY).mkdir(exist_ok=True)
            atomic.move(staged, self._workspace / _READY / name)

        self._stage(name, write, complete, commit)

    def _stage(self, name: str, write: Write, complete: Write, commit: Write) -> None:
        staged = self._workspace / _PARTIAL / name
        self.record = replace(self.record, serial=self.record.serial + 1)
        try:
            write(staged)
            distributed.wait()
            if self._writes:
                complete(staged)
                self.carried.add_to(staged)
                self.record.write(staged)
                commit(staged)
                self._put_in_place()
        except (OSError, SafetensorError, RuntimeError) as error:  # the last is torch.save's
            raise OSError(
                f"Could not write {name} in {self.path} ({error}). Check that the disk has room. "
                f"{self.resume_advice()}"
            ) from error
        distributed.wait()

    def _put_in_place(self) -> None:
        """Move what is complete out of the workspace. A killed run may have left it there."""
        for ready in self._workspace.glob(f"{_READY}/*"):
            self._remove(self.path / ready.name)
            ready.rename(self.path / ready.name)
        if (model := self._workspace / _MODEL).exists():
            old = json.loads((self._workspace / _OLD_NAMES).read_bytes())
            for name in filter(lambda name: (self.path / name).is_dir(), old):
                self._remove(self.path / name)
            for module in list(filter(Path.is_dir, model.iterdir())):  # a sentence encoder's
                self._remove(self.path / module.name)
                module.rename(self.path / module.name)
            atomic.replace_files(self.path, model, old, last="config.json")

    def _rotate(self, best: str | None) -> None:
        """Keep the run's latest checkpoints, among which its best one counts."""
        own, limit = self._ownership.own_checkpoints(), self._job.checkpoint_limit
        kept = {*own[:1], *(path for path in own if best and path.name == Path(best).name)}
        if limit is not None and limit > 0:
            others = [path for path in own if path not in kept]
            room = max(limit - len(kept), 0)
            for path in others[room:]:
                self._remove(path)

    def _remove(self, path: Path) -> None:
        atomic.remove(path, trash=self._workspace / _TRASH)

    def resume_advice(self) -> str:
        """A sentence for the end of an error message."""
        own = [each for each in checkpoints(self.path) if each.record.run == self.record.run]
        if not own:
            return "No checkpoint was saved yet."
        return f"--resume_from_checkpoint carries on from {own[0].path}."

    # Finishing

    def finish(self) -> None:
        """Now that the model is in place, delete what it supersedes, and publish it."""
        distributed.run_on(self._writes, self._remove_superseded)
        distributed.run_on(True, self._push_model)

    def _push_model(self) -> None:
        if self._publisher is not None:
            self._publisher.push_model(self.path)

    def _remove_superseded(self) -> None:
        paths = (
            self._ownership.own_checkpoints() if self._job.training.save_strategy == "no" else []
        )
        if self._job.overwrite:
            saved = [*checkpoints(self.path), Checkpoint.at(self.path / ADAPTER)]
            others = [each for each in saved if each.record.run != self.record.run]
            paths += [each.path for each in others if each.was_saved_by(each.record.run)]
        for path in set(paths) - self._ownership.inputs:
            self._remove(path)


def _new_run(job: Job, surveys: list[Survey]) -> str | None:
    """A new id. But a kill may have left a run's very first checkpoint on only some machines."""
    saved = [each.record for survey in surveys for each in survey.saved]
    is_stray = job.resume and len(surveys) > 1 and {record.serial for record in saved} == {1}
    return saved[0].run if is_stray and not job.overwrite else uuid.uuid4().hex


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
