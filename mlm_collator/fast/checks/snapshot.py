"""A quick test that a model is as it was, which spares most steps the walk in `changes.py`."""

from __future__ import annotations

from typing import Any

from torch import nn

from ... import compat
from .changes import model_functions, modules_of


class ModelSnapshot:
    """Copies of every table that `Findings` reads. It keeps the model's parts alive.

    Python compares the entries of two dicts by identity first, and all in C.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = modules_of(model)
        self._classes = list({type(module) for module in self._modules})
        config = getattr(model, "config", None)
        configs = [each for each in (config, getattr(config, "text_config", None)) if each]
        self._tables: list[dict[Any, Any]] = [
            *(vars(each) for each in (*self._modules, *configs) if hasattr(each, "__dict__")),
            *(table for module in self._modules for table in compat.tables(module)),
            *compat.global_hooks(),
        ]
        self._copies = [dict(table) for table in self._tables]
        self._code = self._current_code()

    def _current_code(self) -> list[object]:
        forwards = (each.forward for each in self._classes)
        return [*map(type, self._modules), *forwards, *model_functions(self._modules[0])]

    def holds(self) -> bool:
        try:
            return self._tables == self._copies and self._current_code() == self._code
        except (RuntimeError, ValueError):  # a tensor or an array was replaced
            return False
