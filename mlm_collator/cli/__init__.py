"""The `mlm-collator` command, and the flags that it shares with `train.py`."""
