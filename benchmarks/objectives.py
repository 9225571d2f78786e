"""The speed of the denoisers and of `unmask`, and the noise in masked diffusion's estimate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForMaskedLM

from mlm_collator import DiffusionCollator, SpanCorruptionCollator, fast_model, unmask
from mlm_collator.objectives.denoisers import PRESETS
from mlm_collator.objectives.noise import Denoiser
from mlm_collator.ragged import Array

from .collation import in_numpy, on_batches, ratio, side_by_side
from .inputs import Texts, rows_of_length, tokenizer
from .results import Result

_TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
_RNG = np.random.default_rng(0)


def measure(texts: Texts) -> Iterator[Result]:
    words = " ".join(texts.lines()[:4000]).split()
    blocks = [" ".join(words[at : at + 512]) for at in range(0, 4 * 64 * 512, 512)]
    for denoisers, name, one_row in (
        (None, "T5", partial(_t5_row, [Denoiser()])),
        ("ul2", "T5", partial(_t5_row, PRESETS["ul2"])),
        ("bart", "RoBERTa", _bart_row),
    ):
        rows = [dict(tokenizer(name)(each, truncation=True, max_length=512)) for each in blocks]
        ours = on_batches(SpanCorruptionCollator(tokenizer(name), denoisers=denoisers), rows, 64)
        loop = on_batches(partial(_row_by_row, one_row), rows, 64)
        peer, *times = side_by_side(loop, ours, in_numpy(ours))
        for seconds, note in zip(times, ("", ", without the kernel"), strict=True):
            yield ratio(
                f"{denoisers or 't5'}, 64×512, against a loop over rows{note}", peer, seconds
            )
    yield from _sampling(texts)
    yield _variance(texts)


def _t5_row(denoisers: Sequence[Denoiser], ids: Array) -> tuple[Array, Array]:
    """The usual way: lengths for the spans and for the gaps, a mask from them, and sentinels."""
    denoiser, first = denoisers[int(_RNG.integers(len(denoisers)))], 32_099
    ids, closing = ids[:-1], ids[-1]

    def lengths(total: int, parts: int) -> Any:
        cuts = np.sort(_RNG.permutation(total - 1)[: parts - 1]) + 1
        return np.diff(cuts, prepend=0, append=total)

    def marked(gone: Any) -> Any:
        opens = gone & ~np.roll(gone, 1)
        opens[0] = gone[0]
        return np.append(np.where(opens, first + 1 - opens.cumsum(), ids)[opens | ~gone], closing)

    count = round(denoiser.rate * len(ids))
    spans = max(round(count / denoiser.tokens_per_span), 1)
    runs = np.stack([lengths(len(ids) - count, spans), lengths(count, spans)], 1).ravel()
    hidden = np.tile([False, True], spans).repeat(runs)
    return marked(hidden), marked(~hidden)


def _bart_row(ids: Array, full_stop: int = 4, mask: int = 50_264) -> tuple[Array, Array]:
    """Sentences in a new order, and then Poisson lengths until 30% is hidden."""
    sentences = np.split(ids[1:-1], np.flatnonzero(ids[1:-1] == full_stop) + 1)
    text = np.concatenate([sentences[at] for at in _RNG.permutation(len(sentences))])
    count = round(0.3 * len(text))
    ends = _RNG.poisson(3, count).cumsum()
    lengths = np.diff(np.append(ends[ends < count], count), prepend=0)
    gaps = np.sort(_RNG.choice(len(text) - count + 1, len(lengths), replace=False))
    kept = np.delete(text, gaps.repeat(lengths) + np.arange(count))
    return np.concatenate([ids[:1], np.insert(kept, gaps, mask), ids[-1:]]), ids


def _row_by_row(one_row: Any, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    inputs, labels = zip(*(one_row(np.array(row["input_ids"])) for row in rows), strict=True)

    def padded(parts: Any, filler: int) -> torch.Tensor:
        batch = np.full((len(parts), max(map(len, parts))), filler)
        for row, part in zip(batch, parts, strict=True):
            row[: len(part)] = part
        return torch.from_numpy(batch)

    shown, wanted = padded(inputs, 0), padded(labels, -100)
    return {"input_ids": shown, "attention_mask": (shown != 0).long(), "labels": wanted}


def _sampling(texts: Texts) -> Iterator[Result]:
    """16 texts of 18 to 48 words. A quarter of the words are masked, or else 16 masks follow."""
    model, words = AutoModelForMaskedLM.from_pretrained(_TINY_BERT).eval(), tokenizer()
    lines = [line.split() for line in texts.lines()[:2000] if len(line.split()) >= 48][:16]
    lines = [line[:size] for line, size in zip(lines, range(18, 50, 2), strict=True)]
    barred = [i for token, i in words.get_vocab().items() if len(token) > 1 and token[0] == "["]

    @torch.no_grad()
    def plain_loop(text: str) -> list[int]:
        ids = torch.tensor(words(text)["input_ids"])
        while (masks := (ids == words.mask_token_id).nonzero()[:, 0]).numel():
            logits = model(ids[None]).logits[0, masks]
            logits[:, barred] = -torch.inf
            chances, tokens = logits.softmax(1).max(1)
            ids[masks[chances.argmax()]] = tokens[chances.argmax()]
        return ids.tolist()

    def letters(ids: list[int]) -> str:
        """Pieces that were drawn one by one may tokenize otherwise when they stand together."""
        return words.decode(ids).replace(" ", "")

    def compared(name: str, masked: list[list[str]]) -> Result:
        batch = [*map(" ".join, masked)]
        peer, ours = lambda: [*map(plain_loop, batch)], lambda: unmask(model, words, batch)
        pairs = zip(peer(), words(ours())["input_ids"], strict=True)
        same = sum(letters(expected) == letters(found) for expected, found in pairs)
        result = ratio(f"unmask, 16 texts with {name}", *side_by_side(peer, ours, turns=5))
        return replace(result, detail=f"{result.detail}; {same} of 16 are the same")

    gaps = [[word if at % 4 else "[MASK]" for at, word in enumerate(line, 1)] for line in lines]
    yield compared("gaps", gaps)
    yield compared("continuations", [line + ["[MASK]"] * 16 for line in lines])


@torch.no_grad()
def _variance(texts: Texts, length: int = 64, draws: int = 1000) -> Result:
    """Over the masks of one row. The peer masks at a rate t, from 0.001 to 1, and weighs by 1/t."""
    model = AutoModelForMaskedLM.from_pretrained(_TINY_BERT)
    model = fast_model(model).eval()
    model.training = True  # for logits at the targets only, and still no dropout
    collator, rng = DiffusionCollator(tokenizer(), seed=0), np.random.default_rng(0)
    (row,) = rows_of_length(texts, [length])
    ids = torch.tensor([row["input_ids"]])

    def with_bernoulli() -> float:
        rate = rng.uniform(1e-3, 1)
        hidden = torch.from_numpy(np.pad(rng.random(length - 2) < rate, 1))
        inputs = ids.masked_fill(hidden, collator.tokenizer.mask_token_id)
        mean = model(inputs, labels=ids.masked_fill(~hidden, -100)).loss
        return float(mean * hidden.sum()) / rate / (length - 2)

    ours = np.array([float(model(**collator([row])).loss) for _ in range(draws)])
    peer = np.array([with_bernoulli() for _ in range(draws)])
    detail = f"means {peer.mean():.2f} and {ours.mean():.2f} nats, a row of {length}, tiny BERT"
    return Result("variance of the bound, Bernoulli over ours", peer.var() / ours.var(), detail)
