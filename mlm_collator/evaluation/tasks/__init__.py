"""Judging models by a labelled task. Start reading at `evaluate.py`."""
