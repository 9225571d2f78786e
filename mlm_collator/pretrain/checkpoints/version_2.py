"""Records of format 2. They know their command only by one digest, of its flags and its paths."""

from __future__ import annotations

from typing import Any

from ...corpus.cache import digest

COMMAND = "the command"  # where a migrated record keeps that digest, in `contents`


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    kept = {key: stored[key] for key in ("run", "serial", "settings", "before", "counts", "muon")}
    return kept | {
        "format_version": 2,
        "data_version": 1 if stored["first_rows"] else 2,
        "contents": {COMMAND: stored["command"]},
        "files": stored["files"],
    }


def flags_of(
    contents: dict[str, str], settings: dict[str, Any], flags: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """For its record: this command's `flags`, with one more if the stored command was another."""
    # --recipe is gone, so no command can repeat it.
    dropped = {name: value for name, value in settings.items() if name == "recipe"}
    is_same = contents[COMMAND] == command_digest(dict(sorted((flags | dropped).items())), given)
    return flags if is_same else flags | contents


def command_digest(settings: dict[str, Any], given: dict[str, Any]) -> str:
    paths = [given.get(name) for name in ("dataset_name", "train_file", "validation_file")]
    return digest(settings, paths)


def has_same_validation(
    contents: dict[str, str], settings: dict[str, Any], given: dict[str, Any]
) -> bool | None:
    """None if the digest cannot tell: a dropped validation file looks like a moved corpus."""
    if contents[COMMAND] == command_digest(settings, given):
        return True
    was_added = contents[COMMAND] == command_digest(settings, given | {"validation_file": None})
    return False if was_added else None
