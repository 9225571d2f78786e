"""Which texts are copies of others, so that only new text is scored. Start at `overlap.py`."""
