"""Fine-tunes an encoder under a new linear head, on the mean state or on each word's first token.

Every model gets this same head. Those of transformers' classes differ, and a pretrained pooler
alone can move an accuracy by five points.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PretrainedConfig, PreTrainedModel, get_linear_schedule_with_warmup

from ...calling import forked_generators
from ...compat import overriding
from ...fast.batch_layout import from_host
from ...fast.checks.changes import has_hub_kernels
from ...fast.checks.findings import logger
from ...fast.install import fast_model
from ...models.embeddings import input_embeddings
from ...ragged import Array, Ragged
from .rows import Row

BATCH_SIZE = 32


class Classifier(PreTrainedModel):
    """Gives outputs for each token. Their mean is what the head would make of the mean state."""

    base_model_prefix = "encoder"

    def __init__(self, encoder: Any, outputs: int) -> None:
        super().__init__(PretrainedConfig())
        self.config, self.encoder = encoder.config, encoder
        self.head = nn.Linear(encoder.config.hidden_size, outputs).to(encoder.device)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        return self.head(states)


def trainable_copy(encoder: Any, rows: Iterable[Row]) -> Any:
    """A copy in float32 that has embeddings only for the ids of these rows.

    A task uses a small part of a vocabulary, and the rest would still cost a third of each step.
    """
    twin = copy.deepcopy(encoder).float().requires_grad_()
    if has_hub_kernels(twin):  # those for inference may have no backward pass
        twin.reset_kernels()
    table = input_embeddings(twin)
    if isinstance(table, nn.Embedding):
        is_used = np.zeros(table.num_embeddings, bool)
        for row in rows:
            is_used[row.ids] = True
        _keep_embeddings(table, is_used)
    return twin


def _keep_embeddings(table: nn.Embedding, is_used: Array) -> None:
    """The model still gets its own ids, from which it may count positions."""
    if table.padding_idx is not None:
        is_used[table.padding_idx] = True
    slots = np.maximum(np.cumsum(is_used) - 1, 0)
    device = table.weight.device
    table.weight = nn.Parameter(table.weight.detach()[from_host(is_used, device)])
    table.num_embeddings = len(table.weight)
    table.padding_idx = None if table.padding_idx is None else int(slots[table.padding_idx])
    table.register_buffer("slots", from_host(slots, device), persistent=False)
    table.register_forward_pre_hook(_ids_to_slots)


def _ids_to_slots(table: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return table.slots[args[0]], *args[1:]


def fine_tune(
    encoder: Any,
    rows: list[Row],
    targets: Array,
    outputs: int,
    *,
    learning_rate: float,
    steps: int,
    seed: int,
) -> Classifier:
    """Train a copy with AdamW. The rate rises for a tenth of the steps, and then falls to 0.

    `targets` has a class's index or a number for each label of the rows.
    """
    if targets.dtype.kind == "f":
        targets = ((targets - targets.mean()) / (targets.std() or 1)).astype(np.float32)
    by_row = Ragged.of_sizes(np.array([row.label_count for row in rows]), targets).rows()
    # `fast_model` would log which savings are off at every run, though the user never called it.
    silenced_logger = overriding(logger, disabled=True)
    with forked_generators(encoder.device), torch.enable_grad(), silenced_logger:
        torch.manual_seed(seed)
        model = Classifier(copy.deepcopy(encoder), outputs).train()
        fast_model(model, keep_logits=True)
        weights = list(model.parameters())
        optimizer = torch.optim.AdamW(weights, learning_rate, fused=True)
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        for batch in islice(_shuffled_batches(len(rows), seed), steps):
            wanted = from_host(np.concatenate([by_row[at] for at in batch]), model.device)
            _loss(_outputs(model, [rows[at] for at in batch]), wanted).backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def predict(model: Classifier, rows: list[Row]) -> Array:
    """(labels, outputs)"""
    batches = (rows[at : at + 2 * BATCH_SIZE] for at in range(0, len(rows), 2 * BATCH_SIZE))
    return torch.cat([_outputs(model, batch) for batch in batches]).numpy(force=True)


def _loss(outputs: Tensor, wanted: Tensor) -> Tensor:
    if wanted.is_floating_point():
        return F.mse_loss(outputs[:, 0], wanted)
    return F.cross_entropy(outputs, wanted)


def _shuffled_batches(size: int, seed: int) -> Iterator[Array]:
    rng = np.random.default_rng(seed)
    while True:
        yield from np.array_split(rng.permutation(size), math.ceil(size / BATCH_SIZE))


def _outputs(model: Classifier, rows: list[Row]) -> Tensor:
    """(labels, outputs)"""
    sizes = np.array([len(row.ids) for row in rows])
    is_real = np.arange(sizes.max()) < sizes[:, None]

    def padded(values: list[Any], filler: int) -> Tensor:
        array = np.full(is_real.shape, filler, np.int64)
        array[is_real] = np.concatenate(values)
        return from_host(array, model.device)

    ids = padded([row.ids for row in rows], getattr(model.config, "pad_token_id", None) or 0)
    mask = from_host(is_real.astype(np.int64), model.device)
    types = None
    if rows[0].token_types is not None and getattr(model.config, "type_vocab_size", 0) > 1:
        types = padded([row.token_types for row in rows], 0)
    outputs = model(ids, mask, types)
    if rows[0].word_starts is None:
        return (outputs * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    width = ids.shape[1]
    places = [n * width + at for n, row in enumerate(rows) for at in row.word_starts or ()]
    return outputs.flatten(0, 1)[places]
