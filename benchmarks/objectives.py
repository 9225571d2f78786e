"""Span corruption's speed, and the noise in masked diffusion's estimate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForMaskedLM

from mlm_collator import DiffusionCollator, SpanCorruptionCollator, fast_model

from .collation import on_batches, ratio, side_by_side
from .inputs import Texts, rows_of_length, tokenizer
from .results import Result

_RATE, _MEAN_LENGTH = 0.15, 3


def measure(texts: Texts) -> Iterator[Result]:
    t5, words = tokenizer("T5"), " ".join(texts.lines()[:4000]).split()
    blocks = [" ".join(words[at : at + 512]) for at in range(0, 4 * 64 * 512, 512)]
    rows = [dict(t5(block, truncation=True, max_length=512)) for block in blocks]
    works = (on_batches(each, rows, 64) for each in (_row_by_row, SpanCorruptionCollator(t5)))
    yield ratio("span corruption, 64×512, against a loop over rows", *side_by_side(*works))
    yield _variance(texts)


def _row_by_row(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """The usual way: lengths for the spans and for the gaps, a mask from them, and sentinels."""
    rng, inputs, labels = np.random.default_rng(), [], []
    first, closing = 32_099, 1

    def lengths(total: int, parts: int) -> Any:
        cuts = np.sort(rng.permutation(total - 1)[: parts - 1]) + 1
        return np.diff(cuts, prepend=0, append=total)

    def marked(ids: Any, gone: Any) -> Any:
        opens = gone & ~np.roll(gone, 1)
        opens[0] = gone[0]
        return np.append(np.where(opens, first + 1 - opens.cumsum(), ids)[opens | ~gone], closing)

    for row in rows:
        ids = np.array(row["input_ids"][:-1])
        count = round(_RATE * len(ids))
        spans = round(count / _MEAN_LENGTH)
        runs = np.stack([lengths(len(ids) - count, spans), lengths(count, spans)], 1).ravel()
        hidden = np.tile([False, True], spans).repeat(runs)
        inputs.append(marked(ids, hidden))
        labels.append(marked(ids, ~hidden))

    def padded(parts: list[Any], filler: int) -> torch.Tensor:
        batch = np.full((len(parts), max(map(len, parts))), filler)
        for row, part in zip(batch, parts, strict=True):
            row[: len(part)] = part
        return torch.from_numpy(batch)

    shown, wanted = padded(inputs, 0), padded(labels, -100)
    return {"input_ids": shown, "attention_mask": (shown != 0).long(), "labels": wanted}


@torch.no_grad()
def _variance(texts: Texts, length: int = 64, draws: int = 1000) -> Result:
    """Over the masks of one row, against coins at a rate t, uniform from 0.001, and weights 1/t."""
    model = AutoModelForMaskedLM.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
    model = fast_model(model).eval()
    model.training = True  # for logits at the targets only, and still no dropout
    collator, rng = DiffusionCollator(tokenizer(), seed=0), np.random.default_rng(0)
    (row,) = rows_of_length(texts, [length])
    ids = torch.tensor([row["input_ids"]])

    def with_coins() -> float:
        rate = rng.uniform(1e-3, 1)
        hidden = torch.from_numpy(np.pad(rng.random(length - 2) < rate, 1))
        inputs = ids.masked_fill(hidden, collator.tokenizer.mask_token_id)
        losses = model(inputs, labels=ids.masked_fill(~hidden, -100)).target_losses
        return float(losses.sum()) / rate / (length - 2)

    ours = np.array([float(model(**collator([row])).loss) for _ in range(draws)])
    coins = np.array([with_coins() for _ in range(draws)])
    detail = f"means {coins.mean():.2f} and {ours.mean():.2f} nats, a row of {length}, tiny BERT"
    return Result("variance of the bound, coins over ours", coins.var() / ours.var(), detail)
