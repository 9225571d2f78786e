"""Starting weights with which a small BERT uses context from its first steps.

From the usual random weights it sits at the token-frequency loss for thousands of steps: attention
starts out uniform, so no position has a reason to tell its neighbours from the rest. Here each head
starts out looking at one nearby position, and passing on what it sees. The result is a plain BERT.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_PAIRS = 16  # of a cosine and a sine, in the first dimensions of the position embeddings
_AMPLITUDE = 0.04
_GAIN = 1.4  # of queries and keys. At 0.7 attention is too diffuse, and the plateau is back.
_VALUE_GAIN = 0.8  # of values and their output. Usually 0.2, which leaves little of a neighbour.


@torch.no_grad()
def start_locally(model: Any, log_frequencies: Tensor) -> None:
    """Start the output at the frequencies and, in BERT and RoBERTa, attention at the neighbours."""
    bias = getattr(model.get_output_embeddings(), "bias", None)
    if bias is not None:
        bias[: len(log_frequencies)] = log_frequencies

    config, encoder = model.config, model.base_model
    if config.model_type not in ("bert", "roberta", "xlm-roberta"):
        return
    head_size = config.hidden_size // config.num_attention_heads
    pairs = min(_PAIRS, head_size // 2)
    # Evenly spaced frequencies would make some distant positions look alike.
    frequencies = 0.1 + 2.5 * torch.linspace(0, 1, pairs) ** 1.25

    positions = encoder.embeddings.position_embeddings.weight.zero_()
    angles = torch.arange(len(positions))[:, None] * frequencies
    positions[:, : 2 * pairs] = _AMPLITUDE * torch.stack([angles.cos(), angles.sin()], 2).flatten(1)
    encoder.embeddings.token_type_embeddings.weight.zero_()

    for layer in encoder.encoder.layer:
        for projection in (layer.attention.self.value, layer.attention.output.dense):
            torch.nn.init.normal_(projection.weight, std=_VALUE_GAIN / config.hidden_size**0.5)
        for head in range(config.num_attention_heads):
            offset = (head // 2 + 1) * (1 if head % 2 else -1)  # -1, +1, -2, +2, ...
            rows = slice(head * head_size, head * head_size + 2 * pairs)
            for projection, shift in (
                (layer.attention.self.key, 0),
                (layer.attention.self.query, offset),
            ):
                projection.weight[rows] = 0
                projection.weight[rows, : 2 * pairs] = _GAIN * _rotation(shift * frequencies)


def _rotation(angles: Tensor) -> Tensor:
    """Turns each (cosine, sine) pair by its angle, which moves a position embedding along."""
    cos, sin = angles.cos(), angles.sin()
    return torch.block_diag(*torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2))
