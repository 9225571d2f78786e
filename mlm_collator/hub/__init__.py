"""Saving, publishing and loading a collator. `MLMCollator`'s methods call these."""

from .settings import save_settings
from .transfer import load, push, save

__all__ = ["load", "push", "save", "save_settings"]
