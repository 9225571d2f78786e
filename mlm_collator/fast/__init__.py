"""`fast_model` and the loss. This package knows no Trainer. Start reading at `forward.py`."""
