"""Masking for masked language models, at rates that hold in every sequence."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .arrow import fast_dataset as fast_dataset
    from .collator import MLMCollator as MLMCollator
    from .inspection.auditing import audit as audit
    from .inspection.explaining import explain as explain
    from .labml import MLM as MLM
    from .packing import pack_dataset as pack_dataset
    from .training.callback import MaskingCallback as MaskingCallback
    from .training.trainer import MLMTrainer as MLMTrainer

__version__ = "0.1.0"

# Names load at first use, so that a spawned worker never imports Trainer, datasets or matplotlib.
_HOMES = {
    "MLM": "labml",
    "MLMCollator": "collator",
    "MLMTrainer": "training.trainer",
    "MaskingCallback": "training.callback",
    "audit": "inspection.auditing",
    "explain": "inspection.explaining",
    "fast_dataset": "arrow",
    "pack_dataset": "packing",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
