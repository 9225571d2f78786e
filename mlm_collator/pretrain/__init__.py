"""`accelerate launch -m mlm_collator.pretrain`: train.py, from any folder."""

from ..commands.train import main

__all__ = ["main"]
