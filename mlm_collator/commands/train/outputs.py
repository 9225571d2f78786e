"""The output folder. One run holds it at a time, and what appears in it is whole.

Everything is written in a hidden folder first, and then renamed into place.
"""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from transformers import TrainingArguments

from ... import durable
from . import launch, ranks
from .checkpoints import RECORD, Checkpoint, Record, checkpoints

_LOCK, _PARTIAL, _READY = ".lock", ".partial", ".ready"
ADAPTER = "adapter"
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
# What a reader would take for a part of the model in the same folder.
_MODEL_FILES = (
    *_WEIGHTS,
    *("config.json", "generation_config.json", "mlm_collator.json", RECORD, "loss.png"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "chat_template.jinja"),
    *(f"{kind}_results.json" for kind in ("train", "eval", "all")),
)


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    writes: bool  # whether this rank is the one that looks after the folder

    @property
    def partial(self) -> Path:
        return self.path / _PARTIAL

    def holds_model(self) -> bool:
        return any([*self.path.glob("*.safetensors"), *self.path.glob("pytorch_model*.bin")])

    def add_folder(self, written: Path) -> None:
        durable.move(written, self.path / f"{_READY}-{written.name}")
        self.settle()

    def holds_foreign_adapter(self) -> bool:
        return (self.path / ADAPTER).exists() and not (self.path / ADAPTER / RECORD).exists()

    def replace_model(self, written: Path) -> None:
        durable.move(written, self.path / _READY)
        self.settle()

    def settle(self) -> None:
        """Put in place whatever is ready, which may be what a killed run left."""
        for ready in self.path.glob(f"{_READY}-*"):
            target = self.path / ready.name.removeprefix(f"{_READY}-")
            durable.remove(target)
            ready.rename(target)
        if (ready := self.path / _READY).exists():
            # After a kill, some of the new files may be in place already.
            new = Record.read(ready if (ready / RECORD).exists() else self.path).files or {}
            found = [path for pattern in _MODEL_FILES for path in self.path.glob(pattern)]
            old = [path for path in found if path.name not in {*new, RECORD}]
            durable.replace_files(self.path, ready, old, last="config.json")
        durable.sweep(self.path)

    def rotate(self, run: str | None, limit: int | None, best: str | None) -> None:
        """Keep a run's last checkpoints, among which its best one counts."""
        own = [each.path for each in checkpoints(self.path) if each.record.run == run]
        protected = {*own[:1], *(path for path in own if best and path.name == Path(best).name)}
        others = [path for path in own if path not in protected]
        if limit is not None and limit > 0:
            for path in others[max(limit - len(protected), 0) :]:
                durable.remove(path)

    def remove_others_work(self, run: str | None) -> None:
        adapter = [] if self.holds_foreign_adapter() else [Checkpoint.at(self.path / ADAPTER)]
        for saved in (*checkpoints(self.path), *adapter):
            if saved.record.run != run:
                durable.remove(saved.path)


@contextmanager
def claim(args: TrainingArguments) -> Iterator[OutputFolder]:
    """Hold the output folder: one for all machines if they share it, or else one on each."""
    path = Path(args.output_dir)
    with ExitStack() as held:

        def hold() -> str:
            held.enter_context(_held(path))
            (path / _PARTIAL / (sign := uuid.uuid4().hex)).touch()
            return sign

        (sign,) = ranks.run_on(args.process_index == 0, hold)
        on_another_machine = args.local_process_index == 0 and args.process_index > 0
        apart = ranks.run_on(on_another_machine, lambda: not (path / _PARTIAL / sign).exists())
        if any(apart) and not all(apart):
            raise ValueError(f"Only some machines share {path}. Share it among all, or among none.")
        if any(apart) and (name := launch.sharding(args)):
            raise ValueError(f"{name} needs an --output_dir that all machines share.")
        args.save_on_each_node = any(apart)
        ranks.run_on(on_another_machine and any(apart), hold)
        yield OutputFolder(path, args.should_save)


@contextmanager
def _held(path: Path) -> Iterator[None]:
    existed = path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout:
        raise ValueError(
            f"Another run is writing to {path}. Wait for it, or choose another --output_dir."
        ) from None
    try:
        with lock:
            try:
                shutil.rmtree(path / _PARTIAL, ignore_errors=True)
                (path / _PARTIAL).mkdir()
                OutputFolder(path, writes=True).settle()
                yield
            finally:
                shutil.rmtree(path / _PARTIAL, ignore_errors=True)
                with suppress(OSError):
                    (path / _LOCK).unlink()
    finally:
        if not existed:
            with suppress(OSError):  # it holds something
                path.rmdir()
