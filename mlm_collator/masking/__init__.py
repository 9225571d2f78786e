"""The masking algorithm, as pure NumPy functions that know no tokenizer, torch or Trainer.

Start reading at `pipeline.decide`, which calls each stage in turn.
"""

from .corruption import Replacements, Treatment
from .denoising import SPAN_KINDS, Denoiser, add_noise, span_counts, splice
from .diffusion import diffuse
from .eligibility import eligible
from .pipeline import GONE, Insertions, Masked, decide
from .recipe import Recipe, SpanLengths

__all__ = [
    "GONE",
    "SPAN_KINDS",
    "Denoiser",
    "Insertions",
    "Masked",
    "Recipe",
    "Replacements",
    "SpanLengths",
    "Treatment",
    "add_noise",
    "decide",
    "diffuse",
    "eligible",
    "span_counts",
    "splice",
]
