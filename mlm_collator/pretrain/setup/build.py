"""Sets a job up: its parts, its rows, and the checks of each against the others."""

from __future__ import annotations

import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.trainer_utils import has_length

from ...collators.base import Collator
from ...collators.weights import TokenWeights
from ...columns import MASK_WEIGHTS
from ...corpus.selection import Corpus
from ...fast.batch_layout import position_limit
from ...models.adapt import terms
from ...models.scratch.count_init import log_frequencies
from ...objectives.sentinels import as_plain_text
from ...objectives.span_corruption import SpanCorruptionCollator
from ...ragged import Array
from .. import distributed
from ..arguments import Job
from ..checkpoints.carried import Carried
from ..checkpoints.record import RECORD
from . import adapt, budget, parts, recipe
from .data import Data
from .model import (
    check_it_runs,
    check_it_saves,
)


class Setup(NamedTuple):
    model: PreTrainedModel
    collator: Collator
    corpus: Corpus
    log_frequencies: torch.Tensor | None  # of the training tokens
    added_tokens: int
    carried: Carried
    start: adapt.Start
    tokenizer_findings: str  # what was read, declared and added, if the user's was not complete
    packed_lengths: Array | None  # of the sequences in a sample of the training rows


def set_up(job: Job, checkpoint: Path | None, data: Data | None = None) -> Setup:
    """Build all that the Trainer needs. What can be refused is tried before tokenizing."""
    data = data or Data.load(job)
    length = job.data.max_seq_length or (64 if job.data.is_builtin else 128)
    weighted_terms = terms.read_terms(job.adaptation.weight_terms, job.adaptation.term_weight)
    pretrained = job.model.model_name_or_path
    is_new = not (checkpoint or pretrained)

    # The tokenizer, the collator and the model.
    if checkpoint:
        built = parts.resumed(checkpoint, job, length)
    elif pretrained:
        built = parts.pretrained(pretrained, data, length)
    else:
        built = parts.new(data, length)
    model, collator, tokenizer = built.loaded.model, built.collator, built.collator.tokenizer
    assert tokenizer is not None
    length = _row_length(job, length, model, collator, is_tokenized=data.is_tokenized)
    if is_new and job.training.device.type == "cpu":  # others may need their kernels
        check_it_runs(model, [len(tokenizer) - 1] * min(length, 64))
    if job.do_train and not job.prepare_only:
        check_it_saves(model, tokenizer)

    # The rows.
    job.announce("Preparing the rows", has_bar=True)
    respelled = {}
    if isinstance(collator, SpanCorruptionCollator):
        _check_span_rows(job, collator, length, position_limit(model))
        if sentinels := collator.span_plan.sentinels.tolist():
            respelled = as_plain_text(tokenizer, sentinels)

    corpus = data.rows(tokenizer, collator.vocabulary, length, respelled)
    _check_one_batch_is_left(corpus.train, job)
    _check_evaluation(corpus, job)
    if corpus.longest > length:
        warnings.warn(
            f"Rows of up to {corpus.longest} tokens are cut to {length}. --packing keeps every "
            "token.",
            stacklevel=2,
        )
    fixed_width = job.data.pad_to_max_length or job.training.torch_compile
    collator.max_length = length
    collator.padding = "max_length" if fixed_width else "longest"
    if job.do_train:
        trained_length = min(length, corpus.longest) if data.is_tokenized else length
        knows_longer = not is_new and tokenizer.model_max_length > trained_length
        if not knows_longer:
            tokenizer.model_max_length = trained_length
    if built.new_terms:
        first_new_id = len(tokenizer) - built.added_tokens
        terms.check_use(tokenizer, first_new_id, built.new_terms, data.sources.train)

    if weighted_terms or job.adaptation.rare_token_power:
        _set_weights(job, collator, weighted_terms, corpus, resumed=checkpoint is not None)
    if corpus.validation is not None and MASK_WEIGHTS in corpus.validation.column_names:
        unweighted = corpus.validation.remove_columns(MASK_WEIGHTS)
        corpus = corpus._replace(scored=corpus.scored._replace(rows=unweighted))

    # The weights that start from the text.
    guess = None if corpus.counts is None else log_frequencies(corpus.counts, collator)
    if is_new and guess is not None and not job.prepare_only:
        recipe.start(model, collator, corpus, guess, job)
    start = adapt.Start()
    if pretrained and not (checkpoint or job.prepare_only):
        start = adapt.fit_new_parts(built.loaded, built.replaced_tokenizer, collator, corpus, data)
    lengths = _packed_lengths(job, corpus, collator)
    added, carried, findings = built.added_tokens, built.loaded.carried, built.tokenizer_findings
    return Setup(model, collator, corpus, guess, added, carried, start, findings, lengths)


