"""Variable-length attention: each sequence of an unpadded row attends only to itself.

    GroupedAttention   a CPU            one call for each length, as calls are cheap there
    FlashAttention     a recent GPU     one call on the flat row
    PaddedAttention    any other case   one call on a padded batch

Each is built once for a batch, on the host, and serves every layer. Queries, keys, values and
outputs have the shape (tokens, heads, head size). The sequences lie longest first.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import compat
from ...ragged import Array, Ragged
from ..batch_layout import bucket, from_host


class AttentionOptions(NamedTuple):
    scale: float | None
    dropout: float
    half_window: int | None  # how far a token sees to either side, under a sliding window
    eager: bool = False  # use no fused kernel, so that there is a second derivative


class VarlenAttention:
    least_padding = 0.05  # with a smaller share of it, ordinary attention is as fast

    def __init__(self, sizes: Array, device: torch.device) -> None:
        self.device = device

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        raise NotImplementedError


class GroupedAttention(VarlenAttention):
    """Calls `scaled_dot_product_attention` for the sequences of each length, with no padding."""

    def __init__(self, sizes: Array, device: torch.device) -> None:
        super().__init__(sizes, device)
        lengths, counts = np.unique(sizes, return_counts=True)
        self._lengths = lengths[::-1].tolist()
        self._tokens = (lengths * counts)[::-1].tolist()  # in the group of each length
        # For compiled graphs, which would be traced anew for each number of sequences.
        self.sizes = torch.from_numpy(np.pad(sizes, (0, bucket(len(sizes)) - len(sizes))))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        outputs, parts = [], [each.split(self._tokens) for each in (query, key, value)]
        with _backends(self.device, options):
            for length, *group in zip(self._lengths, *parts, strict=True):
                allowed = None
                if options.half_window is not None and options.half_window < length - 1:
                    allowed = torch.ones(length, length, dtype=torch.bool, device=self.device)
                outputs.append(_sdpa(group, length, allowed, options))
        return torch.cat(outputs)


class PaddedAttention(VarlenAttention):
    """Scatters the sequences into rows, attends once under a block-diagonal mask, and gathers.

    Short sequences share a row, so one long sequence does not multiply the padding.
    """

    least_padding = 0.2  # every layer copies its queries, keys, values and outputs

    def __init__(self, sizes: Array, device: torch.device) -> None:
        super().__init__(sizes, device)
        width = _coarse(max(int(sizes.max()), 64))
        starts, end = [], 0
        for size in sizes.tolist():
            fits = end % width + size <= width
            next_row = math.ceil(end / width) * width
            starts.append(end if fits else next_row)
            end = starts[-1] + size
        sequences = Ragged.of_sizes(sizes)
        slots = sequences.ranges(np.array(starts))
        rows = _coarse(math.ceil(end / width))
        numbers = np.full((rows, 1, width), -1)  # of the sequences; so padding sees padding
        numbers.flat[slots] = sequences.spread(np.arange(len(sizes)))
        self._slots = from_host(slots, device)
        each = from_host(numbers, device)
        self._allowed = each[..., None] == each[:, None]  # (rows, 1, width, width)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        rows, _, width, _ = self._allowed.shape
        padded = [
            each.new_zeros(rows * width, *each.shape[1:]).index_copy_(0, self._slots, each)
            for each in (query, key, value)
        ]
        with _backends(self.device, options):
            return _sdpa(padded, width, self._allowed, options).index_select(0, self._slots)


class FlashAttention(VarlenAttention):
    """torch's own FlashAttention. It needs half precision and compute capability 8.0."""

    devices = ("cuda",)

    def __init__(self, sizes: Array, device: torch.device) -> None:
        super().__init__(sizes, device)
        self.cu_seqlens = from_host(Ragged.of_sizes(sizes).bounds.astype(np.int32), device)
        self.max_seqlen = 1 << (int(sizes.max()) - 1).bit_length()  # few values, for a compiler

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        dtype = computing_dtype(value)
        tensors = [each.to(dtype).contiguous() for each in (query, key, value)]
        settings = options.scale, options.dropout, options.half_window
        return compat.flash_attention(tensors, self.cu_seqlens, self.max_seqlen, *settings)

    def for_own_flash(self) -> dict[str, object]:
        """The inputs that give these bounds to a model that has `flash_attention_2` or the like."""
        return {
            "attention_mask": None,
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), self.cu_seqlens),
            **dict.fromkeys(("max_length_q", "max_length_k"), self.max_seqlen),
        }


def _sdpa(
    tensors: list[Tensor], width: int, allowed: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Attend within rows of `width` tokens. A sliding window narrows what is `allowed`."""
    query, key, value = (each.unflatten(0, (-1, width)).transpose(1, 2) for each in tensors)
    if (shared := query.shape[1] // key.shape[1]) > 1:  # `enable_gqa` has no fused kernel for masks
        key, value = (each.repeat_interleave(shared, 1) for each in (key, value))
    if allowed is not None and options.half_window is not None:
        allowed = allowed.triu(-options.half_window).tril_(options.half_window)
    output = F.scaled_dot_product_attention(
        query, key, value, allowed, options.dropout, scale=options.scale
    )
    return output.transpose(1, 2).flatten(0, 1)


def _backends(device: torch.device, options: AttentionOptions) -> AbstractContextManager[object]:
    if options.eager:
        return sdpa_kernel(SDPBackend.MATH)
    if device.type == "cuda":  # not cuDNN, which builds a plan for each new shape
        return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    return nullcontext()


def _coarse(size: int) -> int:
    """`size` rounded up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24..., so that few shapes occur."""
    step = 1 << max(size.bit_length() - 2, 0)
    return math.ceil(size / step) * step


def computing_dtype(values: Tensor) -> torch.dtype:
    kind = values.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else values.dtype
