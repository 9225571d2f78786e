"""Every private or undocumented name of transformers, Accelerate and `datasets` that we use.

Each says why no public hook will do, and has a test that fails when it moves.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import datasets


def row_mapping(dataset: datasets.Dataset) -> datasets.table.Table | None:
    """The table rows that a shuffled or filtered dataset shows. `flatten_indices` would copy."""
    return dataset._indices
