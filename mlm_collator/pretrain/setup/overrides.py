"""`--config_overrides`: changes a configuration, and derives again what follows from the change."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers import PretrainedConfig

from ...models.loading import quiet_transformers

_COMMA = re.compile(r",(?![^\[]*\])")  # but not one within a list


def pairs_in(text: str | None) -> dict[str, str]:
    """ "a.b=1,c=relu" -> {"a.b": "1", "c": "relu"}"""
    parts = [part.partition("=") for part in _COMMA.split(text or "") if part.strip()]
    if wrong := next((name for name, equals, _ in parts if not equals), None):
        raise ValueError(
            f"--config_overrides has {wrong!r} with no value. Give name=value pairs with commas "
            "between them."
        )
    return {name.strip(): value.strip() for name, _, value in parts}


def overridden(config: PretrainedConfig, pairs: dict[str, str]) -> PretrainedConfig:
    """A new configuration. Its class builds it, and so derives such values as `layer_types`."""
    if not pairs:
        return config
    with quiet_transformers():
        current, settings = config.to_dict(), _independent_settings(config)
        for key, text in pairs.items():
            top, *inner = key.split(".")
            top = config.attribute_map.get(top, top)
            if top in current:
                whole = {top: copy.deepcopy(settings.get(top, current[top]))}
                _set(whole, [top, *inner], text, key, current)
                settings |= whole
            elif inner or not _is_heeded(config, settings, top, _parsed(text)):
                raise _unknown(key, current)
            else:  # an older name, which the class still converts
                settings[top] = _parsed(text)
        try:
            changed = _built(config, settings)
        except Exception as error:  # each architecture has checks, and kinds of error, of its own
            raise ValueError(f"--config_overrides gives no valid model: {error}") from None
    changed.name_or_path = config.name_or_path
    return changed


def _built(like: PretrainedConfig, settings: dict[str, Any]) -> PretrainedConfig:
    return type(like).from_dict(copy.deepcopy(settings))


def _independent_settings(config: PretrainedConfig) -> dict[str, Any]:
    """Its values, less each that the class would arrive at without being told."""
    settings = config.to_dict()
    whole = _built(config, settings).to_dict()
    for name in list(settings):
        fewer = {key: value for key, value in settings.items() if key != name}
        with suppress(Exception):
            if _built(config, fewer).to_dict() == whole:
                settings = fewer
    return settings


def _is_heeded(config: PretrainedConfig, settings: dict[str, Any], name: str, value: Any) -> bool:
    """Any configuration stores an unknown key. A known one changes another of its values."""
    before = _built(config, settings).to_dict()
    with suppress(Exception):
        for probe in (value, 2 * value):  # the first may be the value that it has
            after = _built(config, settings | {name: probe}).to_dict()
            if any(after.get(key) != before[key] for key in before):
                return True
    return False


def _set(values: Any, path: list[str], text: str, key: str, known: dict[str, Any]) -> None:
    for name in path[:-1]:
        values = values.get(name) if isinstance(values, dict) else None
    if not isinstance(values, dict) or path[-1] not in values:
        raise _unknown(key, known)
    old, new = values[path[-1]], _parsed(text)
    if isinstance(old, str):
        new = text
    elif type(old) in (bool, float) and type(new) is int:
        new = type(old)(new)
    elif type(old) in (bool, int, float) and not isinstance(new, type(old) | float | None):
        raise ValueError(f"--config_overrides gives {key} {text!r}, and its value now is {old!r}.")
    values[path[-1]] = new


def _parsed(text: str) -> Any:
    words = {"true": True, "yes": True, "false": False, "no": False, "none": None}
    with suppress(ValueError):
        return words[text.lower()] if text.lower() in words else json.loads(text)
    with suppress(ValueError):
        return float(text)  # such as .5, which is no JSON
    return text


def _unknown(key: str, values: dict[str, Any]) -> ValueError:
    names = ", ".join(sorted(name for name in _keys(values) if not name.startswith("_")))
    return ValueError(f"--config_overrides names {key}, which this model lacks. It has {names}.")


def _keys(values: dict[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict) and value and name not in ("id2label", "label2id"):
            yield from (f"{name}.{inner}" for inner in _keys(value))
        else:
            yield name
