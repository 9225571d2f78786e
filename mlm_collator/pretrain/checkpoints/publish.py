"""What `--push_to_hub` uploads: the files that a save recorded, without any local path."""

from __future__ import annotations

import json
import re
import shutil
import warnings
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from ...hub.repository import Repository, files_in
from ..arguments import Job
from . import files
from .files import ADAPTER, ARGUMENTS, CARD, HISTORY
from .record import BEFORE, RECORD, STATE, Record

_LAST = "last-checkpoint"
# Trainer's arguments are a pickle with paths in it, and the arrays are made from the user's text.
_PRIVATE = {ARGUMENTS, BEFORE, RECORD, *HISTORY}
_WITH_PATHS = ("config.json", "tokenizer_config.json", "adapter_config.json", STATE, *files.RESULTS)
_PATH_KEY = re.compile(r".*(name_or_path|_file|best_model_checkpoint)")


class Publisher:
    """Pushes as `--hub_strategy` says. Trainer's own pushes would upload the whole output folder.

    Each push is one commit, which also deletes what an earlier one left of another model.
    """

    def __init__(self, job: Job, workspace: Path) -> None:
        args = self._args = job.training
        name = args.hub_model_id or Path(args.output_dir).absolute().name
        self._open = partial(
            Repository.open, name, private=args.hub_private_repo, revision=args.hub_revision
        )
        self._open()  # so that a public repository or a wrong token is refused before any work
        self._workspace = workspace
        self._sources = public_names([*job.data.train_names, *(job.data.validation_file or ())])
        self._background = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None

    def push_checkpoint(self, checkpoint: Path) -> None:
        """In the background, and from a copy, as the checkpoint may be rotated away meanwhile."""
        strategy, record = self._args.hub_strategy, Record.read(checkpoint)
        is_busy = self._upload is not None and not self._upload.done()
        if strategy == "end" or (is_busy and not self._args.hub_always_push):
            return
        stage = Path(mkdtemp(dir=self._workspace))
        model = [name for name in record.names if files.matches(name, files.MODEL_FILES)]
        replaced: list[str] = []
        if "adapter_config.json" in model:  # in the root, it would be applied to the merged model
            self._copy(checkpoint, model, stage / ADAPTER)
            replaced += [f"{ADAPTER}/*"]
        elif files.find(checkpoint, files.WEIGHTS):  # a sharded checkpoint has none
            self._copy(checkpoint, model, stage)
            replaced += [*files.RUN_FILES, f"{ADAPTER}/*"]
        if strategy in ("checkpoint", "all_checkpoints"):
            folder = stage / (_LAST if strategy == "checkpoint" else checkpoint.name)
            self._copy(checkpoint, record.names - {CARD}, folder)  # peft's card names the base
            _without_paths(record).write(folder)
            replaced += [f"{folder.name}/*"]
        message = f"Training in progress, {checkpoint.name.replace('checkpoint-', 'step ')}"
        self._upload = self._background.submit(self._push_copy, stage, replaced, message)

    def _copy(self, folder: Path, names: Iterable[str], target: Path) -> None:
        for name, content in self._public(folder, names).items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                (target / name).write_bytes(content)
            else:
                shutil.copyfile(content, target / name)

    def _push_copy(self, stage: Path, replaced: list[str], message: str) -> None:
        try:
            if uploads := files_in(stage):
                self._open().commit(uploads, message, partial(files.matches, patterns=replaced))
        except Exception as error:  # whatever the network does, training goes on
            warnings.warn(f"A push to the Hub failed ({error}). Training goes on.", stacklevel=1)
        shutil.rmtree(stage)

    def push_model(self, folder: Path) -> None:
        self.wait()
        record, adapter = Record.read(folder), Record.read(folder / ADAPTER)
        uploads = self._public(folder, record.names)
        if adapter.run == record.run:
            own = self._public(folder / ADAPTER, adapter.names)
            uploads |= {f"{ADAPTER}/{name}": content for name, content in own.items()}
        checkpoints = {"checkpoint": f"{_LAST}/*", "all_checkpoints": "checkpoint-[0-9]*/*"}
        checkpoints.pop(self._args.hub_strategy.value, None)
        replaced = [*files.RUN_FILES, f"{ADAPTER}/*", *checkpoints.values()]
        repository = self._open()
        if CARD not in repository.files or files.is_generated_card(repository.read(CARD)):
            replaced.append(CARD)
        else:
            uploads.pop(CARD, None)
        repository.commit(uploads, "End of training", partial(files.matches, patterns=replaced))

    def wait(self) -> None:
        self._background.shutdown()

    def _public(self, folder: Path, names: Iterable[str]) -> dict[str, Path | bytes]:
        """Each of these files that may be published, or its content if that had to be edited."""
        paths = {name: folder / name for name in sorted({*names} - _PRIVATE)}
        return {
            name: self._edited(path) if name in _WITH_PATHS else path
            for name, path in paths.items()
            if path.exists()
        }

    def _edited(self, path: Path) -> bytes:
        content = {}
        for key, value in json.loads(path.read_bytes()).items():
            if source := max((s for s in self._sources if f"_{s}_" in key), key=len, default=None):
                key = key.replace(source, self._sources[source], 1)  # as in eval_SOURCE_loss
            if _PATH_KEY.fullmatch(key) and isinstance(value, str):
                value = hub_name(value) or f"./{public_name(value)}"  # which names no repository
            content[key] = value
        return json.dumps(content, indent=2).encode()


def public_name(name: str) -> str:
    """A name on the Hub as it is, and of a local path only the last part."""
    return hub_name(name) or Path(name).name or Path(name).resolve().name


def hub_name(name: str | None) -> str | None:
    """The name, unless it is a path. A checkpoint that a run began from may be gone by its end."""
    if name is None or Path(name).exists() or name.count("/") > 1 or name.startswith((".", "/")):
        return None
    return None if "/" in name and Path(name).parent.is_dir() else name


def public_names(sources: list[str]) -> dict[str, str]:
    """A distinct name for each source, as in train.txt and train.txt-2."""
    names, seen = {}, Counter[str]()
    for source in dict.fromkeys(str(Path(source)) for source in sources):
        name = Path(source).name or "corpus"
        seen[name] += 1
        names[source] = name if seen[name] == 1 else f"{name}-{seen[name]}"
    return names


def _without_paths(record: Record) -> Record:
    def edited(flags: dict[str, Any]) -> dict[str, Any]:
        paths = {name for name, value in flags.items() if isinstance(value, str) and "/" in value}
        return flags | {name: public_name(flags[name]) for name in paths}

    finished = [each | {"flags": edited(each["flags"])} for each in record.finished]
    flags, settings = edited(record.flags), edited(record.settings)
    return replace(record, flags=flags, settings=settings, finished=finished)
