"""Sampling from a masked diffusion model, as LLaDA does (Nie et al., 2025).

A step draws a token at every mask of a text, and keeps some of them. The rest stay masked, so the
next step's draws can depend on those that were kept.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..checks import integer
from ..columns import IGNORE_INDEX
from ..fast.checks.precision import with_tolerance
from ..fast.install import unwrapped
from ..fast.outputs import relative_error
from ..hub.settings import FILE_NAME
from ..models.predict import Predictor, check_ids_fit, predicting, row_length
from ..ragged import Array
from ..vocabulary import Vocabulary
from .unmask_text import Draft, Room, Text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ORDERS = ("confidence", "random")
_NEW_TOKENS = 32


def unmask(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    texts: str | Iterable[Text],
    *,
    steps: int | None = None,
    temperature: float = 0.0,
    seed: int = 0,
    order: str = "confidence",
    max_new_tokens: int | None = None,
    batch_tokens: int = 4096,
    on_step: Callable[[list[Any]], object] | None = None,
) -> list[Any]:
    """Fill in every mask of each text, or continue a text that has none.

    Masks at a text's end are room for an answer, which stops at the first closing token. A text's
    result depends on the seed and on that text, and not on the others.

    Args:
        model: A masked language model, on any device. Only diffusion teaches it many masks at once.
        tokenizer: Its tokenizer.
        texts: One text, or many. For a model that was trained on pairs, each is a tuple such as
            `(prompt, "")`.
        steps: How many times the model is run. By default once for each of a text's masks.
        temperature: 0 takes the likeliest token, and 1 draws from the model's distribution.
        seed: The seed of the draws.
        order: Which tokens a step keeps: "confidence" for the likeliest, or "random".
        max_new_tokens: The masks that are added to a text with none, as far as the model has room.
            By default 32, or fewer if the rows that it was trained on were too short for them.
        batch_tokens: The tokens in a batch, which bound the memory.
        on_step: Is called after each step, with the texts as they then stand.

    Returns:
        A list of the texts or tuples, in which only the masks have changed.

    >>> from tokenizers import Tokenizer, models, pre_tokenizers
    >>> from transformers import BertConfig, BertForMaskedLM, PreTrainedTokenizerFast
    >>> words = Tokenizer(models.WordLevel({"[MASK]": 0, "la": 1}))
    >>> words.pre_tokenizer = pre_tokenizers.Whitespace()
    >>> tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, mask_token="[MASK]")
    >>> model = BertForMaskedLM(BertConfig(vocab_size=2, hidden_size=12, num_hidden_layers=1))
    >>> unmask(model, tokenizer, ["[MASK] la [MASK]", "la"], max_new_tokens=3)
    ['la la la', 'la la la la']
    """
    if order not in ORDERS:
        raise ValueError(f"order must be one of {ORDERS}, got {order!r}.")
    if not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
        raise ValueError(f"temperature must be a number of at least 0, got {temperature!r}.")
    steps = None if steps is None else integer("steps", steps, 1)
    seed = integer("seed", seed, 0)
    limit = row_length(model, tokenizer, None)
    if max_new_tokens is None:
        room = Room(_NEW_TOKENS, min(_trained_length(model) or limit, limit), limit)
    else:
        room = Room(integer("max_new_tokens", max_new_tokens, 0), limit, limit)
    batch_tokens = integer("batch_tokens", batch_tokens, 1)
    if isinstance(texts, Mapping) or (isinstance(texts, tuple) and len(texts) == 2):
        raise ValueError(f"Put the texts, or a pair, in a list. Got {texts!r:.60}.")
    given = [texts] if isinstance(texts, str) else texts
    drafts = [Draft(tokenizer, text, room, seed) for text in given]
    check_ids_fit(model, max([0, *(draft.ids.max(initial=0) for draft in drafts)]))

    with predicting(model) as predictor:
        sampler = _Sampler(tokenizer, predictor, float(temperature))
        masked = sorted((d for d in drafts if len(d.unfilled)), key=lambda d: -len(d.ids))
        is_ragged = len({len(draft.ids) for draft in masked}) > 1
        pads = is_ragged and sampler.ignores_padding(masked[-1], masked[0])
        for step in count():
            if not (unfinished := [draft for draft in masked if not draft.is_finished]):
                break
            for batch in _batches(unfinished, batch_tokens, pads=pads):
                sampler.step(batch, [draft.due(step, steps) for draft in batch], order)
            if on_step is not None:
                on_step([draft.text() for draft in drafts])
    return [draft.text() for draft in drafts]


def _trained_length(model: nn.Module) -> int | None:
    """That of the collator in the model's folder, which `MLMTrainer` and `train.py` save."""
    folder = getattr(unwrapped(model), "name_or_path", "")
    if not folder or not (path := Path(folder, FILE_NAME)).is_file():
        return None
    return json.loads(path.read_bytes())["options"].get("max_length")


