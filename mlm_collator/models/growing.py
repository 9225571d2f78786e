"""Embeddings for tokens that were added to a pretrained model's tokenizer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .probing import forked_generators

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def pieces_of(term: str, tokenizer: PreTrainedTokenizerBase, *, spaced: bool = True) -> list[int]:
    """The ids of a term in running text. With `spaced=False`, where no space comes before it."""
    return tokenizer(" " * spaced + term, add_special_tokens=False, verbose=False)["input_ids"]


@torch.no_grad()
def grow(
    model: Any, tokenizer: PreTrainedTokenizerBase, original: PreTrainedTokenizerBase | None
) -> list[int]:
    """Give each id that `original` lacks the mean of the pieces that its token had. Returns them.

    With no `original` to spell them, they start at the mean of all tokens. Nothing is random, so
    that loading an adapter again rebuilds the model that it was trained on.
    """
    known = model.config.vocab_size if original is None else len(original)
    added = list(range(known, len(tokenizer)))
    if len(tokenizer) > model.config.vocab_size:  # else there are spare rows, as in ModernBERT
        _resize(model, len(tokenizer))
    tables = _tables(model)
    for index, token in zip(added, tokenizer.convert_ids_to_tokens(added), strict=True):
        pieces = None if original is None else pieces_of(token, original)
        for table in tables:
            table[index] = (table[pieces] if pieces else table[:known]).mean(0)
    return added


def _resize(model: Any, size: int) -> None:
    before = model.config.vocab_size
    with forked_generators(model.device):
        model.resize_token_embeddings(size, mean_resizing=False)
    # ESM keeps its output's bias beside the layer, where that call does not look.
    for head in _heads(model):
        if len(head.bias) == before:
            head.bias = nn.Parameter(nn.functional.pad(head.bias, (0, size - before)))


def _heads(model: Any) -> list[Any]:
    """The modules that hold the output layer, and a bias of their own."""
    layer = model.get_output_embeddings()
    holders = [module for module in model.modules() if layer in module.children()]
    return [each for each in holders if isinstance(getattr(each, "bias", None), Tensor)]


def _tables(model: Any) -> set[Tensor]:
    """The weights that have a row for each id."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    found = [weight for layer in filter(None, layers) for weight in layer.parameters()]
    found += [head.bias for head in _heads(model)]
    return {weight for weight in found if len(weight) == model.config.vocab_size}
