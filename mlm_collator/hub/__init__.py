"""Saving, publishing and loading a collator's settings and tokenizer. It knows no collator."""

from .card import Facts
from .settings import Settings, save_settings
from .transfer import PLACE_ARGUMENTS, Place, load_settings, load_tokenizer, push, save

__all__ = [
    "PLACE_ARGUMENTS",
    "Facts",
    "Place",
    "Settings",
    "load_settings",
    "load_tokenizer",
    "push",
    "save",
    "save_settings",
]
