"""Writes reference.md from the docstrings: `python docs/write_reference.py`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mlm_collator

METHODS = {
    "MLMCollator": (
        "__call__", "pad", "mask", "torch_mask_tokens", "from_ids", "fixed", "per_epoch",
        "set_epoch", "save_pretrained", "push_to_hub", "from_pretrained",
    ),
    "SpanCorruptionCollator": ("raw_length",),
}  # fmt: skip
OPENING = "# API reference\n\nMade from the docstrings by `python docs/write_reference.py`.\n"
OPENING += "Python's `help` also shows an example of each name.\n"


def entries() -> Iterator[tuple[str, Callable[..., Any]]]:
    for name in mlm_collator.__all__:
        yield name, (value := getattr(mlm_collator, name))
        yield from ((f"{name}.{each}", getattr(value, each)) for each in METHODS.get(name, ()))


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    hidden = ("self", "_lineage", "tf_experimental_compile")
    found = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name not in hidden]


def described_arguments(function: Callable[..., Any]) -> dict[str, str]:
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(function) or "", re.M)
    items = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section[1] if section else "", re.M)
    return {name: " ".join(text.split()) for name, text in items}


def _section(name: str, function: Callable[..., Any]) -> Iterator[str]:
    yield f"{'###' if '.' in name else '##'} `{name}`"
    arguments = described_arguments(function)
    for block in (inspect.getdoc(function) or "").split("\n\n"):
        if block.startswith("Args:"):
            rows = [
                f"| {_spelled(each)} | {arguments[each.name]} |" for each in parameters(function)
            ]
            if name in ("DiffusionCollator", "SpanCorruptionCollator"):
                shared = "\n".join(_section("MLMCollator", mlm_collator.MLMCollator))
                same = ", ".join(row.split(" | ")[0][2:] for row in rows if row in shared)
                rows = [row for row in rows if row not in shared]
                rows.append(f"| {same} | As for `MLMCollator`. |")
            yield "\n".join(["| argument | meaning |", "|---|---|", *rows])
        elif block.startswith("Returns:"):
            yield "**Returns:** " + " ".join(block.split()[1:])
        elif not block.startswith(">>>"):
            yield block


def _spelled(parameter: inspect.Parameter) -> str:
    by_name = " (by name)" if parameter.kind is parameter.KEYWORD_ONLY else ""
    return f"`{parameter}`{by_name}"


def page() -> str:
    return "\n".join([OPENING, *(f"{part}\n" for entry in entries() for part in _section(*entry))])


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), encoding="utf-8")
