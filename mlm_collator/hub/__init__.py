"""Saving, publishing and loading a collator's settings and tokenizer. It knows no collator."""

from .card import Facts
from .repository import Repository, files_in
from .settings import Settings, save_settings
from .transfer import (
    LOCATION_ARGUMENTS,
    TOKENIZER_FILES,
    Location,
    load_settings,
    load_tokenizer,
    push,
    save,
)

__all__ = [
    "LOCATION_ARGUMENTS",
    "TOKENIZER_FILES",
    "Facts",
    "Location",
    "Repository",
    "Settings",
    "files_in",
    "load_settings",
    "load_tokenizer",
    "push",
    "save",
    "save_settings",
]
