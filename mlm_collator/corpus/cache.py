"""A cache that is keyed by content, and whose entries appear whole or not at all."""

from __future__ import annotations

import hashlib
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import datasets
from filelock import FileLock

from ..durable import move, remove
from .sources import Source

_FORMAT = 1  # raise it when the same key would be given other content
_CLOCK_TICK = 2 * 10**9  # nanoseconds within which a file system may give two edits one time
_GLIMPSE = 2**16


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


@dataclass
class Cache:
    folder: Path
    refresh: bool = False  # build each entry again, once
    _built: set[Path] = field(default_factory=set)

    @classmethod
    def at(cls, folder: str | None, *, refresh: bool = False) -> Cache:
        return cls(Path(folder or datasets.config.HF_DATASETS_CACHE) / "mlm_collator", refresh)

    def entry(self, kind: str, key: object, build: Callable[[Path], object]) -> Path:
        """The folder for `key`. If there is none, one process builds it while the others wait."""
        entry = self.folder / f"{kind}-{digest(_FORMAT, key)}"
        stale = self.refresh and entry not in self._built
        if entry.exists() and not stale:
            return entry
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if stale or not entry.exists():
                partial = entry.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    build(partial)
                    remove(entry)
                    move(partial, entry)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        self._built.add(entry)
        return entry

    def identity(self, source: Source) -> str:
        """A digest of a source's content. Files that have not been touched are not read again."""
        stats = [path.stat() for path in source.paths]
        if not stats or any(time.time_ns() - s.st_ctime_ns < _CLOCK_TICK for s in stats):
            return digest(source.description, _content(source.paths))
        stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
        key = [str(path.resolve()) for path in source.paths], stamps
        entry = self.entry("digest", key, lambda to: (to / "of").write_text(_content(source.paths)))
        return digest(source.description, (entry / "of").read_text())


def _content(paths: Iterable[Path]) -> str:
    digests = []
    for path in paths:
        hasher = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(2**20):
                hasher.update(block)
        digests.append(hasher.hexdigest())
    return digest(digests)


def glimpse(source: Source) -> str:
    """A digest for a stream, which is never read ahead: of each file's size and its opening."""
    openings = []
    for path in source.paths:
        with path.open("rb") as file:
            openings.append((path.stat().st_size, hashlib.sha256(file.read(_GLIMPSE)).hexdigest()))
    return digest(source.description, openings)
