"""Checks of each saving on the user's own model. Start reading at `findings.py`."""
