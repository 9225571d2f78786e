"""The file that holds a collator's settings. Every released version of it must stay readable."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checks import integer
from ..collators.options import OPTION_NAMES, Options
from ..collators.randomness import Fixed
from ..vocabulary import Vocabulary

if TYPE_CHECKING:
    from ..collators.mlm import MLMCollator

FILE_NAME = "mlm_collator.json"
FORMAT_VERSION = 1

_ID_KEYS = ("vocab_size", "pad_token_id", "mask_token_id", "special_token_ids")


@dataclass(frozen=True)
class Settings:
    options: dict[str, Any]
    ids: dict[str, Any] | None  # the arguments of `from_ids`; None if a tokenizer lies beside
    padding_side: str
    fixed_seed: int | None  # set if the collator was a `fixed()` copy

    @classmethod
    def of(cls, collator: MLMCollator) -> Settings:
        vocabulary, randomness = collator.vocabulary, collator.randomness
        ids = (vocabulary.size, vocabulary.pad_id, vocabulary.mask_id, vocabulary.special_ids)
        return cls(
            options=asdict(collator.options),
            ids=dict(zip(_ID_KEYS, ids, strict=True)) if collator.tokenizer is None else None,
            padding_side=getattr(collator.tokenizer, "padding_side", "right"),
            fixed_seed=randomness.seed if type(randomness) is Fixed else None,
        )

    @property
    def vocabulary(self) -> Vocabulary | None:
        if self.ids is None:
            return None
        _check_keys(self.ids, _ID_KEYS)
        return Vocabulary.from_ids(*(self.ids[key] for key in _ID_KEYS))


def save_settings(collator: MLMCollator, folder: str | os.PathLike[str]) -> None:
    content = {"format_version": FORMAT_VERSION, **asdict(Settings.of(collator))}
    draft = Path(folder, f".{FILE_NAME}.part")
    draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    draft.replace(Path(folder, FILE_NAME))


def read_settings(path: Path) -> Settings:
    try:
        return _parse(json.loads(path.read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is damaged: it is not valid JSON ({error}).") from None
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def _parse(content: Any) -> Settings:
    if not isinstance(content, dict):
        raise ValueError("it is damaged, as it holds no JSON object.")
    version = integer("format_version", content.pop("format_version", None), least=1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade mlm_collator."
        )
    _check_keys(content, [field.name for field in fields(Settings)])
    settings = Settings(**content)
    _check_keys(settings.options, (), optional=OPTION_NAMES)  # later options take their defaults
    Options(**settings.options)
    if settings.vocabulary is None and settings.padding_side not in ("left", "right"):
        raise ValueError(f'padding_side must be "left" or "right", got {settings.padding_side!r}.')
    if settings.fixed_seed is not None:
        integer("fixed_seed", settings.fixed_seed)
    return settings


def _check_keys(content: Any, required: Iterable[str], optional: Iterable[str] = ()) -> None:
    if not isinstance(content, dict):
        raise ValueError(f"it is damaged, with {content!r:.40} in place of a JSON object.")
    if unknown := sorted(content.keys() - {*required, *optional}):
        raise ValueError(f"unknown key {unknown[0]!r}. Correct it, or upgrade mlm_collator.")
    if missing := sorted(set(required) - content.keys()):
        raise ValueError(f"it is damaged, as the key {missing[0]!r} is missing.")
