"""Keeps the first release's module paths importable, for its programs and installed scripts."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_PATHS = {
    f"{__package__}.{old}": f"{__package__}.{new}"
    for old, new in {
        "arrow": "batches.arrow",
        "collator": "collators.mlm",
        "inspection.command": "commands.inspect",
        "labml": "collators.labml",
        "options": "collators.options",
        "packing": "batches.packing",
        "pretrain.builtin": "corpus.builtin",
        "pretrain.initialisation": "scratch.locality",
    }.items()
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _NEW_PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_NEW_PATHS[module.__name__])
