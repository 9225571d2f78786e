"""The finished model's card, and its way to the Hub."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import HfApi
from transformers import Trainer, TrainingArguments
from transformers.modelcard import TrainingSummary

from .arguments import Job
from .checkpoints import RECORD


def write_card(job: Job, trainer: Trainer, folder: Path) -> None:
    """Trainer's card. Its guesses at the base model and the data would name local folders."""
    summary = TrainingSummary.from_trainer(
        trainer, model_name=_repository(job.training).split("/")[-1], tasks="fill-mask"
    )
    summary.finetuned_from = _on_the_hub(job.model.model_name_or_path)
    summary.dataset = summary.dataset_tags = _on_the_hub(job.data.dataset_name)
    summary.dataset_args = summary.dataset_metadata = None
    (folder / "README.md").write_text(summary.to_model_card(), encoding="utf-8")


def _on_the_hub(name: str | None) -> str | None:
    """The name, unless it is a path. A checkpoint that a run began from may be gone by its end."""
    if name is None or Path(name).exists() or name.count("/") > 1 or name.startswith((".", "/")):
        return None
    return None if "/" in name and Path(name).parent.is_dir() else name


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
