"""Where the weights lie that the start sets, in the architectures that it knows."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

WITH_POSITIONS, ROTARY = ("bert", "roberta", "xlm-roberta"), ("modernbert",)
_HEADS = {"cls.predictions.transform": "LayerNorm", "lm_head": "layer_norm", "head": "norm"}


class Attention(NamedTuple):
    """Views of one layer's weights, by head. Each is (heads, head size, width)."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor  # transposed


def is_known(model: Any) -> bool:
    """Code from a repository may give a known name to another model."""
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    modules = [model.base_model] if model_type in (*WITH_POSITIONS, *ROTARY) else []
    return any(type(each).__module__.startswith("transformers.models.") for each in modules)


def attentions(model: Any) -> list[Attention]:
    config, encoder, found = model.config, model.base_model, []
    if config.model_type in ROTARY:
        for layer in encoder.layers:
            found.append((*layer.attn.Wqkv.weight.chunk(3), layer.attn.Wo.weight.T))
    else:
        for layer in encoder.encoder.layer:
            own, output = layer.attention.self, layer.attention.output.dense
            found.append((own.query.weight, own.key.weight, own.value.weight, output.weight.T))
    heads = config.num_attention_heads
    return [Attention(*(each.unflatten(0, (heads, -1)) for each in layer)) for layer in found]


def head(model: Any) -> tuple[Tensor, Tensor]:
    """Between the encoder and the output layer: a linear layer's matrix, and a norm's gain."""
    modules = dict(model.named_modules())
    for name, norm in _HEADS.items():
        if name in modules:
            return modules[name].dense.weight, getattr(modules[name], norm).weight
    raise ValueError(f"{type(model).__name__} has no masked-LM head. Use its masked-LM class.")


def offset_of(head: int) -> int:
    """The neighbour that a head starts out looking at: -1, +1, -2, +2, ..."""
    return (head // 2 + 1) * (1 if head % 2 else -1)
