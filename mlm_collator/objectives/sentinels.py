"""The sentinels of T5 and its relatives, which stand for hidden spans."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SENTINEL = "<extra_id_{}>"
SENTINEL_COUNT = 100  # T5's


def sentinels_of(tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Those with which the tokenizer's model was pretrained, in their order of use.

    ByT5 used its last bytes, and mT5 pieces of its own. Either's tokenizer may also have added
    tokens called `<extra_id_N>`, which the model has never seen.
    """
    if _is_byt5(tokenizer):  # whose added tokens are a reserve, for rows that hold many bytes
        return _bytes(tokenizer, range(255, 255 - SENTINEL_COUNT, -1)) + numbered(tokenizer)
    return numbered(tokenizer, f"▁{SENTINEL}") or numbered(tokenizer)


def also_text(tokenizer: PreTrainedTokenizerBase | None) -> tuple[int, ...]:
    """Ids that ordinary text holds though they may be sentinels: for ByT5, the bytes of UTF-8."""
    return _bytes(tokenizer, range(0xF5)) if _is_byt5(tokenizer) else ()


def _is_byt5(tokenizer: object) -> bool:
    return any(kind.__name__ == "ByT5Tokenizer" for kind in type(tokenizer).__mro__)


def _bytes(tokenizer: Any, values: range) -> tuple[int, ...]:
    return tuple(tokenizer.convert_tokens_to_ids([*map(chr, values)]))


def numbered(tokenizer: PreTrainedTokenizerBase, pattern: str = SENTINEL) -> tuple[int, ...]:
    """The ids of the tokens that `pattern` spells with 0, 1, 2 and so on."""
    ids = map(tokenizer.get_vocab().get, map(pattern.format, count()))
    return tuple(takewhile(lambda each: each is not None, ids))


def as_plain_text(
    tokenizer: PreTrainedTokenizerBase, sentinels: Iterable[int]
) -> dict[int, list[int]]:
    """For each sentinel that a text can spell, the ids of its characters as ordinary text.

    `split_special_tokens` would not give them, as T5's pieces include its sentinels.
    """
    spelled = {}
    for sentinel in sorted({*sentinels, *numbered(tokenizer)}):
        name = tokenizer.convert_ids_to_tokens(sentinel).removeprefix("▁")
        if len(name) > 1:
            opening = tokenizer(name[:-1], add_special_tokens=False)["input_ids"]
            last = tokenizer.convert_tokens_to_ids(name[-1])
            spelled[sentinel] = opening if last is None else [*opening, last]
    return spelled
