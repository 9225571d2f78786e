"""Masking for masked language models, at rates that hold in every sequence."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._version import __version__ as __version__

if TYPE_CHECKING:
    from .batches.arrow import fast_dataset as fast_dataset
    from .batches.packing import pack_dataset as pack_dataset
    from .collators.labml import MLM as MLM
    from .collators.mlm import MLMCollator as MLMCollator
    from .evaluation.compare import compare as compare
    from .evaluation.mutations import score_mutations as score_mutations
    from .evaluation.score import score as score
    from .evaluation.tasks.evaluate import evaluate_task as evaluate_task
    from .fast.install import fast_model as fast_model
    from .inspection.audit import audit as audit
    from .inspection.explain import explain as explain
    from .models.adapt.new_vocabulary import replace_vocabulary as replace_vocabulary
    from .models.scratch.count_init import start_from_counts as start_from_counts
    from .models.scratch.muon import muon_optimizer as muon_optimizer
    from .objectives.diffusion import DiffusionCollator as DiffusionCollator
    from .objectives.span_corruption import SpanCorruptionCollator as SpanCorruptionCollator
    from .objectives.unmask import unmask as unmask
    from .training.callback import MaskingCallback as MaskingCallback
    from .training.trainer import MLMTrainer as MLMTrainer

# Names load at first use, so that a spawned worker never imports Trainer, datasets or matplotlib.
_HOMES = {
    "MLM": "collators.labml",
    "MLMCollator": "collators.mlm",
    "DiffusionCollator": "objectives.diffusion",
    "SpanCorruptionCollator": "objectives.span_corruption",
    "MLMTrainer": "training.trainer",
    "MaskingCallback": "training.callback",
    "audit": "inspection.audit",
    "compare": "evaluation.compare",
    "evaluate_task": "evaluation.tasks.evaluate",
    "explain": "inspection.explain",
    "fast_model": "fast.install",
    "fast_dataset": "batches.arrow",
    "pack_dataset": "batches.packing",
    "score": "evaluation.score",
    "score_mutations": "evaluation.mutations",
    "replace_vocabulary": "models.adapt.new_vocabulary",
    "start_from_counts": "models.scratch.count_init",
    "muon_optimizer": "models.scratch.muon",
    "unmask": "objectives.unmask",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
