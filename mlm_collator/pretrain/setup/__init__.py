"""Builds what a run trains: its data, tokenizer, model and recipe. Start at `build.py`."""
