"""Loads a model and checks it against the tokenizer, or builds a new one."""

from __future__ import annotations

import copy
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from transformers import (
    AutoConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations import is_deepspeed_zero3_enabled

from ...calling import forked_generators
from ...fast.batch_layout import first_position
from ...fast.outputs import logits_for
from ...models.loading import (
    Base,
    adapter_base,
    grow,
    lack,
    load_complete,
    load_pretrained,
    own_tokenizer,
    quiet_transformers,
)
from ..arguments import Job
from ..checkpoints.carried import Carried
from ..checkpoints.record import Record
from ..flags import MODEL_SIZES, ModelArguments
from . import lora
from .overrides import overridden, pairs_in

# Such small models underfit in pretraining, and on a CPU dropout would take a fifth of their time.
_WITHOUT_DROPOUT = ("tiny", "mini")
_SPARE_POSITIONS = 2  # as in RoBERTa, whose padding id is 1


class Loaded(NamedTuple):
    model: Any
    carried: Carried = Carried()
    new_ids: tuple[int, ...] = ()  # of tokens that the model did not have
    new_head: tuple[str, ...] = ()  # the weights that the model did not have, and that are random


def checkpoint_model(checkpoint: Path, tokenizer: PreTrainedTokenizerBase, job: Job) -> Loaded:
    name = str(checkpoint)
    if base := adapter_base(name):
        return _adapter(name, base, tokenizer, job)
    hub = job.model.hub_arguments(name)
    applied = pairs_in(Record.read(checkpoint).settings.get("config_overrides")).items()
    pairs = dict(
        pair for pair in pairs_in(job.model.config_overrides).items() if pair not in applied
    )
    config = _with_same_weights(AutoConfig.from_pretrained(checkpoint, **hub), pairs, job)
    if any(checkpoint.glob("model*.safetensors")):
        model = load_complete(name, config=config, **_settings(job), **hub)
    else:  # Trainer loads the shards
        model = _from_config(config, job)
        if PretrainedConfig.get_config_dict(name)[0].get("tie_word_embeddings") is False:
            model.config.tie_word_embeddings = False  # transformers 5 ties every new T5
            output = model.get_output_embeddings()
            output.weight = copy.deepcopy(output.weight)
    return Loaded(model, Carried.read(name, model))


def pretrained_model(
    name: str, tokenizer: PreTrainedTokenizerBase, original: PreTrainedTokenizerBase, job: Job
) -> Loaded:
    """Load the model to adapt. `original` is the tokenizer as it was before --add_tokens."""
    hub, rank = job.model.hub_arguments(name), job.adaptation.lora_rank
    if base := adapter_base(name, **hub):
        loaded = _adapter(name, base, tokenizer, job)
        own_rank = lora.rank_of(loaded.model)
        if rank not in (None, own_rank):
            raise ValueError(f"{name} has the rank {own_rank}. Drop --lora_rank.")
        return loaded

    if rank:
        _refuse_overrides(job)
        lora.check_base(name, job)
    job.announce(f"Loading {name}")
    config = AutoConfig.from_pretrained(job.model.config_name or name, **hub)
    if not job.model.trust_remote_code:
        _check_type(config.model_type, job)
    config = _with_same_weights(config, pairs_in(job.model.config_overrides), job)
    own = _own_tokenizer(name, config.vocab_size, original, hub)
    missing: list[str] = []
    if rank or not job.do_train:
        model = load_complete(name, config=config, **_settings(job), **hub)
    else:
        model, missing = load_pretrained(name, config=config, **_settings(job), **hub)
    new_head = _new_head(model, missing, job)
    carried = Carried.read(name, model, **hub)
    if added := grow(model, tokenizer, own or original):
        check_it_runs(model, [0, *added[-7:]])
    if rank and added and own is None:
        raise ValueError(f"An adapter with new tokens needs a tokenizer in {name}. Save it there.")
    model = lora.with_new_adapter(model, added, job) if rank else model
    return Loaded(model, carried, tuple(added), new_head)


def _with_same_weights(config: PretrainedConfig, pairs: dict[str, str], job: Job) -> Any:
    """The configuration of a trained model, with overrides that change no weight's shape."""
    if not pairs:
        return config
    changed = overridden(config, pairs)
    old, new = (
        {name: weight.shape for name, weight in _skeleton(each, job).named_parameters()}
        for each in (config, changed)
    )
    if differing := sorted(name for name in old | new if old.get(name) != new.get(name)):
        raise ValueError(
            f"--config_overrides would add, drop or resize {len(differing)} trained weight(s), "
            f"such as {differing[0]}. Leave the sizes out of it, or train a new model. For more "
            "positions, start a new run from this model with --extend_positions."
        )
    return changed


def _skeleton(config: PretrainedConfig, job: Job) -> PreTrainedModel:
    with forked_generators(torch.device("cpu")), init_empty_weights(include_buffers=False):
        return job.objective.auto_model.from_config(
            copy.deepcopy(config), trust_remote_code=job.model.trust_remote_code
        )


def _refuse_overrides(job: Job) -> None:
    if job.model.config_overrides:
        raise ValueError("An adapter has its base's configuration. Drop --config_overrides.")


def _settings(job: Job) -> dict[str, Any]:
    return {"kind": job.objective.auto_model, "dtype": job.model.dtype, **_attention(job)}


def _attention(job: Job) -> dict[str, str]:
    """Preparing runs on a machine that may lack the kernels of the job that is to follow."""
    name = job.model.attn_implementation
    return {"attn_implementation": name} if name and not job.prepare_only else {}


def _new_head(model: Any, missing: list[str], job: Job) -> tuple[str, ...]:
    """The missing weights that can be fitted: those of an encoder's head, which is then tied."""
    encoder = set(model.base_model.parameters())
    lost = [key for key in missing if model.get_parameter(key) in encoder]
    if model.config.is_encoder_decoder:  # whose head cannot be fitted
        lost = missing
    if lost:
        lacks = lack(str(job.model.model_name_or_path), lost)
        if not job.model.config_name:
            raise ValueError(f"{lacks} Only a masked-LM head can be new. Check its config.json.")
        warnings.warn(f"{lacks} --config_name adds them, and they start at random.", stacklevel=2)
    head = tuple(key for key in missing if key not in lost)
    if any(model.get_parameter(key) is model.get_output_embeddings().weight for key in head):
        model.config.tie_word_embeddings = True
        model.tie_weights()
    return head


def _adapter(name: str, base: Base, tokenizer: PreTrainedTokenizerBase, job: Job) -> Loaded:
    _refuse_overrides(job)
    lora.check_base(base.name, job)
    hub = job.model.hub_arguments(name)
    saved = own_tokenizer(name, **hub)
    hub["revision"] = base.revision
    model = load_complete(base.name, **_settings(job), **hub)
    own = _own_tokenizer(base.name, model.config.vocab_size, tokenizer, hub)
    if (saved or own or tokenizer).get_vocab() != tokenizer.get_vocab():
        raise ValueError(
            f"The adapter {name} cannot take other tokens than it was made with. Start from the "
            "model that it was merged into."
        )
    carried = Carried.read(base.name, model, **hub)
    grow(model, tokenizer, own)
    return Loaded(lora.with_saved_adapter(model, name, job), carried)


def _own_tokenizer(
    name: str, embeddings: int, tokenizer: PreTrainedTokenizerBase, hub: dict[str, Any]
) -> PreTrainedTokenizerBase | None:
    """The model's own tokenizer, if it has one. `tokenizer` must equal or extend it."""

    def fills(candidate: PreTrainedTokenizerBase) -> bool:
        return 0.9 * embeddings <= len(candidate) <= embeddings

    own = own_tokenizer(name, **hub)
    if own is not None and fills(own):
        fits = own.get_vocab().items() <= tokenizer.get_vocab().items()
    else:
        own, fits = None, fills(tokenizer)
    if not fits:
        raise ValueError(
            f"The tokenizer ({len(tokenizer):,} tokens) does not fit {name}, whose {embeddings:,} "
            "ids stand for other tokens. Pass the model's own as --tokenizer_name, or move the "
            "model to this one with --new_vocabulary."
        )
    return own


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
    model_type = arguments.model_type or job.objective.model_types[0]
    _check_type(model_type, job)
    return _sized_config(model_type, arguments.model_size, length)


def restore_dropout(config: PretrainedConfig, flags: dict[str, Any]) -> None:
    """Give a small new model its architecture's dropout, with which it fine-tunes better."""
    is_new = not (flags.get("model_name_or_path") or flags.get("config_name"))
    if is_new and flags.get("model_size", ModelArguments.model_size) in _WITHOUT_DROPOUT:
        usual, overrides = type(config)(), flags.get("config_overrides") or ""
        for name in _no_dropout(config.model_type):
            if hasattr(usual, name) and name not in overrides:
                setattr(config, name, getattr(config, name) or getattr(usual, name))


def _no_dropout(model_type: str) -> dict[str, float]:
    if model_type in ("t5", "mt5"):
        return {"dropout_rate": 0.0}
    if model_type in ("bart", "mbart"):
        return {"dropout": 0.0}
    return {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _check_type(model_type: str, job: Job) -> None:
    if model_type not in job.objective.model_types:
        raise ValueError(
            f"The model type {model_type} is unknown as {job.objective.kind}. Try "
            f"{job.objective.model_types[0]}, or another --objective."
        )


def new_model(
    config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, job: Job
) -> PreTrainedModel:
    arguments = job.model
    config.vocab_size = len(tokenizer)
    for token in ("pad", "bos", "eos", "cls", "sep", "mask"):
        if hasattr(config, name := f"{token}_token_id"):
            setattr(config, name, getattr(tokenizer, name))
    if config.is_encoder_decoder and job.model.objective == "span_corruption":
        config.decoder_start_token_id = tokenizer.pad_token_id
        config.eos_token_id = tokenizer.eos_token_id or tokenizer.sep_token_id
        if hasattr(config, "forced_eos_token_id"):
            config.forced_eos_token_id = config.eos_token_id
    if not arguments.config_name and (tokenizer.pad_token_id or 0) >= _SPARE_POSITIONS:
        unusable = first_position(_skeleton(config, job))  # RoBERTa's, up to its padding id
        if unusable > _SPARE_POSITIONS:
            config.max_position_embeddings += unusable - _SPARE_POSITIONS
    return _from_config(overridden(config, pairs_in(arguments.config_overrides)), job)


def _from_config(config: PretrainedConfig, job: Job) -> PreTrainedModel:
    return job.objective.auto_model.from_config(
        config,
        dtype=getattr(torch, job.model.dtype),
        trust_remote_code=job.model.trust_remote_code,
        **_attention(job),
    )


def _sized_config(model_type: str, size: str, length: int) -> PretrainedConfig:
    layers, width, heads = MODEL_SIZES[size]
    dropout = _no_dropout(model_type) if size in _WITHOUT_DROPOUT else {}
    sizes: dict[str, Any] = {"num_hidden_layers": layers, "num_attention_heads": heads}
    sizes["max_position_embeddings"] = max(512, length) + (
        0 if model_type == "bert" else _SPARE_POSITIONS
    )
    if model_type in ("t5", "mt5"):
        sizes = {"num_layers": layers, "num_heads": heads, "d_model": width, "d_ff": 4 * width}
        sizes["d_kv"] = width // heads
    elif model_type in ("bart", "mbart"):
        each = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
        sizes = {f"{half}_{name}": each[name] for half in ("encoder", "decoder") for name in each}
        sizes |= {"d_model": width, "max_position_embeddings": max(512, length)}
    else:
        sizes |= {"hidden_size": width, "intermediate_size": 4 * width}
    try:
        return AutoConfig.for_model(model_type, **sizes, **dropout)
    except Exception as error:  # each architecture has checks, and kinds of error, of its own
        raise ValueError(
            f"--model_type {model_type} cannot be sized by layers, width and heads ({error}). "
            "Save a configuration for it, and pass that as --config_name."
        ) from None


@torch.no_grad()
def check_it_runs(model: PreTrainedModel, ids: list[int]) -> None:
    """Call the model once, as some architectures take any sizes and fail only on a batch."""
    if is_deepspeed_zero3_enabled():  # whose weights are in pieces until training begins
        return
    try:
        logits = logits_for(model.eval(), torch.tensor([ids]))
        if logits.shape[-1] <= max(ids) or not logits.isfinite().all():
            raise ValueError("some ids get no finite logit")
    except Exception as error:
        raise ValueError(
            f"A {model.config.model_type} model does not run on token ids with this configuration "
            f"({type(error).__name__}: {error}). Try --config_overrides or --config_name."
        ) from None
    model.train()


def check_it_saves(model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """transformers tests some settings only when it saves or loads them."""
    with TemporaryDirectory() as folder, quiet_transformers():
        try:
            copy.deepcopy(model.config).save_pretrained(folder)
            type(model.config).from_pretrained(folder)
            tokenizer.save_pretrained(folder)
        except Exception as error:  # each class has checks, and kinds of error, of its own
            raise ValueError(
                f"The run could not save its configuration and tokenizer ({type(error).__name__}: "
                f"{error}). Correct that, in their files or with --config_overrides."
            ) from None
