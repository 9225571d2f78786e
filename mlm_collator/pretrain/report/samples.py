"""A few rows of held-out text, and what the trained model makes of each."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from ...fast.attention.own_flash import without_flash
from ...objectives.unmask import unmask
from ...ragged import Array
from ...vocabulary import Spellings

_COUNT, _PROMPT, _COMPLETED, _CORRUPTED = 4, 10, 12, 24  # samples, and then tokens


@torch.no_grad()
def samples(objective: str, model: Any, collator: Any, rows: Dataset) -> list[str]:
    """Predictions for evenly spaced rows. Every rank must call this, for a sharded model."""
    model.eval()
    chosen = range(0, len(rows), max(len(rows) // _COUNT, 1))[:_COUNT]
    sequences = (_first_sequence(rows[index])[: collator.max_length] for index in chosen)
    with without_flash(model):
        return [*filter(None, (_SAMPLERS[objective](model, collator, ids) for ids in sequences))]


def _first_sequence(row: dict[str, Any]) -> list[int]:
    ends = [at for at, position in enumerate(row.get("position_ids", ())) if position == 0]
    return row["input_ids"][: ends[1] if len(ends) > 1 else None]


def _text(collator: Any, ids: Any) -> str:
    return " ".join(collator.tokenizer.decode(ids, clean_up_tokenization_spaces=False).split())


def _text_places(collator: Any, ids: list[int]) -> list[int]:
    return [at for at, token in enumerate(ids) if token not in collator.vocabulary.special_ids]


def _filled_in(model: Any, collator: Any, ids: list[int]) -> str | None:
    """A word hidden in its context, and the model's guesses for it."""
    text, whole = _text_places(collator, ids), _is_whole_word(ids, collator.spellings)
    words = [at for at in text if whole[at] and _text(collator, ids[at]).isalpha()] or text
    if not words:
        return None
    at = words[len(words) // 2]
    hidden = [*ids[:at], collator.vocabulary.mask_id, *ids[at + 1 :]]
    logits = model(input_ids=torch.tensor([hidden], device=model.device)).logits[0, at]
    best = logits[: collator.vocabulary.size].topk(3).indices.tolist()
    truth, *guesses = (_text(collator, [token]) for token in [ids[at], *best])
    context = _text(collator, hidden[max(at - 8, text[0]) : min(at + 8, text[-1]) + 1])
    return f"{context}\n    guesses: {', '.join(guesses)}   (text: {truth})"


def _completed(model: Any, collator: Any, ids: list[int]) -> str | None:
    """A row's opening, and how its sequel is unmasked step by step."""
    text, mask = _text_places(collator, ids), collator.tokenizer.mask_token
    shown = min(_PROMPT, len(text) // 2)
    opening = _text(collator, [ids[at] for at in text[:shown]])
    steps: list[list[str]] = []
    if room := min(_COMPLETED, len(text) - shown):
        settings: dict[str, Any] = {"temperature": 0.7, "order": "random", "max_new_tokens": room}
        with suppress(ValueError):  # a model that cannot be sampled must still be saved
            unmask(model, collator.tokenizer, opening, on_step=steps.append, **settings)
    if not steps:
        return None
    lines = [opening]
    for step in sorted({math.ceil(len(steps) * third / 3) for third in (1, 2, 3)}):
        sequel = steps[step - 1][0].removeprefix(opening).replace(mask, " ·")
        lines.append(f"    step {step:>2}: {' '.join(sequel.split())}")
    return "\n".join(lines)


def _rewritten(model: Any, collator: Any, ids: list[int]) -> str | None:
    """A corrupted text, and what the decoder writes for it."""
    short = ids if len(ids) <= _CORRUPTED else [*ids[: _CORRUPTED - 1], ids[-1]]
    batch = collator.fixed()([short])
    inputs, wanted = batch["input_ids"][batch["attention_mask"] != 0], batch["labels"][0]
    wanted, written = wanted[wanted >= 0], [model.config.decoder_start_token_id]
    for _ in wanted:  # always as many steps, so that no rank stops before another
        so_far = torch.tensor([written], device=model.device)
        logits = model(input_ids=inputs[None].to(model.device), decoder_input_ids=so_far).logits
        written.append(int(logits[0, -1, : collator.vocabulary.size].argmax()))
    shown, guess, truth = (_text(collator, each) for each in (inputs, written[1:], wanted))
    return f"{shown}\n    writes: {guess}\n    labels: {truth}"


_SAMPLERS: dict[str, Callable[[Any, Any, list[int]], str | None]] = {
    "mlm": _filled_in,
    "diffusion": _completed,
    "span_corruption": _rewritten,
}


def _is_whole_word(ids: list[int], spellings: Spellings | None) -> Array:
    """Whether each token is a word by itself. Every one is, if the vocabulary shows no words."""
    if spellings is None:
        return np.ones(len(ids), bool)
    begins = spellings.word_begins(np.array(ids, np.int64), np.arange(len(ids)) == 0)
    return begins & np.append(begins[1:], True)
