"""The masking algorithm, as pure NumPy functions that know no tokenizer, torch or Trainer.

Start reading at `pipeline.decide`, which calls each stage in turn.
"""

from .corruption import Replacements, Treatment
from .diffusion import diffuse
from .eligibility import eligible
from .infilling import hide_spans, span_counts, splice
from .pipeline import GONE, Masked, decide
from .recipe import Recipe, SpanLengths

__all__ = [
    "GONE",
    "Masked",
    "Recipe",
    "Replacements",
    "SpanLengths",
    "Treatment",
    "decide",
    "diffuse",
    "eligible",
    "hide_spans",
    "span_counts",
    "splice",
]
