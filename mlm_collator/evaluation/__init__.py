"""What a model has learnt: the metrics of an evaluation, `score` and `compare`."""
