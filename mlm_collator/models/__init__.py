"""`fast_model`: no work at padding or away from the targets. It knows no Trainer.

Start reading at `fast.py`. `evidence.py` decides which savings a model gets.
"""
