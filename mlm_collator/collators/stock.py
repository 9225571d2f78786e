"""What exists only so that our collators can be used as the stock dataclass is.

Its users assign to its attributes, copy it with `dataclasses.replace`, subclass it, and override
`torch_mask_tokens`. None of this takes part in masking.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..columns import GUIDE_COLUMNS, PACKED, Batch
from ..ragged import Array
from ..vocabulary import Vocabulary
from .randomness import Fresh, Randomness

HOOKS = {"pt": "torch_mask_tokens", "np": "numpy_mask_tokens"}
_PACKAGE = __name__.partition(".")[0] + "."


def own_class(cls: type) -> type:
    """The collator of this package that `cls` is, or derives from."""
    return next(each for each in cls.__mro__ if each.__module__.startswith(_PACKAGE))


class LikeStockDataclass:
    __slots__ = ()

    def overrides(self, *methods: str) -> bool:
        """Whether a subclass or an assignment has replaced any of these methods."""
        for name in methods:
            method = getattr(self, name, None)
            # A function's `__module__` may have been copied from the one that it wraps.
            module = getattr(method, "__globals__", {}).get("__name__", "")
            if method is not None and not module.startswith(_PACKAGE):
                return True
        return False

    def __setattr__(self: Any, name: str, value: object) -> None:
        attributes = vars(self)
        if name in self.option_names():
            attributes.pop("options", None)  # so that they are checked and frozen again
        elif name == "tokenizer" and isinstance(value, Vocabulary):  # from `from_ids`
            attributes["_ids"], value = value, None
        elif name == "tokenizer" and value is None and self._snapshot is not None:
            attributes["_ids"] = self._snapshot.vocabulary
        super().__setattr__(name, value)

        is_constructed = "randomness" in attributes
        if name in ("unit", "whole_word_mask") and is_constructed:
            _align_unit_and_flag(self, flag_decides=name == "whole_word_mask")


def _align_unit_and_flag(collator: Any, *, flag_decides: bool) -> None:
    """The stock flag `whole_word_mask` is another name for `unit="word"`."""
    if "whole_word_mask" not in vars(collator):
        return
    unit = collator.unit
    if flag_decides and collator.whole_word_mask:
        unit = "word"
    elif flag_decides and unit == "word":
        unit = "token"
    vars(collator).update(unit=unit, whole_word_mask=unit == "word")
    vars(collator).pop("options", None)


class _Original(NamedTuple):
    unit: str | None
    randomness: Randomness
    ids: Vocabulary | None


class Lineage:
    """A last field, which brings a collator's other state through `dataclasses.replace`.

    `replace` reads every field of the original, and passes it to the constructor. As this one is
    set last, it can also tell which of `unit` and `whole_word_mask` was given or replaced.
    """

    def __get__(self, collator: Any, owner: type) -> Any:
        if collator is None:
            return None  # the field's default
        attributes = vars(collator)
        return _Original(attributes.get("unit"), collator.randomness, attributes.get("_ids"))

    def __set__(self, collator: Any, original: _Original | None) -> None:
        unit, flag = vars(collator).get("unit"), vars(collator).get("whole_word_mask")
        if original is None:
            if flag and unit not in ("token", "word"):
                raise ValueError(f'whole_word_mask=True means unit="word". Drop it or {unit=}.')
            collator.randomness = Fresh()
            _align_unit_and_flag(collator, flag_decides=bool(flag))
        else:
            # As for a copy, the calls of the two are counted together, so they never share a mask.
            collator.randomness = original.randomness
            vars(collator).setdefault("_ids", original.ids)
            _align_unit_and_flag(collator, flag_decides=unit == original.unit)


# `torch_mask_tokens` has no parameters for these columns. So while a subclass's override runs, its
# call of `super()` finds them here.
_LAYOUT = {"attention_mask", "position_ids", PACKED, *GUIDE_COLUMNS} - {"special_tokens_mask"}
_BATCH_IN_HOOK: ContextVar[Batch | None] = ContextVar("batch_in_hook", default=None)


@contextmanager
def offering_layout(batch: Batch) -> Iterator[None]:
    token = _BATCH_IN_HOOK.set(batch)
    try:
        yield
    finally:
        _BATCH_IN_HOOK.reset(token)


def layout_in_hook(shape: tuple[int, ...]) -> dict[str, Array]:
    """Nothing outside an override, or if that has changed the shape of the ids."""
    batch = _BATCH_IN_HOOK.get()
    if batch is None or batch["input_ids"].shape != shape:
        return {}
    return {name: batch[name] for name in _LAYOUT if name in batch}
