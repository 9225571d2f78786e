"""Builds the tokenizer, the collator and the model of a new, a pretrained or a resumed run."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase, set_seed

from ...collators.base import Collator
from ...models.adapt import terms
from ...models.adapt.new_vocabulary import check_tokenizers
from ...models.loading import adapter_base, own_tokenizer
from ...objectives.denoisers import SpanOptions
from ...vocabulary import same_vocabulary
from ..arguments import Job
from . import adapt
from .data import Data
from .model import Loaded, checkpoint_model, new_config, new_model, pretrained_model
from .tokenizer import add_span_tokens, load_tokenizer, new_tokenizer, users_tokenizer
from .vocabulary import learned_like


class Parts(NamedTuple):
    loaded: Loaded
    collator: Collator  # which holds the tokenizer
    tokenizer_findings: str = ""  # what was read, declared and added, if the user's was not whole
    new_terms: Mapping[str, float] = {}
    added_tokens: int = 0  # for those terms
    replaced_tokenizer: PreTrainedTokenizerBase | None = None  # by --new_vocabulary


def new(data: Data, length: int) -> Parts:
    job = data.job
    adapt.check_flags(job)
    config, new_terms = new_config(job, length), _new_terms(data)
    published = _saved_collator(job, None)
    tokenizer, findings = _named_tokenizer(job, published)
    if tokenizer is None:
        if data.is_tokenized:
            raise ValueError("The data is tokenized already. Name its tokenizer: --tokenizer_name.")
        tokenizer = new_tokenizer(data, length)
    if published is None:
        _add_objectives_tokens(tokenizer, job)
    collator = _collator(job, tokenizer, published)
    added = terms.add_tokens(tokenizer, new_terms) if new_terms else 0

    set_seed(job.training.seed)
    return Parts(Loaded(new_model(config, tokenizer, job)), collator, findings, new_terms, added)


def pretrained(name: str, data: Data, length: int) -> Parts:
    job = data.job
    adapt.check_flags(job)
    new_terms, published = _new_terms(data), _saved_collator(job, None)
    old = adapt.tokenizer_to_replace(job)
    tokenizer, findings = _named_tokenizer(job, None if old is None else published)
    if old is not None:
        tokenizer = tokenizer or learned_like(old, data)
        tokenizer.model_max_length = old.model_max_length
        if published is None:
            _add_objectives_tokens(tokenizer, job)
    elif tokenizer is None:
        tokenizer = _models_tokenizer(name, job)
    collator = _collator(job, tokenizer, published)
    original = copy.deepcopy(tokenizer) if new_terms else tokenizer
    added = terms.add_tokens(tokenizer, new_terms) if new_terms else 0

    set_seed(job.training.seed)
    loaded = pretrained_model(name, old or tokenizer, old or original, job)
    if old is not None:
        check_tokenizers(loaded.model, old, tokenizer)
    if job.adaptation.extend_positions:
        loaded = loaded._replace(carried=adapt.lengthen(loaded, tokenizer, length))
    return Parts(loaded, collator, findings, new_terms, added, old)


def resumed(checkpoint: Path, job: Job, length: int) -> Parts:
    published = _saved_collator(job, checkpoint)
    tokenizer = load_tokenizer(str(checkpoint), job)
    collator = _collator(job, tokenizer, published)

    set_seed(job.training.seed)
    loaded = checkpoint_model(checkpoint, tokenizer, job)
    # The saved optimizer fits only weights of the same shapes.
    if job.data.max_seq_length and adapt.grows_freely(loaded.model, length):
        loaded = loaded._replace(carried=adapt.lengthen(loaded, tokenizer, length))
    return Parts(loaded, collator)


def _new_terms(data: Data) -> dict[str, float]:
    new_terms = terms.read_terms(data.job.adaptation.add_tokens)
    if new_terms and data.is_tokenized:
        raise ValueError("The data is tokenized already, so --add_tokens would never occur in it.")
    return new_terms


def _named_tokenizer(
    job: Job, published: Collator | None
) -> tuple[PreTrainedTokenizerBase | None, str]:
    if job.model.tokenizer_name:
        return users_tokenizer(job.model.tokenizer_name, job)
    return published and published.tokenizer, ""


def _models_tokenizer(name: str, job: Job) -> PreTrainedTokenizerBase:
    hub = job.model.hub_arguments(name)
    base = adapter_base(name, **hub)
    return load_tokenizer(base.name if base and not own_tokenizer(name, **hub) else name, job)


def _add_objectives_tokens(tokenizer: PreTrainedTokenizerBase, job: Job) -> None:
    if job.model.objective == "span_corruption":
        add_span_tokens(tokenizer, SpanOptions(**job.masking))


def _saved_collator(job: Job, checkpoint: Path | None) -> Collator | None:
    name = checkpoint or job.model.collator_name_or_path
    if name is None:
        return None
    download = {"cache_dir": job.model.cache_dir, "token": job.model.token}
    return job.objective.collator.from_pretrained(
        name, return_tensors="pt", **download, **job.masking
    )


def _collator(job: Job, tokenizer: PreTrainedTokenizerBase, published: Collator | None) -> Collator:
    if published is None:
        return job.objective.collator(tokenizer, **job.masking)
    if published.tokenizer is None:
        fits = published.vocabulary.size == len(tokenizer)
    else:
        fits = same_vocabulary(published.tokenizer, tokenizer)
    if not fits:
        raise ValueError(
            f"The collator {job.model.collator_name_or_path} was made for another tokenizer. Use "
            "that one, or give its settings as flags."
        )
    published.tokenizer = tokenizer
    return published
