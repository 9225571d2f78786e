"""The masking algorithm, as pure NumPy functions that know no tokenizer, torch or Trainer.

Start reading at `pipeline.decide`, which calls each stage in turn.
"""

from .corruption import Replacements, Treatment
from .eligibility import eligible
from .pipeline import GONE, Insertions, Masked, decide
from .recipe import Recipe, SpanLengths

__all__ = [
    "GONE",
    "Insertions",
    "Masked",
    "Recipe",
    "Replacements",
    "SpanLengths",
    "Treatment",
    "decide",
    "eligible",
]