class _Sampler:
    def __init__(self, tokenizer: Any, predictor: Predictor, temperature: float) -> None:
        vocabulary, device = Vocabulary.from_tokenizer(tokenizer), predictor.device
        self._predictor, self._temperature = predictor, temperature
        self._pad_id, self._size = vocabulary.pad_id or 0, vocabulary.size
        self._is_closing = vocabulary.is_closing
        is_barred = vocabulary.table(vocabulary.special_ids + vocabulary.unused_ids)
        self._barred = torch.from_numpy(np.flatnonzero(is_barred & ~self._is_closing)).to(device)
        self._closing = torch.from_numpy(np.flatnonzero(self._is_closing)).to(device)

    def step(self, drafts: list[Draft], due: list[int], order: str) -> None:
        places = [draft.unfilled for draft in drafts]
        if order == "random":  # known beforehand, so the other masks need no logits
            places = [
                np.sort(draft.random.choice(draft.unfilled, count, replace=False))
                for draft, count in zip(drafts, due, strict=True)
            ]
        pairs = list(zip(drafts, places, strict=True))
        may_close = np.concatenate([at >= draft.closes_from for draft, at in pairs])
        uniform = np.concatenate([draft.random.random(len(at)) for draft, at in pairs])
        drawn = self._draw(self._logits(drafts, places), may_close, uniform)

        bounds = np.cumsum([*map(len, places)])[:-1]
        by_draft = zip(pairs, due, *(np.split(each, bounds) for each in drawn), strict=True)
        for (draft, at), kept, tokens, confidences in by_draft:
            best = np.argsort(-confidences, kind="stable")[:kept]
            draft.keep(at[best], tokens[best], self._is_closing[tokens[best]])

    def _draw(self, logits: Tensor, may_close: Array, uniform: Array) -> tuple[Array, Array]:
        """A token for each row of logits, and the log of its probability at temperature 1."""
        logits = logits[:, : self._size].float()
        closing, barred = (ids[ids < logits.shape[1]] for ids in (self._closing, self._barred))
        logits[:, barred] = -torch.inf
        logits[torch.from_numpy(np.flatnonzero(~may_close)[:, None]), closing] = -torch.inf
        scores = logits.log_softmax(1)
        highest, tokens = scores.max(1, keepdim=True)
        if not highest.isfinite().all():
            raise ValueError("The model's logits are not finite. Check its weights and its dtype.")
        if self._temperature:  # invert the distribution function, at one number for each mask
            sums = (scores - highest).div_(max(self._temperature, 1e-30)).exp_().cumsum_(1)
            points = torch.from_numpy(uniform).float().to(sums.device)[:, None] * sums[:, -1:]
            drawn = torch.searchsorted(sums, points, right=True).clamp_(max=sums.shape[1] - 1)
            tokens = torch.where(scores.gather(1, drawn).isfinite(), drawn, tokens)  # by rounding
        return tokens[:, 0].numpy(force=True), scores.gather(1, tokens)[:, 0].numpy(force=True)

    def _logits(self, drafts: list[Draft], places: list[Array]) -> Tensor:
        def padded(rows: Iterable[Array], filler: int) -> Tensor:
            return pad_sequence([*map(torch.from_numpy, rows)], True, filler)

        ids = padded((draft.ids for draft in drafts), self._pad_id)
        batch = {"input_ids": ids, "labels": torch.full_like(ids, IGNORE_INDEX)}
        for labels, row, at in zip(batch["labels"], ids, places, strict=True):
            labels[at] = row[at]  # which only say where logits are wanted
        batch["attention_mask"] = padded((np.ones_like(draft.ids) for draft in drafts), 0)
        if any(draft.types.any() for draft in drafts):  # not every model takes them
            batch["token_type_ids"] = padded((draft.types for draft in drafts), 0)
        return self._predictor.logits(batch)

    def ignores_padding(self, shortest: Draft, longest: Draft) -> bool:
        """Some models, such as FNet and ConvBERT, let the padding change a text's logits."""
        ends = [shortest, longest]
        places = [draft.unfilled[-1:] for draft in ends]
        together, limit = with_tolerance(self._predictor.model, lambda: self._logits(ends, places))
        return relative_error(together[:1], self._logits(ends[:1], places[:1])) <= limit


def _batches(drafts: list[Draft], tokens: int, *, pads: bool) -> Iterator[list[Draft]]:
    """`drafts` has the longest first, so that a lack of memory shows at once."""
    batch: list[Draft] = []
    for draft in drafts:
        if batch:
            width = len(batch[0].ids)
            is_full = (len(batch) + 1) * width > tokens
            if is_full or (len(draft.ids) != width and not pads):
                yield batch
                batch = []
        batch.append(draft)
    yield batch
