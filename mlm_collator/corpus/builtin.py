"""A corpus that needs no download: the prose in the documentation that ships with Python."""

from __future__ import annotations

import ast
import re
import sysconfig
import warnings
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def paragraphs() -> list[str]:
    """Each distinct paragraph once. Documents are mixed, so that any part is a fair sample."""
    return list(_paragraphs())


@cache  # as parsing the library takes seconds
def _paragraphs() -> tuple[str, ...]:
    documents = sorted(_documents(), key=lambda text: zlib.crc32(text.encode(errors="replace")))
    blocks = (block for document in documents for block in re.split(r"\n\s*\n", document))
    return tuple(dict.fromkeys(filter(_is_prose, (" ".join(block.split()) for block in blocks))))


def _documents() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from topics.values()
    library = Path(sysconfig.get_path("stdlib"))
    for top in sorted(path for path in library.iterdir() if path.name not in _NOT_PROSE):
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            if path.suffix == ".py" and _NOT_PROSE.isdisjoint(path.relative_to(library).parts):
                yield from _docstrings(path)


def _docstrings(path: Path) -> Iterator[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the escapes in old modules
        tree = ast.parse(path.read_bytes())
    nodes = (node for node in ast.walk(tree) if isinstance(node, _DOCUMENTED))
    return filter(None, map(ast.get_docstring, nodes))


def _is_prose(text: str) -> bool:
    letters = sum(character.isalpha() or character == " " for character in text)
    return (
        text.count(" ") >= 3
        and letters > 0.85 * len(text)
        and text.isprintable()
        and ">>>" not in text
    )
