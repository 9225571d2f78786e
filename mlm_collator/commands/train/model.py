"""The model: loaded and checked against the tokenizer, or new."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForMaskedLM

from ...training.attention import first_position
from .arguments import MODEL_SIZES, Job
from .tokenizer import load_tokenizer


def load_model(name: str, tokenizer: Any, job: Job) -> Any:
    hub, dtype = job.model.hub_arguments(name), job.model.dtype
    config = AutoConfig.from_pretrained(job.model.config_name or name, **hub)
    if name != job.model.model_name_or_path:  # a checkpoint of this run
        return AutoModelForMaskedLM.from_pretrained(name, dtype=dtype, **hub)
    _check_fit(name, config.vocab_size, tokenizer, job)
    model = AutoModelForMaskedLM.from_pretrained(name, config=config, dtype=dtype, **hub)
    if len(tokenizer) > config.vocab_size:
        model.resize_token_embeddings(len(tokenizer))
    return model


def _check_fit(name: str, embeddings: int, tokenizer: Any, job: Job) -> None:
    """A tokenizer fits if it is the model's own, perhaps with tokens added."""

    def fills(candidate: Any) -> bool:
        return 0.9 * embeddings <= len(candidate) <= embeddings

    try:
        own = load_tokenizer(name, job)
    except (OSError, ValueError, TypeError):  # the model came without one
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


def new_model(tokenizer: Any, length: int, job: Job) -> Any:
    arguments = job.model
    if arguments.config_name:
        hub = arguments.hub_arguments(arguments.config_name)
        config = AutoConfig.from_pretrained(arguments.config_name, **hub)
    else:
        config = _sized_config(arguments.model_type, arguments.model_size, length)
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
    return AutoModelForMaskedLM.from_config(
        config, dtype=getattr(torch, arguments.dtype), trust_remote_code=arguments.trust_remote_code
    )


def _sized_config(model_type: str, size: str, length: int) -> Any:
    layers, width, heads = MODEL_SIZES[size]
    # A tiny model underfits, and on a CPU dropout would take a fifth of its time.
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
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
    except ValueError:
        raise ValueError(f"--model_type {model_type} is unknown. Try bert or modernbert.") from None


def position_limit(model: Any) -> int | None:
    """The longest row that the model takes."""
    positions = getattr(model.config, "max_position_embeddings", None)
    return positions and positions - first_position(model)
