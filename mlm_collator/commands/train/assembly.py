"""A job -> everything that the Trainer needs, checked against each other before any training."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import set_seed
from transformers.trainer_utils import has_length

from ...collators.mlm import MLMCollator
from ...corpus import rows, sources
from ...corpus.sources import Corpus
from ...hub.transfer import same_vocabulary
from .arguments import Job
from .initialisation import start_locally
from .model import load_model, new_model, position_limit
from .summary import log_frequencies
from .tokenizer import load_tokenizer, new_tokenizer


class Setup(NamedTuple):
    model: Any
    collator: MLMCollator
    corpus: Corpus
    log_frequencies: torch.Tensor | None  # of the training tokens


def set_up(job: Job, checkpoint: Path | None) -> Setup:
    saved_model = str(checkpoint) if checkpoint else job.model.model_name_or_path
    published = _saved_collator(job, checkpoint)
    with job.training.main_process_first():  # the other ranks then find it all in the cache
        corpus = sources.load(job)
    tokenized = any(part is not None and sources.is_tokenized(part) for part in corpus)

    length = job.data.max_seq_length or (64 if job.data.is_builtin else 128)
    tokenizer = _existing_tokenizer(job, checkpoint, published)
    if tokenizer is None:
        if tokenized:
            raise ValueError("The data is tokenized already. Name its tokenizer: --tokenizer_name.")
        tokenizer = new_tokenizer(corpus.train, job, length)
    collator = _collator(job, tokenizer, published)

    set_seed(job.training.seed)
    model = (
        load_model(saved_model, tokenizer, job)
        if saved_model
        else new_model(tokenizer, length, job)
    )
    limit = position_limit(model)
    if job.data.max_seq_length is None:
        if tokenized and not job.data.packing:
            length = limit or tokenizer.model_max_length
        elif job.model.model_name_or_path:
            length = min(tokenizer.model_max_length, limit or 1024, 1024)
        else:
            length = min(length, limit or length)
    if limit is not None and length > limit:
        raise ValueError(
            f"--max_seq_length {length} is beyond the model's {limit} positions. Use at most that."
        )

    with job.training.main_process_first():
        corpus = rows.prepare(corpus, tokenizer, length, job)
    _check_one_batch_is_left(corpus.train, job)
    train, validation = (p if p is None else rows.census(p, collator.vocabulary) for p in corpus)
    longest = max(part.longest for part in (train, validation) if part is not None)
    if longest > length:
        warnings.warn(
            f"Rows of up to {longest} tokens are cut to {length}. --packing keeps every token.",
            stacklevel=2,
        )
    fixed_width = job.data.pad_to_max_length or job.training.torch_compile
    collator.max_length, collator.padding = length, "max_length" if fixed_width else "longest"
    multiple = collator.pad_to_multiple_of or 1
    if limit is not None and -(-length // multiple) * multiple > limit:
        raise ValueError(
            f"--pad_to_multiple_of {multiple} pads rows beyond the model's {limit} positions. "
            "Lower --max_seq_length."
        )

    guess = None if train is None else log_frequencies(train.counts, collator)
    if saved_model is None and guess is not None:
        start_locally(model, guess)
    return Setup(model, collator, corpus, guess)


def _check_one_batch_is_left(train: Any, job: Job) -> None:
    args = job.training
    drops = job.do_train and args.dataloader_drop_last and has_length(train)
    if drops and len(train) < args.train_batch_size * args.world_size:
        raise ValueError(
            f"The {len(train)} training rows fill no batch, and short batches are dropped. Add "
            "text or lower --per_device_train_batch_size."
        )


def _saved_collator(job: Job, checkpoint: Path | None) -> MLMCollator | None:
    name = checkpoint or job.model.collator_name_or_path
    if name is None:
        return None
    download = {"cache_dir": job.model.cache_dir, "token": job.model.token}
    return MLMCollator.from_pretrained(name, return_tensors="pt", **download, **job.masking)


def _existing_tokenizer(job: Job, checkpoint: Path | None, published: MLMCollator | None) -> Any:
    name = (
        str(checkpoint) if checkpoint else job.model.tokenizer_name or job.model.model_name_or_path
    )
    if name:
        return load_tokenizer(name, job)
    return published and published.tokenizer


def _collator(job: Job, tokenizer: Any, published: MLMCollator | None) -> MLMCollator:
    if published is None:
        return MLMCollator(tokenizer, **job.masking)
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
