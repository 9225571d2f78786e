"""Finds a model's table of token embeddings."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import nn


def input_embeddings(model: Any) -> nn.Module | None:
    """A model with its own code may not say which they are. Then their size tells."""
    with suppress(NotImplementedError, AttributeError):
        return model.get_input_embeddings()
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    if size is None:
        return None
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding)]
    fitting = [table for table in tables if table.num_embeddings == size]
    return fitting[0] if len(fitting) == 1 else None


def known_ids(model: Any) -> int | None:
    """How many ids the model has an embedding for, if that can be told."""
    stated = getattr(getattr(model, "config", None), "vocab_size", None)
    return getattr(input_embeddings(model), "num_embeddings", stated)
