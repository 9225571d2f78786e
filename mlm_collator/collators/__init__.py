"""The collators, their options, and the frozen plans that those make. Start at `mlm.py`."""
