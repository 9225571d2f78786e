"""What a model has learnt: evaluation's metrics, `score`, `compare` and `evaluate_task`."""
