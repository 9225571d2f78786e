"""The finished model's way to the Hub."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import HfApi
from transformers import TrainingArguments

from .checkpoints import RECORD


def _repository(args: TrainingArguments) -> str:
    return args.hub_model_id or Path(args.output_dir).absolute().name


def push(args: TrainingArguments) -> None:
    """`Trainer.push_to_hub` would first write the model again, in place."""
    api = HfApi()
    repository = api.create_repo(_repository(args), private=args.hub_private_repo, exist_ok=True)
    api.upload_folder(
        repo_id=repository.repo_id,
        folder_path=args.output_dir,
        commit_message="End of training",
        ignore_patterns=["_*", ".*", "checkpoint-*", RECORD],
        revision=args.hub_revision,
    )
