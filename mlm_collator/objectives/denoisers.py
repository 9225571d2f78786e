"""The options of span corruption, and the denoisers that they name."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any

from ..checks import integer, probability, token_ids
from ..collators.options import Options, RateField, option
from .noise import SPAN_KINDS, Denoiser

PRESETS = {
    # Lewis et al. (2019).
    "bart": (Denoiser(0.3, 3, "poisson", shuffle_sentences=True),),
    # Tay et al. (2022), table 1: regular, sequential and extreme denoising.
    "ul2": (
        *(Denoiser(0.15, length, mode="R") for length in (3, 8)),
        Denoiser(0.25, spans="suffix", mode="S"),
        *(Denoiser(*each, mode="X") for each in ((0.5, 3), (0.5, 8), (0.15, 64), (0.5, 64))),
    ),
}


@dataclass(eq=False, repr=False)
class SpanFields(RateField):
    mean_span_length: float = option(3.0, "The mean number of tokens in a hidden span.")
    _: KW_ONLY
    denoisers: str | Sequence[Mapping[str, Any]] | None = option(
        None,
        '"bart", "ul2" or a list of dicts, of which each row draws one. They take the place of '
        "`mlm_probability` and `mean_span_length`.",
    )
    mode_prefixes: Mapping[str, str | Sequence[int]] | None = option(
        None,
        'Maps a denoiser\'s mode, such as "S" in "ul2", to a text or ids that open its inputs.',
    )
    infilling: bool = option(
        False,
        "BART's format: each span becomes one mask token, and the labels are the whole text. "
        '"bart" implies it.',
    )
    sentinel_ids: Sequence[int] | None = option(
        None, "In their order of use. By default those that the tokenizer's model was trained with."
    )
    closing_token_id: int | None = option(
        None, "What ends the labels. By default the tokenizer's EOS, or else its SEP."
    )
    full_stop_ids: Sequence[int] | None = option(
        None,
        "What ends a sentence, for shuffling. By default the tokenizer's `.`, `?`, `。` and so on.",
    )


@dataclass(unsafe_hash=True)
class SpanOptions(SpanFields, Options):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.infilling not in (True, False):
            raise ValueError(f"infilling must be True or False, got {self.infilling!r}.")
        values = vars(self)
        values.update(
            mean_span_length=_span_length(self.mean_span_length), infilling=bool(self.infilling)
        )
        if self.closing_token_id is not None:
            values["closing_token_id"] = integer("closing_token_id", self.closing_token_id, 0)
        if self.full_stop_ids is not None:
            values["full_stop_ids"] = token_ids("full_stop_ids", self.full_stop_ids)
        if self.sentinel_ids is not None:
            given = self.sentinel_ids
            ids: Any = list(given) if isinstance(given, Iterable) else given
            distinct = token_ids("sentinel_ids", ids)
            if len(distinct) < len(ids):
                raise ValueError("sentinel_ids holds an id twice. Each span needs one of its own.")
            values["sentinel_ids"] = tuple(map(int, ids))  # in their own order
        if self.denoisers is not None:
            values["denoisers"] = _denoisers(self.denoisers)
            self._check_denoisers()
        if self.mode_prefixes is not None:
            values["mode_prefixes"] = _prefixes(self.mode_prefixes, self.mixture)

    @property
    def mixture(self) -> tuple[Denoiser, ...]:
        denoisers: Any = self.denoisers or (Denoiser(self.mlm_probability, self.mean_span_length),)
        return PRESETS[denoisers] if isinstance(denoisers, str) else denoisers

    @property
    def infills(self) -> bool:
        return self.infilling or self.denoisers == "bart"

    def _check_denoisers(self) -> None:
        for name in ("mlm_probability", "mean_span_length"):
            if getattr(self, name) != getattr(SpanFields, name):
                raise ValueError(
                    f"{name} has no effect beside denoisers, which have their own. Drop it, or "
                    'give a list such as [{"rate": 0.35, "mean_span_length": 3.5}].'
                )
        for each in self.mixture:
            if (each.spans == "poisson" or each.shuffle_sentences) and not self.infills:
                raise ValueError(
                    "Poisson spans and shuffled sentences need the whole text as the labels. Set "
                    "infilling=True."
                )


def _span_length(value: Any) -> float:
    if not isinstance(value, Real) or not 1 <= float(value) < math.inf:
        raise ValueError(f"mean_span_length must be a number of at least 1, got {value!r}.")
    return float(value)


def _denoisers(given: Any) -> str | tuple[Denoiser, ...]:
    if isinstance(given, str) and given.lower() in PRESETS:
        return given.lower()
    if not (isinstance(given, list | tuple) and given):
        raise ValueError(f'denoisers must be "bart", "ul2" or a list of dicts, got {given!r:.80}.')
    return tuple(map(_denoiser, given))


def _denoiser(given: Any) -> Denoiser:
    try:
        denoiser = given if isinstance(given, Denoiser) else Denoiser(**given)
    except TypeError:
        keys = ", ".join(each.name for each in fields(Denoiser))
        raise ValueError(f"A denoiser is a dict with any of {keys}; got {given!r:.80}.") from None
    weight, shuffles = denoiser.weight, denoiser.shuffle_sentences
    for name, is_valid, expected in (
        ("spans", denoiser.spans in SPAN_KINDS, f"one of {SPAN_KINDS}"),
        ("shuffle_sentences", shuffles in (True, False), "True or False"),
        ("weight", isinstance(weight, Real) and 0 < float(weight) < math.inf, "above 0"),
        ("mode", isinstance(denoiser.mode, str | None), "a name"),
    ):
        if not is_valid:
            value = getattr(denoiser, name)
            raise ValueError(f"A denoiser's {name} must be {expected}, got {value!r}.")
    rate = probability("A denoiser's rate", denoiser.rate)
    length = _span_length(denoiser.mean_span_length)
    return Denoiser(rate, length, denoiser.spans, bool(shuffles), float(weight), denoiser.mode)


def _prefixes(given: Any, denoisers: Sequence[Denoiser]) -> tuple[tuple[str, Any], ...]:
    try:
        prefixes = {
            mode: each if isinstance(each, str) else tuple(integer("", i, 0) for i in each)
            for mode, each in dict(given).items()
        }
    except (TypeError, ValueError):
        raise ValueError(
            f'mode_prefixes must map modes to texts or lists of ids, as {{"S": "[S2S]"}} does; '
            f"got {given!r:.80}."
        ) from None
    modes = sorted({each.mode for each in denoisers if each.mode})
    if unknown := [mode for mode in prefixes if mode not in modes]:
        raise ValueError(
            f"mode_prefixes names {unknown[0]!r}, but the denoisers' modes are {modes}. "
            "Replace the prefixes, or clear those that were saved with {}."
        )
    return tuple(prefixes.items())
