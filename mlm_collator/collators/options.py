"""Every option of the collators, declared once, with its default and its description.

The collators inherit the `...Fields` classes as their constructors' arguments. Their docstrings,
the saved file and the command-line flags all derive from the same fields. `Options` is a validated,
read-only copy of their values.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, FrozenInstanceError, dataclass, field, fields
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from ..checks import integer, probability, token_ids
from ..columns import IGNORE_INDEX, MAX_ROW_LENGTH
from ..masking import Recipe, SpanLengths
from .weights import TokenWeights

_Class = TypeVar("_Class", bound=type)


def option(default: Any, help: str, *choices: str) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices})


def with_documented_options(cls: _Class) -> _Class:
    """Write the `Args` of a collator's docstring from its fields."""
    described = [each for each in fields(cast(Any, cls)) if "help" in each.metadata]
    described.sort(key=lambda each: each.kw_only is True)  # as in the signature
    arguments = "".join(f"    {each.name}: {each.metadata['help']}\n" for each in described)
    cls.__doc__ = inspect.cleandoc(cls.__doc__ or "").replace(">>>", f"Args:\n{arguments}\n>>>", 1)
    return cls


@dataclass(eq=False, repr=False)
class BatchFields:
    """What every collator takes."""

    pad_to_multiple_of: int | None = option(None, "Rounds the batch's width up, `max_length` too.")
    return_tensors: str = option("pt", '"pt" for torch or "np" for NumPy.', "pt", "np")
    seed: int | None = option(None, "The seed of the masks. By default `torch.initial_seed()`.")
    _: KW_ONLY
    max_length: int | None = option(
        None, "Truncates longer rows before any masking, and keeps their closing special token."
    )
    padding: str = option(
        "longest",
        '"longest", or "max_length" to pad every batch to that. The tokenizer sets the side.',
        "longest",
        "max_length",
    )
    no_mask_tokens: Iterable[int] = option((), "More ids that are never targets.")
    packed: bool | None = option(
        None,
        "Whether `position_ids` that restart mark packed sequences. By default the dataset's "
        "`packed` column decides, and without one they do, with a warning.",
    )


@dataclass(eq=False, repr=False)
class RateField:
    mlm_probability: float = option(0.15, "The share of eligible tokens that become targets.")


@dataclass(eq=False, repr=False)
class MaskingFields(RateField):
    """What `MLMCollator` adds."""

    mlm: bool = option(
        True,
        "If false, the labels are a copy of the inputs, for causal models. Only padding loses its "
        "label, even where it is the EOS token.",
    )
    mask_replace_prob: float = option(0.8, "The share of targets shown as the mask token.")
    random_replace_prob: float = option(
        0.1, "The share of targets shown as a random token. The rest are kept."
    )
    _: KW_ONLY
    strategy: str = option(
        "exact",
        '"exact" for counts that hold in each sequence, or "independent" or "labml" for a '
        "Bernoulli draw at each position.",
        "exact",
        "labml",
        "independent",
    )
    label_pad: int | str = option(
        IGNORE_INDEX, 'The label of every other position: an integer, or "pad" for the padding id.'
    )
    unit: str = option(
        "token", "What is chosen together: a token, a word or a span.", "token", "word", "span"
    )
    min_predictions: int | None = option(
        None, "The fewest targets in a sequence. By default 1 for exact tokens and words, else 0."
    )
    max_predictions: int | None = option(
        None, "The most targets in a sequence. It wins over the minimum and the rate."
    )
    random_tokens: Iterable[int] | None = option(
        None, "The ids to draw replacements from. By default all ordinary ids."
    )
    span_p: float = option(0.2, "The parameter of the geometric distribution of span lengths.")
    min_span_length: int = option(1, "The fewest words in a span.")
    max_span_length: int = option(10, "The most words drawn for a span.")
    rate_schedule: Mapping[float, float] | Sequence[tuple[float, float]] | None = option(
        None, "Maps progress through training, from 0 to 1, to the rate under `MLMTrainer`."
    )
    rate_schedule_type: str = option(
        "linear",
        '"linear" moves evenly from point to point, and "phases" jumps at each.',
        "linear",
        "phases",
    )
    token_weights: Mapping[Any, float] | None = option(
        None,
        "Maps an id, or several ids that stand in a row, to how much it is favoured as a target. "
        "Others weigh 1. A `mask_weights` column multiplies these.",
    )