def _packed_lengths(job: Job, corpus: Corpus, collator: Collator) -> Array | None:
    if not job.data.packing or corpus.train is None or job.prepare_only:
        return None
    is_first = job.training.process_index == 0
    return distributed.run_on(is_first, lambda: budget.sequence_lengths(corpus.train, collator))[0]


def _check_span_rows(
    job: Job, collator: SpanCorruptionCollator, length: int, limit: int | None
) -> None:
    if job.data.packing:
        raise ValueError("Span corruption takes no packed rows. Drop --packing.")
    if limit is not None and length > (room := limit - collator.span_plan.longest_prefix):
        raise ValueError(
            f"With --mode_prefixes, rows may pass the model's {limit} positions. Set "
            f"--max_seq_length to at most {room}."
        )
    collator.check_length(length)


def _set_weights(
    job: Job, collator: Any, weighted: dict[str, float], corpus: Corpus, *, resumed: bool
) -> None:
    power = job.adaptation.rare_token_power
    weights = TokenWeights(terms.token_weights(collator.tokenizer, weighted, corpus.counts, power))
    if resumed and weights != (collator.options.token_weights or {}):
        warnings.warn("The token weights are new, and are used from here on.", stacklevel=2)
    collator.token_weights = weights


def _row_length(
    job: Job, length: int, model: PreTrainedModel, collator: Collator, *, is_tokenized: bool
) -> int:
    limit, tokenizer = position_limit(model), collator.tokenizer
    assert tokenizer is not None
    if job.data.max_seq_length is None:
        if is_tokenized and not job.data.packing:
            length = limit or tokenizer.model_max_length
        elif job.model.model_name_or_path:
            length = min(tokenizer.model_max_length, limit or 1024, 1024)
        else:
            length = min(length, limit or length)
    if limit is not None and length > limit:
        raise ValueError(
            f"--max_seq_length {length} is beyond the model's {limit} positions. Use at most that, "
            "or give a pretrained model more in a new run, with --extend_positions."
        )
    multiple = collator.options.pad_to_multiple_of or 1
    if limit is not None and math.ceil(length / multiple) * multiple > limit:
        raise ValueError(
            f"--pad_to_multiple_of {multiple} pads rows beyond the model's {limit} positions. "
            "Lower --max_seq_length."
        )
    return length


def _check_one_batch_is_left(train: Any, job: Job) -> None:
    args = job.training
    drops = job.do_train and args.dataloader_drop_last and has_length(train)
    if drops and len(train) < args.train_batch_size * args.world_size:
        raise ValueError(
            f"The {len(train)} training rows fill no batch, and short batches are dropped. Add "
            "text or lower --per_device_train_batch_size."
        )


def _check_evaluation(corpus: Corpus, job: Job) -> None:
    """Refuse a run that was asked to evaluate, beyond its closing score, and has no rows."""
    args = job.training
    is_needed = not job.do_train or args.eval_on_start or args.eval_strategy != "no"
    if job.do_eval and is_needed and corpus.validation is None:
        raise ValueError(f"There is nothing to evaluate on. {why_nothing_is_scored(corpus, None)}")


def why_nothing_is_scored(corpus: Corpus, checkpoint: Path | None) -> str:
    """The cause, and its remedy."""
    repeated, earlier, untested = left_out = corpus.scored.left_out
    if not any(left_out) and checkpoint:
        return "The corpus has none of the run's held-out texts."
    if not any(left_out):
        return (
            "The corpus has too few distinct texts to hold some out. Add text, or a "
            "--validation_file with other text."
        )
    if repeated >= max(earlier, untested):
        return (
            "Too few held-out rows are new to the model, as it trains on copies of their text. "
            "Remove the near-duplicates from the corpus, or give a --validation_file of other text."
        )
    if earlier >= untested:
        return (
            "Too few held-out rows are new to the model, as it was trained on their text before. "
            "Give a --validation_file of other text."
        )
    if checkpoint:
        return "The run's record tells too little of its training text to test the held-out text."
    return (
        "The starting model's record tells too little of its training text to test the held-out "
        f"text against. If you know that text to be new, start from a copy without {RECORD}."
    )
