"""Faster ways for a CPU to do what torch does. Start reading at `operators.py`."""
