"""The loss of a batch, and what a model's own loss is. Start reading at `batch_loss.py`."""
