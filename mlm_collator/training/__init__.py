"""Training and evaluation through transformers' Trainer. Start reading at `trainer.MLMTrainer`."""