@dataclass(unsafe_hash=True)
class Options(MaskingFields, BatchFields):
    """A collator that lacks one of these fields gets its default."""

    if TYPE_CHECKING:  # what `_normalised` makes of them
        no_mask_tokens: tuple[int, ...] = field(default=(), kw_only=True)
        random_tokens: tuple[int, ...] | None = field(default=None, kw_only=True)
        rate_schedule: tuple[tuple[float, float], ...] | None = field(default=None, kw_only=True)
        token_weights: TokenWeights | None = field(default=None, kw_only=True)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            raise FrozenInstanceError(f"Options are read-only. Set {name} on the collator.")
        super().__setattr__(name, value)

    def __post_init__(self) -> None:
        vars(self).update(self._normalised())
        for each in fields(self):
            choices, value = each.metadata["choices"], getattr(self, each.name)
            if choices and value not in choices:
                raise ValueError(f"{each.name} must be one of {choices}, got {value!r}.")
        self._check_combinations()

    def _normalised(self) -> dict[str, Any]:
        """The values as plain, hashable Python, whatever numbers or containers they came in."""
        if self.mlm not in (True, False):
            raise ValueError(f"mlm must be True or False, got {self.mlm!r}.")
        if self.packed not in (None, True, False):
            raise ValueError(f"packed must be True, False or None, got {self.packed!r}.")
        values: dict[str, Any] = {"mlm": bool(self.mlm)}
        if self.packed is not None:
            values["packed"] = bool(self.packed)
        for name in ("mlm_probability", "mask_replace_prob", "random_replace_prob", "span_p"):
            if self.mlm or getattr(self, name) is not None:
                values[name] = probability(name, getattr(self, name))
        for name in ("min_span_length", "max_span_length"):
            values[name] = integer(name, getattr(self, name), 1, MAX_ROW_LENGTH)
        for name, least, most in (
            ("pad_to_multiple_of", 1, MAX_ROW_LENGTH),
            ("max_length", 1, MAX_ROW_LENGTH),
            ("min_predictions", 0, 2**62),
            ("max_predictions", 1, 2**62),
            ("seed", -math.inf, math.inf),
        ):
            if getattr(self, name) is not None:
                values[name] = integer(name, getattr(self, name), least, most)
        if self.label_pad != "pad":
            values["label_pad"] = integer('label_pad, unless it is "pad",', self.label_pad)
        values["no_mask_tokens"] = token_ids("no_mask_tokens", self.no_mask_tokens)
        if self.random_tokens is not None:
            values["random_tokens"] = token_ids("random_tokens", self.random_tokens)
        if self.rate_schedule is not None:
            values["rate_schedule"] = _schedule(self.rate_schedule)
        if self.token_weights is not None and not isinstance(self.token_weights, TokenWeights):
            values["token_weights"] = TokenWeights(self.token_weights)
        return values

    def _check_combinations(self) -> None:
        if self.mlm and self.mask_replace_prob + self.random_replace_prob > 1 + 1e-9:
            raise ValueError(
                f"mask_replace_prob ({self.mask_replace_prob}) and random_replace_prob "
                f"({self.random_replace_prob}) must not add up to more than 1. Lower one of them."
            )
        for least, most in (
            ("min_predictions", "max_predictions"),
            ("min_span_length", "max_span_length"),
            ("min_span_length", "max_predictions"),
        ):
            low, high = getattr(self, least), getattr(self, most)
            if low is not None and high is not None and low > high:
                raise ValueError(f"{least} ({low}) must not exceed {most} ({high}).")
        if self.padding == "max_length" and self.max_length is None:
            raise ValueError('padding="max_length" needs max_length, the width to pad to.')
        if not self.mlm and (self.unit != "token" or self.rate_schedule or self.token_weights):
            raise ValueError("Whole words, spans, weights and rate schedules need mlm=True.")

    def recipe(self) -> Recipe:
        mask, random = self.mask_replace_prob, self.random_replace_prob
        if self.strategy == "labml":
            mask, random = labml_shares(random, keep=max(0.0, 1 - mask - random))
        exact = self.strategy == "exact"
        spans = SpanLengths(self.span_p, self.min_span_length, self.max_span_length)
        # A span is a large part of a short sequence, so insisting on one would double the rate.
        at_least = 1 if exact and self.unit != "span" else 0
        return Recipe(
            self.mlm_probability,
            mask,
            random,
            exact,
            at_least=at_least if self.min_predictions is None else self.min_predictions,
            at_most=self.max_predictions,
            spans=spans if self.unit == "span" else None,
        )

    def rate_at(self, progress: float) -> float:
        """The training rate once the share `progress` of the steps is done."""
        if self.rate_schedule is None:
            return self.mlm_probability
        if self.rate_schedule_type == "phases":
            return [rate for start, rate in self.rate_schedule if start <= progress][-1]
        points, rates = zip(*self.rate_schedule, strict=True)
        return float(np.interp(progress, points, rates))


def labml_shares(random: float, keep: float) -> tuple[float, float]:
    """The masked and random shares that labml's two Bernoulli draws give, as random wins."""
    return (1 - random) * (1 - keep), random


def _schedule(points: Any) -> tuple[tuple[float, float], ...]:
    try:
        pairs = points.items() if isinstance(points, Mapping) else points
        schedule = tuple((probability("", at), probability("", rate)) for at, rate in pairs)
    except (TypeError, ValueError):
        schedule = ()
    starts = [at for at, _ in schedule]
    if starts[:1] != [0] or starts != sorted(set(starts)):
        raise ValueError(
            "rate_schedule must map progress, rising from 0 to at most 1, to a rate from 0 to 1, "
            f"as {{0: 0.3, 1: 0.15}} does; got {points!r}."
        )
    return schedule
