"""`mlm_run.json`, which each checkpoint and finished model has: whose it is, and what it holds.

Format 1 wrote no record, and format 2 wrote one with no `format_version`. Both stay readable.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ...corpus.cache import digest
from ...corpus.split import Split
from . import version_1, version_2

FORMAT_VERSION = 5
DATA_VERSION = 4  # the format that began to read and split a corpus in today's way

CORPUS, VALIDATION = "the corpus", "the validation data"  # among a record's `contents`
PROCESSES = "the number of processes"  # among its `settings`, as `CORPUS` is too

RECORD = "mlm_run.json"
STATE = "trainer_state.json"
BEFORE = "before.npz"  # a pretrained model's scores before training, example by example
HELD_OUT = "held_out.npy"  # the keys of the texts that the run holds out
TRAINED = "trained.npz"  # sketches of the text that the model was trained on


@dataclass(frozen=True)
class Record:
    """The fields are the file's keys. Renaming one needs a new format and a migration in `read`."""

    format_version: int = FORMAT_VERSION
    data_version: int = DATA_VERSION  # if it is lower, see version_3.py
    run: str | None = None  # the same through all of a run's resumes
    serial: int = 0  # counts the saves into a folder, whichever run made them
    flags: dict[str, Any] = field(default_factory=dict)  # of the latest command
    contents: dict[str, str] = field(default_factory=dict)  # a digest of each of its inputs
    settings: dict[str, Any] = field(default_factory=dict)  # in effect, inherited ones included
    held_out: str | None = None  # a digest of the split
    hashed_percentage: float | None = None  # of a split by hash, which needs no file of keys
    first_rows: float | None = None  # the percentage of each file's rows, if it is split by place
    task: str | None = None  # a digest of the test texts that the run has kept out of training
    phases: list[dict[str, Any]] = field(default_factory=list)  # see report/phases.py
    before: dict[str, float] | None = None  # a pretrained model's scores before training
    from_scratch: bool = False  # this run made the model, or continues one that a run made
    counts: bool = False  # the model started from counts
    muon: bool = False  # its optimizer is ours, and not the one that --optim names
    cpu_bfloat16: bool = False  # it trains on a CPU, in bfloat16
    tokens: int | None = None  # the real ones that it has trained on, if it has counted from step 0
    finished: list[dict[str, Any]] = field(default_factory=list)  # commands that it went on from
    files: dict[str, int] | None = None  # the size of each file that was saved with the record

    @classmethod
    def read(cls, folder: Path) -> Record:
        """With no record, `files` is None. With a damaged one, it is empty."""
        if not (folder / RECORD).is_file():
            return cls(format_version=1, data_version=1)
        try:
            stored = json.loads((folder / RECORD).read_bytes())
            if "format_version" not in stored:
                stored = version_2.migrated(stored)
            if stored["format_version"] <= FORMAT_VERSION:
                return cls(**stored)
        except (ValueError, TypeError, KeyError):
            return cls(files={})
        raise ValueError(
            f"{folder / RECORD} has format version {stored['format_version']}, and this release "
            f"reads up to {FORMAT_VERSION}. Upgrade mlm_collator."
        )

    def write(self, folder: Path) -> None:
        """Save this record, with the list of the files that the folder now holds."""
        files = {name: (folder / name).stat().st_size for name in sorted(_file_names(folder))}
        record = replace(self, format_version=FORMAT_VERSION, files=files)
        (folder / RECORD).write_text(json.dumps(asdict(record), indent=2))

    @property
    def command(self) -> dict[str, Any]:
        """The fields by which a command is known again."""
        return {"flags": self.flags, "contents": self.contents}

    @property
    def is_damaged(self) -> bool:
        return self.files == {}

    @property
    def names(self) -> set[str]:
        """Of every file that the run saved here."""
        return {RECORD, *self.files} if self.files else set()


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: Record

    @classmethod
    def at(cls, path: Path) -> Checkpoint:
        return cls(path, Record.read(path))

    def is_complete(self) -> bool:
        """Whether a run can resume from it. A copy may have been cut short."""
        files = self.record.files
        if files is None:
            return version_1.is_complete(self.path)
        paths = {self.path / name: size for name, size in files.items()}
        is_whole = all(path.is_file() and path.stat().st_size == paths[path] for path in paths)
        return is_whole and any(name.startswith("rng_state") for name in files)

    def is_another_scripts(self) -> bool:
        """Whether a Trainer saved it with neither a record nor one of our collators."""
        is_ours = self.record.files is not None or version_1.is_checkpoint(self.path)
        return (self.path / STATE).exists() and not is_ours

    def was_saved_by(self, run: str | None) -> bool:
        """Whether the run wrote all that is in it. If its record is damaged, any run may have."""
        if self.record.is_damaged:
            return (self.path / STATE).exists()
        if self.record.files is None:
            return run is None and version_1.is_checkpoint(self.path)
        return self.record.run == run and self.record.names.issuperset(_file_names(self.path))


def split_name(split: Split, sample_by: str) -> str:
    """The digest by which a sketch knows the texts that its run held out of the corpus."""
    return digest(split.identity, False, sample_by)


def step_of(path: Path) -> int | None:
    """None unless it has a checkpoint's name."""
    match = re.fullmatch(r"checkpoint-(\d+)", path.name)
    return int(match[1]) if match else None


def checkpoints(folder: Path) -> list[Checkpoint]:
    """Everything with a checkpoint's name. The one that was saved last comes first."""
    found = [Checkpoint.at(p) for p in folder.glob("checkpoint-*") if step_of(p) is not None]
    return sorted(found, key=lambda each: (each.record.serial, step_of(each.path)), reverse=True)


def _file_names(folder: Path) -> Iterator[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return (name for name in names if name != RECORD)
