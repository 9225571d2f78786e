"""Load a masked language model, an encoder or a `peft` adapter, and resize it for added tokens."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
)
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file, find_adapter_config_file, logging

from ..fast.checks.dry_run import dry_run
from ..fast.install import unwrapped
from ..fast.outputs import logits_for
from . import tokenizer_files
from .adapt.resizing import resize, tables
from .embeddings import input_embeddings

# On a GPU, transformers 5 would download kernels by default, and fail on a machine that is offline.
WITHOUT_HUB_KERNELS = {"use_kernels": False}

_TRUSTS_REMOTE_CODE = ContextVar("trusts_remote_code", default=False)
_WHERE = ("cache_dir", "token", "revision")
# Parts of a head that a checkpoint may hold under another name than transformers looks for.
_ALSO_KNOWN_AS = (
    ("cls.predictions.transform.", "lm_predictions.lm_head."),  # Microsoft's DeBERTa
    ("cls.predictions.bias", "lm_predictions.lm_head.bias"),
    ("cls.predictions.decoder.bias", "lm_predictions.lm_head.bias"),
    ("cls.predictions.decoder.bias", "cls.predictions.bias"),  # untied, saved by transformers 4
    ("lm_head.decoder.bias", "lm_head.bias"),
)


class Base(NamedTuple):
    """The model that an adapter needs."""

    name: str
    revision: str | None = None


@contextmanager
def trusting_remote_code(trusts: bool) -> Iterator[None]:
    """A command's --trust_remote_code, for all that it loads by name, however deep in a tool."""
    before = _TRUSTS_REMOTE_CODE.set(trusts)
    try:
        yield
    finally:
        _TRUSTS_REMOTE_CODE.reset(before)


def _with_trust(settings: dict[str, Any]) -> dict[str, Any]:
    """Given neither True nor False, transformers would stop to ask."""
    return {"trust_remote_code": _TRUSTS_REMOTE_CODE.get()} | settings


def load_masked_lm(name: str) -> Any:
    """Load a model for evaluation: in float32, and on the accelerator if there is one."""
    base = adapter_base(name)
    if base is None:
        model = load_complete(name, dtype="float32")
    else:
        model = load_complete(base.name, dtype="float32", revision=base.revision)
        if (tokenizer := own_tokenizer(name)) is not None:
            grow(model, tokenizer, own_tokenizer(base.name, revision=base.revision))
        with quiet_peft():
            model = import_peft().PeftModel.from_pretrained(model, name, torch_device="cpu")
    return _on_accelerator(model)


def load_encoder(name: str, **hub: Any) -> Any:
    """From any checkpoint or adapter, whatever its head, and on the accelerator if there is one."""
    if adapter_base(name, **hub):
        return encoder_of(load_masked_lm(name).merge_and_unload())
    own_classes = getattr(AutoConfig.from_pretrained(name, **_with_trust(hub)), "auto_map", {})
    if "AutoModelForMaskedLM" in own_classes and "AutoModel" not in own_classes:
        return _on_accelerator(encoder_of(load_complete(name, **hub)))
    with quiet_transformers():
        model, report = AutoModel.from_pretrained(
            name, output_loading_info=True, **WITHOUT_HUB_KERNELS, **_with_trust(hub)
        )
    unused = ("pooler", "contact_head", "decoder")
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise ValueError(lack(name, missing))
    return _on_accelerator(encoder_of(model))


def encoder_of(model: Any) -> Any:
    inner: Any = unwrapped(model)
    return inner.get_encoder() if inner.config.is_encoder_decoder else inner.base_model


def _on_accelerator(model: Any) -> Any:
    has_accelerator = torch.accelerator.is_available()
    return model.to(torch.accelerator.current_accelerator()) if has_accelerator else model


def load_complete(name: str, **settings: Any) -> Any:
    """As `load_pretrained`, for a model that nothing will train. It may lack no weight."""
    model, missing = load_pretrained(name, **settings)
    if missing:
        raise ValueError(
            f"{lack(name, missing)} Use a model that was saved with its masked-LM head."
        )
    return model


def lack(name: str, missing: list[str]) -> str:
    return f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}."


def load_pretrained(
    name: str, *, kind: Any = AutoModelForMaskedLM, **settings: Any
) -> tuple[Any, list[str]]:
    """Load a model that is no adapter. Also returns the names of the weights that are random."""
    with quiet_transformers():
        model, report = kind.from_pretrained(
            name, output_loading_info=True, **WITHOUT_HUB_KERNELS, **_with_trust(settings)
        )
    # Weights that are mapped from their file lie unaligned, which changes how a CPU rounds.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    weights = dict(model.named_parameters(remove_duplicate=False))
    missing = {key: weights[key] for key in sorted(report["missing_keys"]) if key in weights}
    stored = stored_weights(name, **settings) if missing else {}
    found = set()
    for key, weight in missing.items():
        for other in stored.keys() & other_names(key):
            weight.data.copy_(stored[other])
            found.add(weight)
    output = model.get_output_embeddings()
    if output is not None and output.weight is not getattr(input_embeddings(model), "weight", None):
        model.config.tie_word_embeddings = False  # transformers 5 calls every T5 tied
    return model, _in_use(model, {k: v for k, v in missing.items() if v not in found})


