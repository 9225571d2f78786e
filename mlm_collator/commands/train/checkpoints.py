"""What a checkpoint says about itself, and whether it is whole."""

from __future__ import annotations

import json
import re
import zipfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

RECORD = "mlm_run.json"
BEFORE = "before.npz"  # what an adaptation began from, example by example
STATE = "trainer_state.json"


@dataclass(frozen=True)
class Record:
    """Saved with each checkpoint and model. The defaults stand for one of version 0.1."""

    run: str | None = None  # the same through all of a run's resumes
    serial: int = 0  # counts the saves into a folder, whichever run made them
    command: str | None = None  # a digest of the flags
    settings: dict[str, Any] = field(default_factory=dict)
    first_rows: bool = True  # rows are made and held out as version 0.1 did it
    before: dict[str, float] | None = None  # a pretrained model's scores before training
    counts: bool = False  # the model started from counts
    muon: bool = False  # its optimizer is ours, and not the one that --optim names
    files: dict[str, int] | None = None  # their sizes

    @classmethod
    def read(cls, folder: Path) -> Record:
        try:
            return cls(**json.loads((folder / RECORD).read_bytes()))
        except FileNotFoundError:
            return cls()
        except (ValueError, TypeError):
            return cls(files={})

    def write(self, folder: Path) -> None:
        """Note this record, and the files that the folder now holds."""
        paths = filter(Path.is_file, sorted(folder.rglob("*")))
        files = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
        (folder / RECORD).write_text(json.dumps(asdict(replace(self, files=files)), indent=2))


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: Record

    @classmethod
    def at(cls, path: Path) -> Checkpoint:
        return cls(path, Record.read(path))

    def is_whole(self) -> bool:
        """Whether a run can carry on from it. It may have been copied, or written by 0.1."""
        files = self.record.files
        if files is None:
            return _is_whole_without_record(self.path)
        paths = {self.path / name: size for name, size in files.items()}
        return any(name.startswith("rng_state") for name in files) and all(
            path.is_file() and path.stat().st_size == size for path, size in paths.items()
        )


def checkpoints(folder: Path) -> list[Checkpoint]:
    """The one that was saved last comes first."""
    paths = [p for p in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", p.name)]
    paths.sort(key=lambda path: int(path.name.split("-")[1]), reverse=True)
    return sorted(map(Checkpoint.at, paths), key=lambda each: each.record.serial, reverse=True)


def _is_whole_without_record(folder: Path) -> bool:
    """Trainer writes in place and deletes in any order, so look at every part."""
    weights = list(folder.glob("*.safetensors"))
    try:
        for name in (STATE, "config.json", "tokenizer_config.json", "mlm_collator.json"):
            json.loads((folder / name).read_bytes())
        for path in weights:
            with safe_open(path, "pt"):
                pass
    except (OSError, ValueError, SafetensorError):
        return False
    optimizers = [*folder.glob("optimizer.*"), *folder.glob("global_step*/*.pt")]
    archives = [*optimizers, folder / "scheduler.pt", *_generators(folder)]
    return bool(weights and optimizers and _has_all_generators(folder)) and all(
        map(zipfile.is_zipfile, archives)
    )


def _generators(folder: Path) -> list[Path]:
    return list(folder.glob("rng_state*.pth"))


def _has_all_generators(folder: Path) -> bool:
    """Each of several ranks writes its own. Only the other checkpoints tell how many there were."""
    if (folder / "rng_state.pth").exists():
        return True
    siblings = [each.path for each in checkpoints(folder.parent) if each.record.files is None]
    return len(_generators(folder)) >= max(2, *(len(_generators(p)) for p in [folder, *siblings]))
