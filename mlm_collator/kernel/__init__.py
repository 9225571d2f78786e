"""The compiled twin of the hot path, where the installation could build it.

The NumPy code defines the results. The kernel repeats them bit for bit on the inputs that it
knows, and returns None for any other, which the caller then gives to NumPy. So it has no error
messages of its own. Start reading at `_compiled.pyx`.
"""

from __future__ import annotations

import os

__all__ = ["compiled", "enabled", "status"]

enabled = os.environ.get("MLM_COLLATOR_KERNEL") != "0"
_why_not = "it is switched off"
try:
    import mlm_collator.kernel._compiled as compiled  # `from` would blame a circular import
except ImportError as error:
    enabled, _why_not = False, f"it was not built, or does not load ({error})"


def status() -> str:
    """Which code pads and masks batches in this process. The batches are the same either way.

    Returns:
        "compiled", or "numpy" followed by the reason.

    >>> status().startswith(("compiled", "numpy"))
    True
    """
    return "compiled" if enabled else f"numpy: the kernel is not in use, as {_why_not}"
