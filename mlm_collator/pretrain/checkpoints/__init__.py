"""The output folder: its checkpoints, its finished model and their way to the Hub.

Start reading at `manager.CheckpointManager`.
"""
