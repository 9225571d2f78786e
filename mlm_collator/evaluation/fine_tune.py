"""Fine-tunes an encoder under a new linear head, on the mean state or on each word's first token.

Every model gets this same head. Those of transformers' classes differ, and a pretrained pooler
alone can move an accuracy by five points.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    PretrainedConfig,
    PreTrainedModel,
    get_linear_schedule_with_warmup,
)

from ..batches.packing import Frame
from ..fast.batch_layout import position_limit, to_device
from ..fast.changes import has_hub_kernels
from ..fast.dry_run import forked_generators
from ..fast.install import fast_model
from ..models.loading import pieces_of
from ..ragged import Array

BATCH_SIZE = 32
_LONGEST = 512  # tokens in a row


class Row(NamedTuple):
    ids: list[int]
    starts: list[int] | None  # of its words; None if the row has one label
    labels: Sequence[int]


def encode(
    texts: Sequence[str | Sequence[str]],
    labels: Sequence[Sequence[int]],
    encoder: Any,
    tokenizer: Any,
) -> list[Row]:
    """A long text is truncated. A long list of words takes several rows, so each gets its tag."""
    limit = min(position_limit(encoder) or _LONGEST, _LONGEST)
    if isinstance(texts[0], str):
        rows = tokenizer(list(texts), truncation=True, max_length=limit)["input_ids"]
        return [Row(ids, None, own) for ids, own in zip(rows, labels, strict=True)]

    opening, closing = frame = Frame.of(tokenizer)
    room = frame.room(limit)
    spell = cache(lambda word: pieces_of(word, tokenizer)[:room] or [tokenizer.unk_token_id])
    rows = []
    for words, tags in zip(texts, labels, strict=True):
        starts: list[int] = []
        ids, first = [*opening], 0
        for number, pieces in enumerate(map(spell, words)):
            if len(ids) + len(pieces) + len(closing) > limit:
                rows.append(Row(ids + closing, starts, tags[first:number]))
                ids, starts, first = [*opening], [], number
            starts.append(len(ids))
            ids += pieces
        rows.append(Row(ids + closing, starts, tags[first:]))
    return rows


class Classifier(PreTrainedModel):
    """Gives logits for each token. Their mean is what the head would make of the mean state."""

    base_model_prefix = "encoder"

    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__(PretrainedConfig())
        self.config, self.encoder = encoder.config, encoder
        self.head = nn.Linear(encoder.config.hidden_size, classes).to(encoder.device)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.head(self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0])


def fine_tune(
    encoder: Any, rows: list[Row], classes: int, *, learning_rate: float, steps: int, seed: int
) -> Classifier:
    """Train a copy with AdamW. The rate rises for a tenth of the steps, and then falls to 0."""
    with forked_generators(encoder.device), torch.enable_grad():
        torch.manual_seed(seed)
        model = Classifier(trainable_copy(encoder), classes).train()
        fast_model(model, keep_logits=True)
        optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        for batch in islice(_shuffled_batches(rows, seed), steps):
            labels = torch.tensor([label for row in batch for label in row.labels])
            F.cross_entropy(_logits(model, batch), to_device(labels, model.device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def predict(model: Classifier, rows: list[Row]) -> Array:
    """The likeliest class for each label of each row."""
    batches = (rows[at : at + 2 * BATCH_SIZE] for at in range(0, len(rows), 2 * BATCH_SIZE))
    return torch.cat([_logits(model, batch).argmax(1) for batch in batches]).numpy(force=True)


def _shuffled_batches(rows: list[Row], seed: int) -> Iterator[list[Row]]:
    rng = np.random.default_rng(seed)
    while True:
        for batch in np.array_split(rng.permutation(len(rows)), -(-len(rows) // BATCH_SIZE)):
            yield [rows[number] for number in batch]


def _logits(model: Classifier, rows: list[Row]) -> Tensor:
    """(labels, classes)"""
    pad = getattr(model.config, "pad_token_id", None) or 0
    ids = pad_sequence([torch.tensor(row.ids) for row in rows], True, pad)
    real = torch.arange(ids.shape[1]) < torch.tensor([[len(row.ids)] for row in rows])
    ids, real = to_device(ids, model.device), to_device(real, model.device)
    logits = model(ids, real.long())
    if rows[0].starts is None:
        return (logits * real[..., None]).sum(1) / real.sum(1, keepdim=True)
    places = [n * ids.shape[1] + at for n, row in enumerate(rows) for at in row.starts or ()]
    return logits.flatten(0, 1)[places]


def trainable_copy(encoder: Any) -> Any:
    twin = copy.deepcopy(encoder).float().requires_grad_()
    if has_hub_kernels(twin):  # those for inference may have no backward pass
        twin.reset_kernels()
    return twin
