"""Variable-length attention: each sequence of an unpadded row attends only to itself.

    GroupedAttention   a CPU            about one call for each length, as calls are cheap there
    FlashAttention     a recent GPU     one call on the flat row
    PaddedAttention    any other case   one call on a padded batch

Each is built once for a batch, on the host, and serves every layer. Queries, keys, values and
outputs have the shape (tokens, heads, head size). The sequences lie longest first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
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

_SHARED_ROW = 256  # on a CPU, the most tokens times heads that sequences of several lengths share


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

    def for_layer(self, tensors: Sequence[Tensor], options: AttentionOptions) -> Tensor:
        """As transformers has them: (1, heads, tokens, head size) -> (1, tokens, heads, size)."""
        query, key, value = (each.squeeze(0).transpose(0, 1) for each in tensors)
        return self(query, key, value, options)[None]


class _Group(NamedTuple):
    """Neighbouring sequences that one call attends to."""

    tokens: int
    width: int  # of its rows
    allowed: Tensor | None  # (width, width), where short sequences share a single row


class GroupedAttention(VarlenAttention):
    """Calls `scaled_dot_product_attention` for the sequences of each length, with no padding.

    A call on very few tokens costs more than its arithmetic, so those share one under a mask.
    """

    def __init__(self, sizes: Array, device: torch.device) -> None:
        super().__init__(sizes, device)
        lengths, counts = np.unique(sizes, return_counts=True)
        self._by_length = list(zip(lengths[::-1].tolist(), counts[::-1].tolist(), strict=True))
        self._groups: dict[int, list[_Group]] = {}  # by the number of heads
        # For compiled graphs, which would be traced anew for each number of sequences.
        self.sizes = torch.from_numpy(np.pad(sizes, (0, bucket(len(sizes)) - len(sizes))))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        by_head = [each.transpose(0, 1)[None] for each in (query, key, value)]
        return self.for_layer(by_head, options)[0]

    def for_layer(self, tensors: Sequence[Tensor], options: AttentionOptions) -> Tensor:
        if (heads := tensors[0].shape[1]) not in self._groups:
            self._groups[heads] = self._grouped(shared_tokens=_SHARED_ROW // heads)
        groups = self._groups[heads]
        with _backends(self.device, options):
            if len(groups) == 1:
                return self._attend(groups[0], tensors, options)
            tokens = [group.tokens for group in groups]
            parts = zip(groups, *(each.split(tokens, 2) for each in tensors), strict=True)
            return torch.cat([self._attend(group, qkv, options) for group, *qkv in parts], 1)

    def _attend(
        self, group: _Group, tensors: Sequence[Tensor], options: AttentionOptions
    ) -> Tensor:
        allowed, width = group.allowed, group.width
        if allowed is None and options.half_window is not None and options.half_window < width - 1:
            allowed = torch.ones(width, width, dtype=torch.bool, device=self.device)
        if width == group.tokens:
            return _sdpa(tensors, allowed, options)
        rows = [each.squeeze(0).unflatten(1, (-1, width)).transpose(0, 1) for each in tensors]
        return _sdpa(rows, allowed, options).flatten(0, 1)[None]

    def _grouped(self, shared_tokens: int) -> list[_Group]:
        runs: list[list[int]] = [[]]  # the lengths of each group's sequences
        for length, count in self._by_length:
            if runs[-1] and sum(runs[-1]) + length * count > shared_tokens:
                runs.append([])
            runs[-1] += [length] * count
        return [self._group_of(lengths) for lengths in runs]

    def _group_of(self, lengths: list[int]) -> _Group:
        tokens = sum(lengths)
        if lengths[0] == lengths[-1]:
            return _Group(tokens, lengths[0], None)
        numbers = from_host(np.repeat(np.arange(len(lengths)), lengths), self.device)
        return _Group(tokens, tokens, numbers[:, None] == numbers)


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
        by_row = [each.unflatten(0, (rows, width)).transpose(1, 2) for each in padded]
        with _backends(self.device, options):
            return _sdpa(by_row, self._allowed, options).flatten(0, 1).index_select(0, self._slots)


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


def _sdpa(tensors: Sequence[Tensor], allowed: Tensor | None, options: AttentionOptions) -> Tensor:
    """(rows, heads, width, size) -> (rows, width, heads, size). A window narrows `allowed`."""
    query, key, value = tensors
    if (shared := query.shape[1] // key.shape[1]) > 1:  # `enable_gqa` has no fused kernel for masks
        key, value = (each.repeat_interleave(shared, 1) for each in (key, value))
    if allowed is not None and options.half_window is not None:
        allowed = allowed.triu(-options.half_window).tril_(options.half_window)
    output = F.scaled_dot_product_attention(
        query, key, value, allowed, options.dropout, scale=options.scale
    )
    return output.transpose(1, 2)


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
