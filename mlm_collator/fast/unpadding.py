"""Unpadding: a padded or packed batch as one flat row of real tokens."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..ragged import Array, Ragged
from .attention import dispatch
from .attention.kernels import FlashAttention, GroupedAttention, PaddedAttention, VarlenAttention
from .attention.own_flash import has_own_flash
from .batch_layout import BatchLayout, from_host, own_positions, padding_index


@dataclass(frozen=True)
class Unpadding:
    """What an encoder needs, to give on a flat row what it gives on a padded batch."""

    embeds_rows: bool  # its embeddings look at a whole row, as ESM's do, so they go first
    padding_index: int | None
    kernel: type[VarlenAttention]

    @classmethod
    def suggested_by(cls, encoder: nn.Module, device: torch.device) -> Unpadding:
        """Guess the settings from the encoder's modules. `Verifier` checks the guess."""
        embeddings = getattr(encoder, "embeddings", nn.Identity())
        portable = GroupedAttention if device.type == "cpu" else PaddedAttention
        kernel = FlashAttention if has_own_flash(encoder) else portable
        if "attention_mask" in inspect.signature(embeddings.forward).parameters:
            return cls(embeds_rows=True, padding_index=None, kernel=kernel)
        return cls(embeds_rows=False, padding_index=padding_index(encoder), kernel=kernel)


class UnpaddedRow:
    """The real tokens of a batch, sequence after sequence."""

    def __init__(
        self,
        layout: BatchLayout,
        unpadding: Unpadding,
        device: torch.device,
        *,
        length: int | None = None,
    ) -> None:
        """The row is filled up to `length`, with sequences that nothing reads."""
        assert layout.sequences is not None
        self.shape, self.packed, self.unpadding = layout.shape, layout.packed, unpadding
        sequences = _longest_first(layout.sequences, length or len(layout.sequences.values))
        # For each position of the batch, its place in the row. Padding borrows the first token's.
        self.host_places = np.zeros(layout.shape[0] * layout.shape[1], np.int64)
        self.host_real = layout.real.reshape(-1)
        real = sequences.values >= 0
        self.host_places[sequences.values[real]] = np.flatnonzero(real)
        tokens = np.where(real, sequences.values, layout.sequences.values[0])

        self._attention = unpadding.kernel(sequences.sizes, device)
        self._tokens, self._places = from_host(tokens, device), from_host(self.host_places, device)
        self._ranks = from_host(sequences.ranks[None], device) if self.packed else None
        if self.packed and unpadding.embeds_rows:
            filled = np.arange(sequences.sizes.max()) < sequences.sizes[:, None]
            self._filled = from_host(filled, device)
            self._in_rows = from_host(np.flatnonzero(filled), device)

    def flatten(self, padded: Tensor) -> Tensor:
        """(batch, length, ...) -> (1, tokens, ...)"""
        return padded.flatten(0, 1).index_select(0, self._tokens)[None]

    def is_flat(self, values: object) -> bool:
        return isinstance(values, Tensor) and values.shape[:-1] == (1, len(self._tokens))

    def restore(self, flat: Tensor) -> Tensor:
        """(1, tokens, width) -> (batch, length, width). What lies at the padding means nothing."""
        return flat.squeeze(0).index_select(0, self._places).unflatten(0, self.shape)

    def inputs_for(self, encoder: nn.Module, given: dict[str, Any]) -> dict[str, Any]:
        """An encoder's arguments for the padded batch -> those for this row."""
        flat: dict[str, Tensor | None] = {"input_ids": self.flatten(given["input_ids"])}
        flat["position_ids"] = self._positions(given)
        if given.get("token_type_ids") is not None:
            flat["token_type_ids"] = self.flatten(given["token_type_ids"])
        if self.unpadding.embeds_rows:
            flat |= {
                "input_ids": None,
                "inputs_embeds": self._embed(encoder.get_submodule("embeddings"), given),
            }
        return given | flat | dispatch.attention_arguments(encoder, self._attention)

    def _positions(self, given: dict[str, Any]) -> Tensor:
        ids, positions = given["input_ids"], given.get("position_ids")
        if self._ranks is not None:
            return own_positions(self.flatten(ids), self._ranks, self.unpadding.padding_index)
        if positions is None:
            columns = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
            positions = own_positions(ids, columns, self.unpadding.padding_index)
        return self.flatten(positions.expand_as(ids))

    def _embed(self, embeddings: nn.Module, given: dict[str, Any]) -> Tensor:
        if not self.packed:
            names = ("input_ids", "attention_mask", "position_ids")
            return self.flatten(embeddings(**{name: given.get(name) for name in names}))
        ids = given["input_ids"].new_zeros(self._filled.numel())  # a row for each sequence
        ids = ids.index_copy(0, self._in_rows, self.flatten(given["input_ids"])[0])
        rows = ids.view_as(self._filled).masked_fill(~self._filled, embeddings.padding_idx)
        embedded = embeddings(input_ids=rows, attention_mask=self._filled.long())
        return embedded.flatten(0, 1).index_select(0, self._in_rows)[None]


def _longest_first(sequences: Ragged, length: int) -> Ragged:
    """Sort the sequences by size. Sequences of -1 fill the row up to `length`."""
    values, sizes = sequences.values, sequences.sizes
    if spare := length - len(values):
        fillers: Array = np.diff([*range(0, spare, sizes.max()), spare])
        values, sizes = np.append(values, np.full(spare, -1)), np.append(sizes, fillers)
    order = np.argsort(-sizes, kind="stable")
    ordered = Ragged.of_sizes(sizes[order])
    return Ragged(ordered.bounds, values[ordered.ranges(Ragged.of_sizes(sizes).starts[order])])
