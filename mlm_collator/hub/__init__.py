"""Saving, publishing and loading a collator. Start reading at `collators.py`."""
