"""Replacing a folder's files, stopped before each of its system calls in turn."""

import os
from itertools import count

import pytest

from mlm_collator.atomic import replace_files

OLD = {"config": "old", "weights": "old", "stale": "old"}
NEW = {"config": "new", "weights": "new", "added": "new"}
NEW_FOLDER = ".workspace/new"


class Killed(BaseException):
    pass


def visible(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*") if path.exists()}


def replace(folder):
    replace_files(folder, folder / NEW_FOLDER, ["stale"], last="config")


def states(tmp_path, monkeypatch):
    """What a reader finds after a kill at each moment. A second call must then finish the work."""
    for moment in count():
        folder = tmp_path / str(moment)
        for place, files in ((folder, OLD), (folder / NEW_FOLDER, NEW)):
            place.mkdir(parents=True)
            for name, text in files.items():
                (place / name).write_text(text)
        calls = count()

        def dying(call, moment=moment, calls=calls):
            def wrapped(*args, **kwargs):
                if next(calls) == moment:
                    raise Killed
                return call(*args, **kwargs)

            return wrapped

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink", "symlink_to", "hardlink_to", "rmdir"):
                patch.setattr(type(folder), name, dying(getattr(type(folder), name)))
            try:
                replace(folder)
            except Killed:
                pass
            else:
                assert sorted(os.listdir(folder)) == [".workspace", *sorted(NEW)]
                assert not os.listdir(folder / ".workspace")
                return
        yield visible(folder)
        if (folder / NEW_FOLDER).exists():
            replace(folder)
        assert visible(folder) == NEW
        assert not any(path.is_symlink() for path in folder.glob("[!.]*"))


def test_a_reader_finds_all_the_old_files_or_all_the_new(tmp_path, monkeypatch):
    assert {[OLD, NEW].index(state) for state in states(tmp_path, monkeypatch)} == {0, 1}


@pytest.mark.parametrize("lacking", ["symlink_to", "hardlink_to"])
def test_without_links_the_last_file_is_absent_from_any_mix(tmp_path, monkeypatch, lacking):
    def refuse(*args):
        raise PermissionError

    monkeypatch.setattr(type(tmp_path), lacking, refuse)
    found = list(states(tmp_path, monkeypatch))
    assert len(found) > 6
    assert all(state in (OLD, NEW) for state in found if "config" in state)
