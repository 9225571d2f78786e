"""The two commands: `train` is what train.py runs, and `inspect` is `mlm-collator`."""
