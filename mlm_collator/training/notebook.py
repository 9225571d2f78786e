"""Keeps the progress table of Jupyter and Colab narrow. Only a notebook imports this."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from transformers.utils.notebook import NotebookProgressCallback

_BREAKDOWNS = ("_masked_", "_random_", "_kept_")
_HEADLINES = ("_accuracy", "_perplexity")


class NarrowProgressCallback(NotebookProgressCallback):
    """Of the metrics that `MLMTrainer` adds, shows the overall accuracy and perplexity alone."""

    def __init__(self, added_metrics: Container[str]) -> None:
        super().__init__()
        self._added_metrics = added_metrics

    def on_evaluate(self, *args: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        shown = {name: value for name, value in metrics.items() if self._is_shown(name)}
        super().on_evaluate(*args, metrics=shown, **kwargs)

    def _is_shown(self, name: str) -> bool:
        if name not in self._added_metrics:
            return True
        return name.endswith(_HEADLINES) and not any(part in name for part in _BREAKDOWNS)
