"""The position ids that a model would give a sequence that stood alone."""

from __future__ import annotations

from torch import Tensor, nn


def padding_index(model: nn.Module) -> int | None:
    """RoBERTa and its kin count positions from this id + 1. None for models that count from 0."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "embeddings" and not isinstance(module, nn.Embedding):
            return getattr(module, "padding_idx", None)
    return None


def first_position(model: nn.Module) -> int:
    index = padding_index(model)
    return 0 if index is None else index + 1


def position_limit(model: nn.Module) -> int | None:
    """The longest row that the model takes, if it states one."""
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    return positions and positions - first_position(model)


def own_positions(ids: Tensor, ranks: Tensor, padding_index: int | None) -> Tensor:
    """`ranks` count from 0 in each sequence. RoBERTa skips its padding id, even amid the text."""
    if padding_index is None:
        return ranks
    counted = (ids != padding_index).long()
    counts = counted.cumsum(1)
    earlier_sequences = ((counts - counted) * (ranks == 0)).cummax(1).values
    return (counts - earlier_sequences) * counted + padding_index
