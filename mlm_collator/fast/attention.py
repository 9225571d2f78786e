"""Variable-length attention kernels: each sequence of an unpadded row attends only to itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..ragged import Array, Ragged
from .batch_layout import bucket, from_host


class AttentionOptions(NamedTuple):
    scale: float | None
    dropout: float
    half_window: int | None  # how far a token sees to either side, under a sliding window


class Group(NamedTuple):
    """Neighbouring sequences that attend in one call, padded to `width` if they differ."""

    tokens: int
    width: int
    padded: Tensor | None = None  # (sequences, width) indices among the group's tokens
    real: Tensor | None = None  # (sequences, width)
    unpadded: Tensor | None = None  # (tokens,) indices into `padded`


class Sequences:
    """The sequences of a flat row, longest first, and the kernel that attends within them."""

    def __init__(self, sizes: Array, device: torch.device, kernel: Kernel) -> None:
        self.sizes, self.device, self.kernel = sizes, device, kernel
        self.longest = int(sizes.max())
        # For compiled graphs, which would be traced anew for each number of sequences or length:
        self.host_sizes = torch.from_numpy(np.pad(sizes, (0, bucket(len(sizes)) - len(sizes))))
        self.length_limit = 1 << (self.longest - 1).bit_length()
        self.cu_seqlens = from_host(Ragged.of_sizes(sizes).bounds.astype(np.int32), device)

    @cached_property
    def groups(self) -> list[Group]:
        # A call costs a CPU little. An accelerator would rather pad by a third than launch again.
        return list(grouped(self.sizes, 1 if self.device.type == "cpu" else 3 / 4, self.device))


# Queries, keys and values of shape (tokens, heads, head size) -> an output of that shape.
Kernel = Callable[[Tensor, Tensor, Tensor, Sequences, AttentionOptions], Tensor]


def grouped(sizes: Array, fill: float, device: torch.device) -> Iterator[Group]:
    """Split the descending `sizes` into groups, in which each is at least `fill` of the first."""
    while len(sizes):
        width = int(sizes[0])
        members, sizes = np.split(sizes, [np.count_nonzero(sizes >= fill * width)])
        if members[-1] == width:
            yield Group(width * len(members), width)
            continue
        real = np.arange(width) < members[:, None]
        padded = (Ragged.of_sizes(members).starts[:, None] + np.arange(width)) * real
        indices = (from_host(each, device) for each in (padded, real, np.flatnonzero(real)))
        yield Group(int(members.sum()), width, *indices)


def grouped_sdpa(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, settings: AttentionOptions
) -> Tensor:
    """Call `scaled_dot_product_attention` once for each group of sequences of similar length."""
    sizes = [group.tokens for group in sequences.groups]
    parts = zip(query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
    return torch.cat(
        [
            _attend(part, group, settings)
            for part, group in zip(parts, sequences.groups, strict=True)
        ]
    )


def math_sdpa(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, settings: AttentionOptions
) -> Tensor:
    """`grouped_sdpa` with no fused kernel, so that it has a second derivative, as eager does."""
    with sdpa_kernel(SDPBackend.MATH):
        return grouped_sdpa(query, key, value, sequences, settings)


def _attend(flat: tuple[Tensor, ...], group: Group, settings: AttentionOptions) -> Tensor:
    if group.padded is None:
        query, key, value = (each.unflatten(0, (-1, group.width)).transpose(1, 2) for each in flat)
    else:
        query, key, value = (each[group.padded].transpose(1, 2) for each in flat)
    allowed = None if group.real is None else group.real[:, None, None, :]
    if settings.half_window is not None and settings.half_window < group.width - 1:
        near = torch.ones(group.width, group.width, dtype=torch.bool, device=query.device)
        near = near.triu_(-settings.half_window).tril_(settings.half_window)
        allowed = near if allowed is None else near & (allowed | ~allowed.mT)  # padding sees all
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        allowed,
        settings.dropout,
        scale=settings.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    output = output.transpose(1, 2).flatten(0, 1)
    return output if group.unpadded is None else output[group.unpadded]


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, settings: AttentionOptions
) -> Tensor:
    """Call torch's `varlen_attn`, which takes the whole row at once on a GPU, with no dropout."""
    from torch.nn.attention.varlen import varlen_attn  # only recent releases have it

    half_window, dtype = (
        -1 if settings.half_window is None else settings.half_window,
        computing_dtype(value),
    )
    query, key, value = (each.to(dtype).contiguous() for each in (query, key, value))
    bounds, limit = sequences.cu_seqlens, sequences.length_limit
    options: dict[str, Any] = {"scale": settings.scale, "window_size": (half_window, half_window)}
    return cast(Tensor, varlen_attn(query, key, value, bounds, bounds, limit, limit, **options))


def computing_dtype(values: Tensor) -> torch.dtype:
    kind = values.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else values.dtype


def has_varlen_attention(device: torch.device) -> bool:
    return device.type == "cuda"
