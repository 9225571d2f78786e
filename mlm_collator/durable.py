"""Changes to a folder that a kill, at any moment, leaves either done or not begun."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_TRASH, _OLD, _POINTER, _LINK = ".removed-", ".replaced", ".current", ".link"


def move(source: Path, target: Path) -> None:
    """Rename a folder once its content is on the disk, so that it outlives a power cut too."""
    for path in filter(Path.is_file, source.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    source.rename(target)


def remove(folder: Path) -> None:
    """Remove a folder, if it is there, without ever leaving a part of it under its name."""
    trash = folder.with_name(_TRASH + folder.name)
    shutil.rmtree(trash, ignore_errors=True)
    with suppress(FileNotFoundError):
        folder.rename(trash)
    shutil.rmtree(trash, ignore_errors=True)


def replace_files(folder: Path, new: Path, old: Iterable[Path], last: str) -> None:
    """Put the files of `new`, a subfolder of `folder`, in place of the `old` ones, all at once.

    No call renames several files. So each name first becomes a link that leads, through one
    pointer, to its old file. One rename turns the pointer, and then the new files replace the
    links. A file system without links gets the next best: the file `last` is absent meanwhile.
    Calling this again finishes what a kill cut short.
    """
    pointer = folder / _POINTER
    if not (pointer.is_symlink() and pointer.readlink().name == new.name):
        names = {path.name for path in (*old, *new.iterdir())}
        try:
            _link_through_pointer(folder, names)
            _link(pointer, new.name)
        except OSError:
            for name in sorted(names, key=last.__ne__):
                (folder / name).unlink(missing_ok=True)
    for file in sorted(new.iterdir(), key=lambda path: path.name == last):
        file.replace(folder / file.name)
    for path in folder.iterdir():
        if path.is_symlink() and path.readlink().parent.name == _POINTER:
            path.unlink()
    new.rmdir()
    sweep(folder)


def _link_through_pointer(folder: Path, names: set[str]) -> None:
    (folder / _OLD).mkdir(exist_ok=True)
    _link(folder / _POINTER, _OLD)
    for name in names:
        kept = folder / _OLD / name
        if (folder / name).exists() and not kept.exists():
            kept.hardlink_to((folder / name).resolve())
        _link(folder / name, f"{_POINTER}/{name}")


def _link(path: Path, target: str) -> None:
    link = path.with_name(_LINK)
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    link.replace(path)


def sweep(folder: Path) -> None:
    """Remove what the functions above leave behind when they are killed after their work."""
    for name in (_POINTER, _LINK):
        (folder / name).unlink(missing_ok=True)
    for path in (folder / _OLD, *folder.glob(f"{_TRASH}*")):
        shutil.rmtree(path, ignore_errors=True)
