"""The model: loaded and checked against the tokenizer, or new."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ...models.positions import first_position
from . import console
from .arguments import MODEL_SIZES, Job
from .tokenizer import load_tokenizer


def checkpoint_model(checkpoint: Path, job: Job) -> PreTrainedModel:
    if any(checkpoint.glob("*.safetensors")):
        return _from_pretrained(str(checkpoint), job)
    hub = job.model.hub_arguments(str(checkpoint))
    return _from_config(AutoConfig.from_pretrained(checkpoint, **hub), job)  # Trainer loads shards


def pretrained_model(name: str, tokenizer: PreTrainedTokenizerBase, job: Job) -> PreTrainedModel:
    hub = job.model.hub_arguments(name)
    config = AutoConfig.from_pretrained(job.model.config_name or name, **hub)
    _check_fit(name, config.vocab_size, tokenizer, job)
    model = _from_pretrained(name, job, config=config)
    if len(tokenizer) > config.vocab_size:
        _add_embeddings(model, len(tokenizer))
    return model


def _from_pretrained(name: str, job: Job, **settings: Any) -> PreTrainedModel:
    """Of the library's report, only missing weights call for action: a pooler may go unused."""
    settings |= job.model.hub_arguments(name) | {"dtype": job.model.dtype}
    with console.quiet_transformers():
        model, report = AutoModelForMaskedLM.from_pretrained(
            name, output_loading_info=True, **settings
        )
    # Weights that are mapped from their file lie unaligned, which changes how a CPU rounds.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    if missing := sorted(report["missing_keys"]):
        warnings.warn(
            f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}. They start "
            "at random.",
            stacklevel=2,
        )
    return model


def _add_embeddings(model: PreTrainedModel, size: int) -> None:
    added = size - model.config.vocab_size
    with console.quiet_transformers():
        model.resize_token_embeddings(size)
    # ESM keeps its output's bias beside the layer, where that call does not look.
    for module in model.modules():
        if model.get_output_embeddings() in module.children():
            bias = getattr(module, "bias", None)
            if bias is not None and len(bias) == size - added:
                module.bias = nn.Parameter(nn.functional.pad(bias.detach(), (0, added)))


def _check_fit(name: str, embeddings: int, tokenizer: PreTrainedTokenizerBase, job: Job) -> None:
    """A tokenizer fits if it is the model's own, perhaps with tokens added."""

    def fills(candidate: PreTrainedTokenizerBase) -> bool:
        return 0.9 * embeddings <= len(candidate) <= embeddings

    try:
        own = load_tokenizer(name, job)
    except (OSError, ValueError, TypeError, ImportError):  # the model came without one
        own = None
    if own is not None and fills(own):
        fits = own.get_vocab().items() <= tokenizer.get_vocab().items()
    else:
        fits = fills(tokenizer)
    if not fits:
        raise ValueError(
            f"The tokenizer ({len(tokenizer):,} tokens) does not fit {name}, whose {embeddings:,} "
            "ids stand for other tokens. Pass the model's own as --tokenizer_name."
        )


def new_config(job: Job, length: int) -> PretrainedConfig:
    arguments = job.model
    if is_deepspeed_zero3_enabled():
        raise ValueError(
            "ZeRO stage 3 shards a new model before its weights can be set. Use stage 2 or FSDP, "
            "or start from a saved model."
        )
    if arguments.config_name:
        hub = arguments.hub_arguments(arguments.config_name)
        return AutoConfig.from_pretrained(arguments.config_name, **hub)
    return _sized_config(arguments.model_type, arguments.model_size, length)


def new_model(
    config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, job: Job
) -> PreTrainedModel:
    arguments = job.model
    config.vocab_size = len(tokenizer)
    for token in ("pad", "bos", "eos", "cls", "sep", "mask"):
        if hasattr(config, name := f"{token}_token_id"):
            setattr(config, name, getattr(tokenizer, name))
    if arguments.config_overrides:
        try:
            config.update_from_string(arguments.config_overrides)
        except (TypeError, ValueError):
            raise ValueError(
                f"Cannot apply --config_overrides {arguments.config_overrides}. Give name=value "
                "pairs with commas between them, each a number, flag or text in config.json."
            ) from None
    return _from_config(config, job)


def _from_config(config: PretrainedConfig, job: Job) -> PreTrainedModel:
    return AutoModelForMaskedLM.from_config(
        config, dtype=getattr(torch, job.model.dtype), trust_remote_code=job.model.trust_remote_code
    )


def _sized_config(model_type: str, size: str, length: int) -> PretrainedConfig:
    layers, width, heads = MODEL_SIZES[size]
    # A tiny model underfits, and on a CPU dropout would take a fifth of its time.
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise ValueError(
            f"--model_type {model_type} is unknown as a masked language model. Try bert or "
            "modernbert."
        )
    try:
        return AutoConfig.for_model(
            model_type,
            num_hidden_layers=layers,
            hidden_size=width,
            num_attention_heads=heads,
            intermediate_size=4 * width,
            max_position_embeddings=max(512, length) + (0 if model_type == "bert" else 2),
            **(dropout if size == "tiny" else {}),
        )
    except Exception as error:  # each architecture has checks, and kinds of error, of its own
        raise ValueError(
            f"--model_type {model_type} cannot be sized by layers, width and heads ({error}). "
            "Save a configuration for it, and pass that as --config_name."
        ) from None


@torch.no_grad()
def check_it_runs(model: PreTrainedModel, ids: list[int]) -> None:
    """Some architectures take any sizes, and fail only on their first batch."""
    try:
        model.eval()(input_ids=torch.tensor([ids]))
    except Exception as error:
        raise ValueError(
            f"A {model.config.model_type} model does not run on token ids with this configuration "
            f"({type(error).__name__}: {error}). Try --config_overrides or --config_name."
        ) from None
    model.train()


def position_limit(model: PreTrainedModel) -> int | None:
    """The longest row that the model takes."""
    positions = getattr(model.config, "max_position_embeddings", None)
    return positions and positions - first_position(model)
