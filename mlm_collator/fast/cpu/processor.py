"""What the processor says that it can do. No path is chosen by a timing, so that runs repeat."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch


@cache
def _features() -> Mapping[str, Any]:
    """None on a release of torch that does not tell them, or that lacks oneDNN to use them."""
    can_tell = hasattr(torch.cpu, "get_capabilities") and torch.backends.mkldnn.is_available()
    return torch.cpu.get_capabilities() if can_tell else {}


def is_amd_with_mkl() -> bool:
    """torch draws its random numbers with MKL, which is slow at that on AMD's processors."""
    return str(_features().get("cpu_name")).startswith("AMD") and torch.backends.mkl.is_available()


def is_underused_by_mkl() -> bool:
    """MKL also does the float32 products, and there it leaves AMD's AVX-512 unused."""
    return is_amd_with_mkl() and bool(_features().get("avx512_f"))


def has_bfloat16() -> bool:
    """Whether it multiplies in bfloat16 by itself. Emulated, that is slower than float32."""
    return bool(_features().get("avx512_bf16"))