def other_names(key: str) -> list[str]:
    return [key.replace(own, other, 1) for own, other in _ALSO_KNOWN_AS if key.startswith(own)]


def _in_use(model: Any, weights: dict[str, Tensor]) -> list[str]:
    """Those that the logits depend on, as they do not on ESM's contact head."""
    if not all(weight.numel() and weight.requires_grad for weight in weights.values()):
        return list(weights)  # they are sharded or frozen, so there is no telling
    if not weights:
        return []
    with dry_run(model, model.device), torch.enable_grad():
        total = logits_for(model, torch.arange(3, 11)[None] % model.config.vocab_size).sum()
        slopes = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
    return [key for key, slope in zip(weights, slopes, strict=True) if slope is not None]


def stored_weights(name: str, **hub: Any) -> dict[str, Tensor]:
    """Every tensor of a checkpoint, under its stored name and mapped from its file."""
    for file in ("model.safetensors", "pytorch_model.bin"):
        if path := find_file(name, file, **hub):
            return load_state_dict(str(path))
        if index := find_file(name, f"{file}.index.json", **hub):
            shards = sorted({*json.loads(index.read_bytes())["weight_map"].values()})
            parts = (load_state_dict(str(find_file(name, each, **hub))) for each in shards)
            return {key: weight for part in parts for key, weight in part.items()}
    return {}


def find_file(name: str, file: str, **hub: Any) -> Path | None:
    """A file of a model's folder or repository. With no network, only those in the cache count."""
    try:
        path = cached_file(name, file, **{key: hub[key] for key in _WHERE if key in hub})
    except OSError:
        return None
    return path and Path(path)


def adapter_base(name: str, **hub: Any) -> Base | None:
    """The base model that an adapter needs, or None if `name` is no adapter."""
    where = {key: hub[key] for key in _WHERE if key in hub}
    if find_adapter_config_file(name, **where) is None:
        return None
    config = import_peft().PeftConfig.from_pretrained(name, **where)
    return Base(config.base_model_name_or_path, config.revision)


def tokenizer_of(
    name: str, remedy: str = "Check the name, or give --tokenizer."
) -> PreTrainedTokenizerBase:
    """Load a model's tokenizer, that of an adapter's base, or one from its bare files."""
    is_models = Path(name, "config.json").exists()
    if not is_models and (path := tokenizer_files.bare_file(name)):
        bare = tokenizer_files.load_bare(path)
        tokenizer_files.declare_special_tokens(bare)
        tokenizer_files.frame(bare)
        return bare
    tokenizer = own_tokenizer(name)
    if tokenizer is None and (base := adapter_base(name)):
        tokenizer = own_tokenizer(base.name, revision=base.revision)
    if tokenizer is None:
        raise ValueError(f"Found no tokenizer in {name}. {remedy}")
    return tokenizer


def own_tokenizer(name: str, **hub: Any) -> PreTrainedTokenizerBase | None:
    """The tokenizer that was saved with a model, if one was."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **_with_trust(hub))
    except (OSError, ValueError, TypeError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise
        return None
    # From a folder with no vocabulary, transformers 5 makes one of the special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ValueError("LoRA and adapters need peft. Install it: pip install peft") from None
    return peft


@contextmanager
def quiet_transformers() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@contextmanager
def quiet_peft() -> Iterator[None]:
    """Silence peft's warnings about added tokens, whose embeddings it saves twice when tied."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers` to `True`")
        warnings.filterwarnings("ignore", r"Found unexpected adapter keys: \['[^']*_delta'\] while")
        yield


def pieces_of(term: str, tokenizer: PreTrainedTokenizerBase, *, spaced: bool = True) -> list[int]:
    """The ids of a term in running text. With `spaced=False`, where no space comes before it."""
    text = f" {term}" if spaced else term
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


@torch.no_grad()
def grow(
    model: Any, tokenizer: PreTrainedTokenizerBase, original: PreTrainedTokenizerBase | None
) -> list[int]:
    """Give each id that `original` lacks the mean of the pieces that its token had. Returns them.

    With no `original` to spell them, they start at the mean of all tokens. Nothing is random, so
    that loading an adapter again rebuilds the model that it was trained on.
    """
    known = model.config.vocab_size if original is None else len(original)
    added = list(range(known, len(tokenizer)))
    if not added:
        return []
    more = len(tokenizer) - model.config.vocab_size

    def longer(rows: Tensor) -> Tensor:
        return torch.cat([rows, rows.new_zeros(more, *rows.shape[1:])])

    if more > 0:  # or else it has spare rows, as ModernBERT does
        resize(model, longer, vocab_size=len(tokenizer))
    rows = [table.movedim(axis, 0) for table, axis in tables(model).items()]
    for index, token in zip(added, tokenizer.convert_ids_to_tokens(added), strict=True):
        pieces = None if original is None else pieces_of(token.removeprefix("▁"), original)
        for table in rows:
            table[index] = (table[pieces] if pieces else table[:known]).mean(0)
    return added
