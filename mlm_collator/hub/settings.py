"""The file that holds a collator's settings. Every released version of it must stay readable."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checks import integer
from ..vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FILE_NAME = "mlm_collator.json"
FORMAT_VERSION = 2

_ID_KEYS = ("vocab_size", "pad_token_id", "mask_token_id", "special_token_ids")


@dataclass(frozen=True)
class Settings:
    format_version: int
    options: dict[str, Any]
    ids: dict[str, Any] | None  # the arguments of `from_ids`; None if a tokenizer lies beside
    padding_side: str
    fixed_seed: int | None  # set if the collator was a `fixed()` copy
    classes: list[str]  # the collator's own, then its parents up to one of this package

    @classmethod
    def of(
        cls,
        classes: list[str],
        options: dict[str, Any],
        tokens: PreTrainedTokenizerBase | Vocabulary,
        fixed_seed: int | None,
    ) -> Settings:
        if not isinstance(tokens, Vocabulary):
            return cls(FORMAT_VERSION, options, None, tokens.padding_side, fixed_seed, classes)
        ids = (tokens.size, tokens.pad_id, tokens.mask_id, tokens.special_ids)
        by_name = dict(zip(_ID_KEYS, ids, strict=True))
        return cls(FORMAT_VERSION, options, by_name, "right", fixed_seed, classes)

    def arguments(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments that give the masks which this file gave when written."""
        options = dict(self.options)
        flag = overrides.get("whole_word_mask")
        if flag or (flag is not None and options.get("unit") == "word"):
            options["unit"] = "token"  # so that the override decides
        options |= overrides
        exact_spans = (options.get("strategy", "exact"), options.get("unit")) == ("exact", "span")
        if self.format_version == 1 and exact_spans and options.get("min_predictions") is None:
            options["min_predictions"] = 1  # which was the default of that version
        return options

    @property
    def vocabulary(self) -> Vocabulary | None:
        if self.ids is None:
            return None
        _check_keys(self.ids, _ID_KEYS)
        return Vocabulary.from_ids(*(self.ids[key] for key in _ID_KEYS))


def save_settings(settings: Settings, folder: str | os.PathLike[str]) -> None:
    draft = Path(folder, f".{FILE_NAME}.part")
    draft.write_text(json.dumps(asdict(settings), indent=2) + "\n", encoding="utf-8")
    draft.replace(Path(folder, FILE_NAME))


def read_settings(path: Path, schema: type, classes: list[str]) -> Settings:
    """For a collator of these `classes`, whose options the dataclass `schema` names and checks."""
    try:
        return _parse(json.loads(path.read_bytes()), schema, classes)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is damaged: it is not valid JSON ({error}).") from None
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def _parse(content: object, schema: type, classes: list[str]) -> Settings:
    if not isinstance(content, dict):
        raise ValueError("it is damaged, as it holds no JSON object.")
    version = integer("format_version", content.get("format_version"), least=1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade mlm_collator."
        )
    if version == 1:
        content = {"classes": ["MLMCollator"]} | content
    _check_keys(content, [field.name for field in fields(Settings)])
    settings = Settings(**content)
    _check_class(settings.classes, classes)
    known = [field.name for field in fields(schema)]
    _check_keys(settings.options, (), optional=known)  # later options take their defaults
    schema(**settings.options)
    if settings.vocabulary is None and settings.padding_side not in ("left", "right"):
        raise ValueError(f'padding_side must be "left" or "right", got {settings.padding_side!r}.')
    if settings.fixed_seed is not None:
        integer("fixed_seed", settings.fixed_seed)
    return settings


def _check_class(saved: object, loading: list[str]) -> None:
    if not (isinstance(saved, list) and saved):
        raise ValueError(f"it is damaged, with {saved!r:.40} in place of the collator's classes.")
    if saved[-1] != loading[-1]:
        raise ValueError(f"it holds a {saved[-1]}. Load it as that, and not as a {loading[-1]}.")
    if saved[0] not in loading:
        warnings.warn(
            f"This collator was saved as a {saved[0]}. As a {loading[0]} it lacks whatever that "
            f"class adds, and may mask differently. Load it with {saved[0]}.from_pretrained.",
            stacklevel=2,
        )


def _check_keys(content: object, required: Iterable[str], optional: Iterable[str] = ()) -> None:
    if not isinstance(content, dict):
        raise ValueError(f"it is damaged, with {content!r:.40} in place of a JSON object.")
    if unknown := sorted(content.keys() - {*required, *optional}):
        raise ValueError(f"unknown key {unknown[0]!r}. Correct it, or upgrade mlm_collator.")
    if missing := sorted(set(required) - content.keys()):
        raise ValueError(f"it is damaged, as the key {missing[0]!r} is missing.")
