"""What each --objective trains: its collator and its kind of model."""

from __future__ import annotations

from typing import Any, NamedTuple

from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM
from transformers.models.auto import modeling_auto

from ...collators.mlm import MLMCollator
from ...objectives.diffusion import DiffusionCollator
from ...objectives.span_corruption import SpanCorruptionCollator


class Objective(NamedTuple):
    collator: Any
    auto_model: Any
    model_types: tuple[str, ...]  # the default comes first
    kind: str  # of model, in words
    pipeline: str | None


_MASKED = (
    AutoModelForMaskedLM,
    ("bert", *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "a masked language model",
    "fill-mask",
)
OBJECTIVES = {
    "mlm": Objective(MLMCollator, *_MASKED),
    "diffusion": Objective(DiffusionCollator, *_MASKED),
    "span_corruption": Objective(
        SpanCorruptionCollator,
        AutoModelForSeq2SeqLM,
        ("t5", *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
        "an encoder-decoder model",
        None,
    ),
}
