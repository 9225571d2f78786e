"""Load a masked language model or a `peft` adapter, and resize it for added tokens."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file, logging

from ..fast.dry_run import forked_generators

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_WHERE = ("cache_dir", "token", "revision")


class Base(NamedTuple):
    """The model that an adapter needs."""

    name: str
    revision: str | None = None


def load_masked_lm(name: str) -> Any:
    """Load a model for evaluation: in float32, and on the accelerator if there is one."""
    base = adapter_base(name)
    if base is None:
        model = load_pretrained(name, frozen=True, dtype="float32")
    else:
        model = load_pretrained(base.name, frozen=True, dtype="float32", revision=base.revision)
        if (tokenizer := own_tokenizer(name)) is not None:
            grow(model, tokenizer, own_tokenizer(base.name, revision=base.revision))
        with quiet_peft():
            model = import_peft().PeftModel.from_pretrained(model, name, torch_device="cpu")
    has_accelerator = torch.accelerator.is_available()
    return model.to(torch.accelerator.current_accelerator()) if has_accelerator else model


def load_pretrained(
    name: str, *, frozen: bool = False, kind: Any = AutoModelForMaskedLM, **settings: Any
) -> Any:
    """Load a model that is no adapter, and warn of missing weights but not of unused ones.

    Missing weights are refused if the model stays `frozen`, as nothing would then train them.
    """
    with quiet_transformers():
        model, report = kind.from_pretrained(name, output_loading_info=True, **settings)
    # Weights that are mapped from their file lie unaligned, which changes how a CPU rounds.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    if missing := sorted(report["missing_keys"]):
        lack = f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}."
        if frozen:
            raise ValueError(f"{lack} Use a model that was saved with its masked-LM head.")
        warnings.warn(f"{lack} They start at random.", stacklevel=2)
    return model


def adapter_base(name: str, **hub: Any) -> Base | None:
    """The base model that an adapter needs, or None if `name` is no adapter."""
    where = {key: hub[key] for key in _WHERE if key in hub}
    if find_adapter_config_file(name, **where) is None:
        return None
    config = import_peft().PeftConfig.from_pretrained(name, **where)
    return Base(config.base_model_name_or_path, config.revision)


def tokenizer_of(name: str) -> PreTrainedTokenizerBase:
    """Load a model's tokenizer, or that of an adapter's base."""
    tokenizer = own_tokenizer(name)
    if tokenizer is None and (base := adapter_base(name)):
        tokenizer = own_tokenizer(base.name, revision=base.revision)
    if tokenizer is None:
        raise ValueError(f"Found no tokenizer in {name}. Check the name, or give --tokenizer.")
    return tokenizer


def own_tokenizer(name: str, **hub: Any) -> PreTrainedTokenizerBase | None:
    """The tokenizer that was saved with a model, if one was."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False} | hub)
    except (OSError, ValueError, TypeError, ImportError):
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
    return tokenizer(" " * spaced + term, add_special_tokens=False, verbose=False)["input_ids"]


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
    if len(tokenizer) > model.config.vocab_size:  # else there are spare rows, as in ModernBERT
        _resize(model, len(tokenizer))
    tables = _tables(model)
    for index, token in zip(added, tokenizer.convert_ids_to_tokens(added), strict=True):
        pieces = None if original is None else pieces_of(token, original)
        for table in tables:
            table[index] = (table[pieces] if pieces else table[:known]).mean(0)
    return added


def _resize(model: Any, size: int) -> None:
    before = model.config.vocab_size
    with forked_generators(model.device):
        model.resize_token_embeddings(size, mean_resizing=False)
    # ESM keeps its output's bias beside the layer, where that call does not look.
    for head in _heads(model):
        if len(head.bias) == before:
            head.bias = nn.Parameter(nn.functional.pad(head.bias, (0, size - before)))


def _heads(model: Any) -> list[Any]:
    """The modules that hold the output layer, and a bias of their own."""
    layer = model.get_output_embeddings()
    holders = [module for module in model.modules() if layer in module.children()]
    return [each for each in holders if isinstance(getattr(each, "bias", None), Tensor)]


def _tables(model: Any) -> set[Tensor]:
    """The weights that have a row for each id."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    found = [weight for layer in filter(None, layers) for weight in layer.parameters()]
    found += [head.bias for head in _heads(model)]
    return {weight for weight in found if len(weight) == model.config.vocab_size}
