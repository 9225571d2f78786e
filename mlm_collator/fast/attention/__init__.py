"""Attention that keeps the sequences of a flat or a packed row apart. Start at `kernels.py`."""
