"""Scores a protein's variants by masked marginals (Meier et al., 2021)."""

from __future__ import annotations

import re
import string
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from ..batches.packing import Frame
from ..checks import integer
from ..columns import IGNORE_INDEX
from ..models.predict import check_ids_fit, predicting, row_length
from ..ragged import Array

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
_SUBSTITUTION = re.compile(r"([A-Z])([0-9]+)([A-Z])")

View = tuple[int, tuple[int, ...]]  # where a window starts, and the positions that it has masked


@dataclass(frozen=True, repr=False, eq=False)
class MutationScores:
    """Each variant's score, in nats. Below 0, the model prefers the sequence as it is."""

    variants: list[str]
    scores: Array

    def __repr__(self) -> str:
        return f"{len(self.variants):,} variants, of which {(self.scores > 0).sum():,} score over 0"


def score_mutations(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    sequence: str,
    variants: str | Iterable[str] | None = None,
    *,
    first_position: int = 1,
    max_length: int | None = None,
    batch_tokens: int = 4096,
    progress: bool = True,
) -> MutationScores:
    """How much likelier the model finds each variant of a protein than the protein itself.

    A variant's positions are masked together, and its score is the sum over them of
    log p(new) - log p(old). Variants with the same positions share one pass of the model.

    Args:
        model: A masked language model of proteins, such as ESM, on any device.
        tokenizer: Its tokenizer, which has a token for each residue.
        sequence: The protein, in one-letter codes. Case and white space do not matter.
        variants: Such as `"A46I"` or `"V5H:K33R"`. `"WT"` is the sequence itself. By default,
            every single substitution among the 20 amino acids.
        first_position: The number that the variants give the sequence's first residue.
        max_length: The most tokens that the model sees at once. By default its limit. In a longer
            protein, a variant is scored in the middle of a window of this length.
        batch_tokens: The tokens in a batch, which bound the memory.
        progress: Show a progress bar, if the work takes more than a moment.

    Returns:
        `variants` and their `scores`, in the same order.

    >>> from tokenizers import Tokenizer, models
    >>> from transformers import BertConfig, BertForMaskedLM, PreTrainedTokenizerFast
    >>> letters = Tokenizer(models.BPE({"[MASK]": 0, "A": 1, "K": 2, "M": 3}, []))
    >>> tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, mask_token="[MASK]")
    >>> model = BertForMaskedLM(BertConfig(vocab_size=4, hidden_size=12, num_hidden_layers=1))
    >>> score_mutations(model, tokenizer, "MK").variants
    ['M1A', 'M1K', 'K2A', 'K2M']
    """
    if not isinstance(sequence, str) or not sequence.strip():
        raise ValueError(f"The sequence must be one protein's letters, got {sequence!r:.60}.")
    sequence, letters = "".join(sequence.split()).upper(), _letters(tokenizer)
    ids, frame = _encode(tokenizer, sequence, letters), Frame.of(tokenizer)
    first = integer("first_position", first_position, 0)
    if variants is None:
        usual = [letter for letter in _AMINO_ACIDS if letter in letters]
        places = enumerate(sequence, first)
        variants = [f"{old}{at}{new}" for at, old in places for new in usual if new != old]
    variants = [variants] if isinstance(variants, str) else list(variants)
    room = min(frame.room(row_length(model, tokenizer, max_length)), len(ids))
    check_ids_fit(model, max(tokenizer.mask_token_id, *letters.values()))

    wanted: dict[View, list[tuple[int, int, int]]] = {}  # variant, position and new id
    for number, variant in enumerate(variants):
        changes = _parse(variant, sequence, first, letters)
        for at, new in changes.items():
            view = _view(at, sorted(changes), room, len(ids))
            wanted.setdefault(view, []).append((number, at, new))

    def row(start: int, masked: tuple[int, ...]) -> list[int]:
        window = range(start, start + room)
        body = [tokenizer.mask_token_id if at in masked else ids[at] for at in window]
        return [*frame.opening, *body, *frame.closing]

    views, scores = list(wanted), np.zeros(len(variants))
    size = max(integer("batch_tokens", batch_tokens, 1) // len(row(0, ())), 1)
    bar = tqdm(desc="Scoring", total=len(views), unit=" passes", disable=not progress, delay=1)
    with predicting(model) as predictor, bar:
        for batch in (views[at : at + size] for at in range(0, len(views), size)):
            rows = torch.tensor([row(*view) for view in batch])
            labels = rows.masked_fill(rows != tokenizer.mask_token_id, IGNORE_INDEX)
            inputs = {"input_ids": rows, "attention_mask": torch.ones_like(rows), "labels": labels}
            logits = iter(predictor.logits(inputs).float().cpu().numpy())
            for view in batch:
                at_masks = {at: next(logits) for at in view[1]}
                for number, at, new in wanted[view]:
                    scores[number] += at_masks[at][new] - at_masks[at][ids[at]]
            bar.update(len(batch))
    return MutationScores(variants, scores)


def _letters(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """The id of each letter that the tokenizer has a token for."""
    letters, unknown = string.ascii_uppercase, [tokenizer.unk_token_id]
    found = zip(letters, tokenizer([*letters], add_special_tokens=False)["input_ids"], strict=True)
    return {each: ids[0] for each, ids in found if len(ids) == 1 and ids != unknown}


def _encode(
    tokenizer: PreTrainedTokenizerBase, sequence: str, letters: dict[str, int]
) -> list[int]:
    for at, letter in enumerate(sequence, 1):
        if letter not in letters:
            raise ValueError(f"The tokenizer has no residue {letter!r}, as at position {at}.")
    ids = [letters[letter] for letter in sequence]
    whole = tokenizer(sequence, add_special_tokens=False, verbose=False)["input_ids"]
    # ProtBERT's tokenizer wants spaces between residues, and knows no longer word.
    if whole != ids and (whole != [tokenizer.unk_token_id] or len(tokenizer) > 256):
        raise ValueError(
            "score_mutations needs a token for each residue, and the tokenizer makes "
            f"{len(whole):,} of these {len(ids):,}. Use score on each variant's whole sequence."
        )
    return ids


def _parse(variant: object, sequence: str, first: int, letters: dict[str, int]) -> dict[int, int]:
    """The new id at each of a variant's indices into the sequence."""
    text = variant.strip().upper() if isinstance(variant, str) else ""
    advice = "If the first residue has another number, pass it as first_position"
    changes: dict[int, int] = {}
    for part in [] if text == "WT" else re.split(r"[\s:;,/+]+", text):
        if not (found := _SUBSTITUTION.fullmatch(part)):
            raise ValueError(f"Expected a variant such as A46I or V5H:K33R, got {variant!r:.60}.")
        old, position, new = found[1], int(found[2]), found[3]
        at = position - first
        if not 0 <= at < len(sequence):
            last = first + len(sequence) - 1
            fault = f"the sequence has the positions {first} to {last:,}. {advice}"
        elif sequence[at] != old:
            held = f"holds {sequence[at]} and not {old}"
            fault = f"position {position}, counted from {first}, {held}. {advice}"
        elif new not in letters:
            fault = f"the tokenizer has no residue {new}"
        elif at in changes:
            fault = f"it names position {position} twice"
        else:
            changes[at] = letters[new]
            continue
        raise ValueError(f"The variant {variant} cannot be scored: {fault}.")
    return changes


def _view(at: int, masked: list[int], room: int, length: int) -> View:
    """The window around all of a variant's positions or, if they are too far apart, around one."""
    middle = (masked[0] + masked[-1] + 1) // 2 if masked[-1] - masked[0] < room else at
    start = min(max(middle - room // 2, 0), length - room)
    return start, tuple(each for each in masked if start <= each < start + room)
