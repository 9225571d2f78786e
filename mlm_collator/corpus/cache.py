"""A cache that is keyed by content, and whose entries are written atomically."""

from __future__ import annotations

import errno
import hashlib
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import datasets
from filelock import FileLock

from ..atomic import move, remove
from .sources import Source

_FORMAT = 5  # raise it when the same key would be given other content
_CLOCK_TICK = 2 * 10**9  # nanoseconds within which a file system may give two edits one time
_GLIMPSE = 2**16
_CANNOT_WRITE = (errno.EROFS, errno.EACCES, errno.ENOSPC, errno.EDQUOT)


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

    def holds(self, file: Path) -> bool:
        """Whether a file is one of the cache's, or a download in the folder around it."""
        root, path = self.folder.parent.resolve(), file.resolve()
        if root not in path.parent.parents:
            return False
        top = path.relative_to(root).parts[0]
        return top == self.folder.name or top.startswith("models--")

    def entry(self, kind: str, key: object, build: Callable[[Path], object]) -> Path:
        """The folder for `key`. If there is none, one process builds it while the others wait."""
        entry = self.folder / f"{kind}-{digest(_FORMAT, key)}"
        stale = self.refresh and entry not in self._built
        if entry.exists() and not stale:
            return entry
        try:
            self._build(entry, build, replaces=stale)
        except OSError as error:
            if error.errno not in _CANNOT_WRITE or not self._is_about_the_cache(error):
                raise
            raise OSError(
                f"Cannot write to the cache in {self.folder} ({error.strerror}). Make room or "
                "allow writing there, or choose another --cache_dir."
            ) from error
        self._built.add(entry)
        return entry

    def _build(self, entry: Path, build: Callable[[Path], object], *, replaces: bool) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if replaces or not entry.exists():
                partial = entry.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    build(partial)
                    remove(entry, trash=entry.with_suffix(".removed"))
                    move(partial, entry)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)

    def _is_about_the_cache(self, error: OSError) -> bool:
        """And not about a file of the corpus that may not be read."""
        if error.filename is None:
            return True
        path = Path(error.filename)
        return path.is_relative_to(self.folder) or self.folder.is_relative_to(path)

    def identity(self, source: Source) -> str:
        """A digest of a source's records. Checkpoints store it."""
        return digest(source.description, self.content(source.paths))

    def content(self, paths: Sequence[Path]) -> str:
        """A digest of these files' bytes. Those that have not been touched are not read again."""
        stats = [path.stat() for path in paths]
        if not stats or any(time.time_ns() - s.st_ctime_ns < _CLOCK_TICK for s in stats):
            return _content(paths)
        stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
        key = [str(path.resolve()) for path in paths], stamps
        try:
            entry = self.entry("digest", key, lambda to: (to / "of").write_text(_content(paths)))
        except OSError:  # a cache that is read-only may still hold all that is needed
            return _content(paths)
        return (entry / "of").read_text()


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
    """A digest of each file's size and opening, for a stream that is too large to read ahead."""
    openings = []
    for path in source.paths:
        with path.open("rb") as file:
            openings.append((path.stat().st_size, hashlib.sha256(file.read(_GLIMPSE)).hexdigest()))
    return digest(source.description, openings)
