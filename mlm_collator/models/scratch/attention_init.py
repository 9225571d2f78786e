"""Initialise attention so that each head attends to one nearby position.

From the usual random weights a small BERT stays at the unigram loss for thousands of steps:
attention starts out uniform, so no position has a reason to tell its neighbours from the rest. Here
each head starts at one offset, and passes on what it sees. The result is a plain model.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

_PAIRS = 16  # of a cosine and a sine, in the first dimensions of the position embeddings
_AMPLITUDE = 2.0  # over the standard deviation of the token embeddings
_GAIN = 1.4  # of queries and keys. At 0.7 attention is too diffuse, and the plateau is back.
_VALUE_GAIN = 0.8  # of values and their output. Usually 0.2, which leaves little of a neighbour.
_CONSTANTS = 8  # the dimensions that a rotary model's tokens all share
_ROTARY_GAIN = 1.5
_SLOWEST = 0.08  # radians a position. A slower rotation cannot tell neighbours apart.


@torch.no_grad()
def start_locally(model: Any, log_frequencies: Tensor) -> None:
    """Initialise the output bias to the log frequencies and, if possible, local attention."""
    start_at_frequencies(model, log_frequencies)
    if model.config.model_type in WITH_POSITIONS:
        look_at_neighbours(model, scale=0.02)


def start_at_frequencies(model: Any, log_frequencies: Tensor) -> None:
    layer = model.get_output_embeddings()
    bias = getattr(layer, "bias", None)
    if bias is None:  # ESM's head has the bias, and not its output layer
        heads = (each for each in model.modules() if layer in each.children())
        bias = getattr(next(heads, None), "bias", None)
    if bias is not None:
        bias[: len(log_frequencies)] = log_frequencies


def reserved_dimensions(model: Any) -> int:
    """How many of the embeddings' first dimensions serve attention to find its neighbours."""
    config = model.config
    if config.model_type in ROTARY:
        return min(_CONSTANTS, config.hidden_size // 4 * 2)
    return 2 * min(_PAIRS, config.hidden_size // config.num_attention_heads // 2)


def look_at_neighbours(model: Any, scale: float) -> None:
    """Point each head at its offset. `scale` is the standard deviation of the embeddings."""
    if model.config.model_type in ROTARY:
        _by_rotation(model, scale)
    else:
        _by_positions(model, scale)
    for layer in attentions(model):
        for matrix in (layer.value.flatten(0, 1), layer.output.flatten(0, 1).T):
            matrix.normal_(std=_VALUE_GAIN / model.config.hidden_size**0.5)


def _by_positions(model: Any, scale: float) -> None:
    """A key is its own position, and a query is its position moved along by the head's offset."""
    embeddings, size = model.base_model.embeddings, reserved_dimensions(model)
    # Evenly spaced frequencies would make some distant positions look alike.
    frequencies = 0.1 + 2.5 * torch.linspace(0, 1, size // 2) ** 1.25
    positions = embeddings.position_embeddings.weight.zero_()
    angles = torch.arange(len(positions))[:, None] * frequencies
    waves = torch.stack([angles.cos(), angles.sin()], 2).flatten(1)
    positions[:, :size] = _AMPLITUDE * scale * waves
    embeddings.token_type_embeddings.weight.zero_()

    for layer in attentions(model):
        for head, (query, key) in enumerate(zip(layer.query, layer.key, strict=True)):
            for matrix, shift in ((key, 0), (query, offset_of(head))):
                matrix[:size] = 0
                matrix[:size, :size] = _GAIN * _rotation(shift * frequencies)


def _rotation(angles: Tensor) -> Tensor:
    """Turns each (cosine, sine) pair by its angle, which moves a position embedding along."""
    cos, sin = angles.cos(), angles.sin()
    return torch.block_diag(*torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2))


def _by_rotation(model: Any, scale: float) -> None:
    """Queries and keys read a part that all tokens share, so only the rotation tells them apart."""
    size = reserved_dimensions(model)
    signs = torch.tensor([1.0, -1.0]).repeat(size // 2)  # which a norm's centring leaves alone
    model.get_input_embeddings().weight[:, :size] = _AMPLITUDE * scale * signs
    for number, layer in enumerate(attentions(model)):
        half = layer.query.shape[1] // 2
        frequencies = _rotary_base(model.config, number) ** -(torch.arange(half) / half)
        fast = (frequencies > _SLOWEST).nonzero()[:, 0]
        reader = _ROTARY_GAIN * (2 * half) ** 0.25 * signs / (size * _AMPLITUDE)
        for head, (query, key) in enumerate(zip(layer.query, layer.key, strict=True)):
            for matrix, shift in ((key, 0), (query, offset_of(head))):
                angles = shift * frequencies[fast, None]
                for rows, wave in ((fast, angles.cos()), (fast + half, angles.sin())):
                    matrix[rows] = 0
                    matrix[rows, :size] = (wave * reader).to(matrix)


def _rotary_base(config: Any, layer: int) -> float:
    if hasattr(config, "rope_parameters"):
        return config.rope_parameters[config.layer_types[layer]]["rope_theta"]
    is_local = layer % config.global_attn_every_n_layers and config.local_rope_theta
    return config.local_rope_theta if is_local else config.global_rope_theta  # transformers 4


WITH_POSITIONS, ROTARY = ("bert", "roberta", "xlm-roberta"), ("modernbert",)
_HEADS = {"cls.predictions.transform": "LayerNorm", "lm_head": "layer_norm", "head": "norm"}


class Attention(NamedTuple):
    """Views of one layer's weights, by head. Each is (heads, head size, width)."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor  # transposed


def is_known(model: Any) -> bool:
    """Whether this is transformers' own BERT, RoBERTa, XLM-R or ModernBERT, and no namesake."""
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in (*WITH_POSITIONS, *ROTARY):
        return False
    return type(model.base_model).__module__.startswith("transformers.models.")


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
    """The masked-LM head's dense weight and its layer norm's gain."""
    modules = dict(model.named_modules())
    for name, norm in _HEADS.items():
        if name in modules:
            return modules[name].dense.weight, getattr(modules[name], norm).weight
    raise ValueError(f"{type(model).__name__} has no masked-LM head. Use its masked-LM class.")


def offset_of(head: int) -> int:
    """The neighbour that a head starts out looking at: -1, +1, -2, +2, ..."""
    return (head // 2 + 1) * (1 if head % 2 else -1)
