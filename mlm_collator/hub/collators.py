"""A collator -> its settings and its card's facts, and back."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from huggingface_hub import CommitInfo

from ..collators.randomness import Fixed
from ..collators.stock import own_class
from ..inspection.audit import audit
from . import transfer
from .card import CardFacts
from .settings import Settings

_ROWS, _LENGTH = 2000, 128  # of the sample on which a card's rates are measured


def settings_of(collator: Any) -> Settings:
    """What `mlm_collator.json` holds."""
    options = {name: getattr(collator.options, name) for name in collator.option_names()}
    if (weights := options.get("token_weights")) is not None:
        options["token_weights"] = [*weights.items()]  # as pairs: JSON's keys are all text
    randomness = collator.randomness
    return Settings.of(
        _class_names(type(collator)),
        options,
        collator.vocabulary if collator.tokenizer is None else collator.tokenizer,
        fixed_seed=randomness.seed if type(randomness) is Fixed else None,
    )


def save_collator(collator: Any, folder: str | os.PathLike[str], *, include_code: bool) -> None:
    transfer.save(settings_of(collator), collator.tokenizer, folder, include_code=include_code)


def push_collator(collator: Any, repo_id: str, **arguments: Any) -> CommitInfo:
    name = own_class(type(collator)).__name__
    facts = CardFacts(name, collator.vocabulary.size, _delivered_rates(collator))
    return transfer.push(settings_of(collator), collator.tokenizer, facts, repo_id, **arguments)


def load_collator(kind: Any, name: str | os.PathLike[str], /, **arguments: Any) -> Any:
    where = {key: arguments.pop(key) for key in transfer.LOCATION_ARGUMENTS if key in arguments}
    place = transfer.Location.named(name, **where)
    settings = transfer.load_settings(place, kind.options_type, _class_names(kind))
    tokenizer = arguments.pop("tokenizer", None)
    if tokenizer is None:
        tokenizer = settings.vocabulary or transfer.load_tokenizer(place, settings)
    options = kind.migrated_options(settings.arguments(arguments), settings.options, tokenizer)
    collator = kind(tokenizer, **options)
    return collator if settings.fixed_seed is None else collator.fixed(settings.fixed_seed)


def _class_names(kind: type) -> list[str]:
    """From this class up to the one of this package that it derives from."""
    return [each.__name__ for each in kind.__mro__ if issubclass(each, own_class(kind))]


def _delivered_rates(collator: Any) -> tuple[str, str] | None:
    """How they were measured, and their table."""
    ordinary = np.setdiff1d(np.flatnonzero(collator.plan.maskable), collator.plan.marks)
    if not collator.options.mlm or not len(ordinary):
        return None
    layout = {"word_ids": list(range(_LENGTH))}
    if collator.options.packed:
        layout["position_ids"] = list(range(_LENGTH))
    sequences = np.random.default_rng(0).choice(ordinary, (_ROWS, _LENGTH)).tolist()
    report = audit(collator.fixed(), [{"input_ids": ids, **layout} for ids in sequences])
    method = f"Measured on {_ROWS:,} sequences of {_LENGTH} random tokens, each token a word."
    if schedule := collator.options.rate_schedule:
        points = ", ".join(f"{rate:.1%} at {progress:.0%}" for progress, rate in schedule)
        method += (
            " These are the rates of evaluation. In training, the masking rate follows the share "
            f"of the steps that is done: {points}."
        )
    return method, str(report)
