"""Atomic changes to a folder: a kill at any moment leaves each either done or not begun."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_OLD, _POINTER, _LINK = "replaced", "current", "link"


def move(source: Path, target: Path) -> None:
    """Rename a folder once its content is on the disk, so that it outlives a power cut too."""
    for path in filter(Path.is_file, source.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    source.rename(target)


def remove(path: Path, trash: Path) -> None:
    """Remove a folder, if it is there, without ever leaving a part of it under its name.

    `trash` is a folder of the caller's own on the same file system. It is gone afterwards.
    """
    shutil.rmtree(trash, ignore_errors=True)
    trash.mkdir(exist_ok=True)
    with suppress(FileNotFoundError):
        path.rename(trash / path.name)
    shutil.rmtree(trash, ignore_errors=True)


def replace_files(folder: Path, new: Path, old: Iterable[str], last: str) -> None:
    """Put the files of `new` into `folder` and delete those named `old`, all at once.

    No call renames several files. So each name first becomes a link that leads, through one
    pointer, to its old file. One rename turns the pointer, and then the new files replace the
    links. A file system without links gets the next best: the file `last` is absent meanwhile.
    Calling this again finishes what a kill cut short.

    `new` lies in a subfolder of `folder` that is the caller's own. The pointer goes there too.
    """
    pointer = new.with_name(_POINTER)
    via = pointer.relative_to(folder)
    is_turned = pointer.is_symlink() and pointer.readlink().name == new.name
    if not is_turned:
        names = {*old, *(path.name for path in new.iterdir())}
        try:
            new.with_name(_OLD).mkdir(exist_ok=True)
            _link(pointer, Path(_OLD), new.parent)
            for name in names:
                kept = new.with_name(_OLD) / name
                if (folder / name).exists() and not kept.exists():
                    kept.hardlink_to((folder / name).resolve())
                _link(folder / name, via / name, new.parent)
            _link(pointer, Path(new.name), new.parent)
        except OSError:  # there are no links
            for name in sorted(names, key=lambda name: name != last):
                (folder / name).unlink(missing_ok=True)
    for file in sorted(new.iterdir(), key=lambda path: path.name == last):
        file.replace(folder / file.name)
    for path in folder.iterdir():
        if path.is_symlink() and path.readlink().parent == via:
            path.unlink()
    new.rmdir()
    pointer.unlink(missing_ok=True)
    shutil.rmtree(new.with_name(_OLD), ignore_errors=True)


def _link(path: Path, target: Path, workspace: Path) -> None:
    link = workspace / _LINK
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    link.replace(path)
