"""Which entries of the output folder a run may replace or delete."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from transformers import TrainerState

from ..arguments import Job
from . import files
from .files import ADAPTER, CARD
from .record import STATE, Checkpoint, Record, checkpoints, step_of


class Ownership:
    """The folder may hold the user's files, so each save records the files that it wrote.

    Nothing else is replaced or deleted without --overwrite_output_dir, and the run's inputs never
    are. This class only judges. It changes nothing.
    """

    run: str | None = None

    def __init__(self, job: Job) -> None:
        self.path, self._job = Path(job.training.output_dir), job
        named = [job.arguments_file, *chain.from_iterable(files.inputs(job).values())]
        self.inputs = self._entries_with(filter(None, named))
        self.own_files: set[str] = set()  # of a model that this run saved and may replace

    def add_inputs(self, paths: Iterable[Path]) -> None:
        self.inputs |= self._entries_with(paths)

    def _entries_with(self, inputs: Iterable[Path]) -> set[Path]:
        """The entries of the folder that are or hold one of these files, or a link to it."""
        root = self.path.resolve()
        paths = (p for file in inputs for p in (file.resolve(), file.parent.resolve() / file.name))
        return {self.path / p.relative_to(root).parts[0] for p in paths if root in p.parents}

    def in_the_way(self, resumed: Path | None) -> list[Path]:
        adapter = [self.path / ADAPTER] if self._job.adaptation.lora_rank else []
        return [*self.old_model(), *self._later_checkpoints(resumed), *adapter]

    def old_model(self) -> list[Path]:
        """What a new model displaces, as it would overwrite it or be confused with it."""
        listed = [self.path / Path(n).parts[0] for n in Record.read(self.path).names - {CARD}]
        found = {*files.find(self.path, files.RUN_FILES), *filter(Path.exists, listed)}
        card, adapter = self.path / CARD, self.path / ADAPTER
        if card.is_file() and files.is_generated_card(card.read_bytes()):
            found.add(card)
        if Record.read(adapter).files:
            found.add(adapter)
        return sorted(path for path in found if path.parent == self.path)

    def _later_checkpoints(self, resumed: Path | None) -> list[Path]:
        """Whatever has a name that this run may give to a checkpoint."""
        first = TrainerState.load_from_json(resumed / STATE) if resumed else None
        last = self._job.training.max_steps
        done = first.global_step if first else 0
        steps = range(done + 1, last + 1 if last > 0 else 2**63)
        return [each.path for each in checkpoints(self.path) if (step_of(each.path) or 0) in steps]

    def check_inputs(self, paths: list[Path]) -> None:
        if clash := self.inputs.intersection(paths):
            raise ValueError(
                f"The run would replace {min(clash)}, which is one of its inputs. Choose another "
                "--output_dir."
            )

    def check_free(self, paths: list[Path]) -> None:
        self.check_inputs(paths)
        for path in filter(Path.exists, paths):
            # Of folders, the flag covers only checkpoints and what an earlier run saved.
            is_saved = Record.read(path).files or self._is_among(path, Record.read(self.path).names)
            is_covered = path.is_file() or step_of(path) is not None or is_saved
            if not (self._is_own(path) or (self._job.overwrite and is_covered)):
                flag = ", or replace it with --overwrite_output_dir" if is_covered else ""
                raise ValueError(
                    f"{path} is in the way, and this run did not write it all. Move it, or choose "
                    f"another --output_dir{flag}."
                )

    def _is_own(self, path: Path) -> bool:
        if path.is_dir() and Checkpoint.at(path).was_saved_by(self.run):
            return True
        return self._is_among(path, self.own_files)

    def _is_among(self, path: Path, names: set[str]) -> bool:
        """Whether `names` has this file, or every file of this folder."""
        inside = [each for each in path.rglob("*") if not each.is_dir()] or [path]
        return names.issuperset(each.relative_to(self.path).as_posix() for each in inside)

    def own_checkpoints(self) -> list[Path]:
        """Those that it may delete, the latest first."""
        paths = (each.path for each in checkpoints(self.path))
        return [path for path in paths if self._is_own(path) and path not in self.inputs]
