"""LoRA through `peft`: a new adapter, or a saved one on its base."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ...fast.outputs import logits_for
from ...models.loading import import_peft
from .. import distributed
from ..arguments import Job


def is_adapted(model: Any) -> bool:
    return hasattr(model, "peft_config")


def check_base(base: str, job: Job) -> None:
    """Refuse LoRA under sharding, or where the run would replace the adapter's base model."""
    import_peft()
    if not job.do_train:
        return
    if name := distributed.sharding(job.training):
        raise ValueError(f"LoRA is not supported under {name}. Drop one of them.")
    folder = Path(job.training.output_dir).resolve()
    if Path(base).exists() and Path(base).resolve().is_relative_to(folder):
        raise ValueError(
            f"The run would replace {base}, which its adapter needs. Choose another --output_dir."
        )


def with_new_adapter(model: PreTrainedModel, added: list[int], job: Job) -> Any:
    """Add LoRA to every linear layer but the output's. Embeddings of `added` ids train too."""
    peft, rank, base = import_peft(), job.adaptation.lora_rank, Path(model.name_or_path)
    assert rank is not None
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        trainable_token_indices=added or None,
    )
    ids = torch.tensor([[1, 2, 3, *added[:5]]])
    before = _logits(model, ids)
    adapted = peft.get_peft_model(model, config, revision=job.model.model_revision)
    if not torch.allclose(_logits(adapted, ids), before, atol=1e-3):
        raise ValueError(
            f"peft changes what a {model.config.model_type} model computes when it adds an adapter "
            "to it. Train the whole model, without --lora_rank."
        )
    if base.exists():  # so that the adapter loads from any working folder
        adapted.peft_config["default"].base_model_name_or_path = str(base.resolve())
    return _ready(adapted, job)


def with_saved_adapter(model: PreTrainedModel, name: str, job: Job) -> Any:
    hub = job.model.hub_arguments(name)
    del hub["trust_remote_code"]
    adapted = import_peft().PeftModel.from_pretrained(
        model, name, is_trainable=job.do_train, torch_device="cpu", **hub
    )
    return _ready(adapted, job)


def rank_of(model: Any) -> int | None:
    return getattr(model.peft_config["default"], "r", None) if is_adapted(model) else None


def has_new_tokens(adapted: Any) -> bool:
    return bool(getattr(adapted.peft_config["default"], "trainable_token_indices", None))


def _ready(adapted: Any, job: Job) -> Any:
    if job.training.gradient_checkpointing:  # or no gradient would reach a checkpointed layer
        adapted.enable_input_require_grads()
    return adapted


@torch.no_grad()
def _logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return logits_for(model.eval(), ids)
