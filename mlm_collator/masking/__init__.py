"""The masking algorithm, as pure NumPy functions that know no tokenizer, torch or Trainer.

Start reading at `pipeline.mask`, which calls each stage in turn.
"""

from .corruption import Replacements, Treatment
from .pipeline import Masked, mask
from .recipe import Recipe, SpanLengths

__all__ = ["Masked", "Recipe", "Replacements", "SpanLengths", "Treatment", "mask"]
