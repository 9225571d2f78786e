"""How a run starts and learns by default: initial weights, optimizer, rate and schedule."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainingArguments, get_scheduler

from ...collators.base import Collator
from ...corpus.selection import Corpus
from ...models.scratch.attention_init import is_known, start_locally
from ...models.scratch.count_init import SAMPLE_TOKENS, sample, start_from_sample
from ...models.scratch.muon import default_rate, muon_optimizer
from .. import distributed
from ..arguments import Job
from ..checkpoints.record import Record
from ..flags import MUON
from . import lora

PRETRAINED_LEARNING_RATE = 5e-5
LORA_LEARNING_RATE = 5e-4
TINY_LEARNING_RATE = 2e-3  # for a new model of width 128. It falls to 1.4e-4 at BERT-base's 768.
_NEXT_PHASE = 0.25  # of a new model's default rate with Muon. See docs/guides/from_scratch.md.
_MOST_PASSES = 16  # over a small corpus, whose counts more would not change


def _starts_from_counts(job: Job, model: Any) -> bool:
    return not job.model.model_name_or_path and is_known(model)


def start(
    model: Any, collator: Collator, corpus: Corpus, log_frequencies: Tensor, job: Job
) -> None:
    """Set a new model's weights. One rank takes the sample, so that all count the same."""
    if not _starts_from_counts(job, model):
        start_locally(model, log_frequencies)
        return
    job.announce("Starting the weights from the text's counts")
    is_first = job.training.process_index == 0
    distinct = sum(int(census.counts.sum()) for census in corpus.censuses)
    tokens = min(SAMPLE_TOKENS, _MOST_PASSES * distinct)  # a mixture's stream never ends
    (sequences,) = distributed.run_on(is_first, lambda: sample(corpus.train, collator, tokens))
    start_from_sample(model, sequences, log_frequencies)


def chosen(record: Record, job: Job, model: Any) -> Record:
    """Note a new run's start and optimizer."""
    counts, sharding = _starts_from_counts(job, model), distributed.sharding(job.training)
    asks_for_muon = job.given.get("optim") == MUON
    if asks_for_muon and sharding:
        raise ValueError(f"Muon needs each matrix whole, and {sharding} shards them. Drop --optim.")
    muon = asks_for_muon or (counts and "optim" not in job.given and not sharding)

    from_scratch = True
    if start := job.model.model_name_or_path:
        earlier = Record.read(Path(start))
        from_scratch = earlier.from_scratch or earlier.counts
    return replace(record, from_scratch=from_scratch, counts=counts, muon=muon)


def learning_rate(job: Job, record: Record, model: Any) -> float:
    """The default rate. The record decides, so that a resumed run continues as it began."""
    if lora.is_adapted(model):
        return LORA_LEARNING_RATE
    if job.model.model_name_or_path:
        is_next_phase = record.muon and record.from_scratch
        return _NEXT_PHASE * default_rate(model) if is_next_phase else PRETRAINED_LEARNING_RATE
    if record.muon:
        return default_rate(model)
    return TINY_LEARNING_RATE * min(128 / model.config.hidden_size, 1) ** 1.5


def optimizer(model: Any, args: TrainingArguments) -> torch.optim.Optimizer:
    adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return muon_optimizer(model, args.learning_rate, weight_decay=args.weight_decay, **adam)


_DECAY = 0.1  # the share of the steps, in warmup_stable_decay


def scheduler_settings(args: TrainingArguments, steps: int) -> dict[str, object]:
    given = dict(args.lr_scheduler_kwargs or {})
    if args.lr_scheduler_type == "warmup_stable_decay":
        given.setdefault("num_decay_steps", max(round(steps * _DECAY), 1))
    return given


def check_scheduler(args: TrainingArguments) -> None:
    """Build the schedule on a stand-in, since Trainer does so only after the data is prepared."""
    name = args.lr_scheduler_type.value
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    try:
        get_scheduler(name, optimizer, 1, 100, scheduler_settings(args, 100))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"--lr_scheduler_type {name} cannot be set up ({error}). Give its settings as JSON in "
            "--lr_scheduler_kwargs."
        ) from None


def realign(scheduler: Any, peak_rate: float | None) -> None:
    """Put a resumed optimizer on this command's schedule, with any new `peak_rate`."""
    if not isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
        if peak_rate is not None:
            warnings.warn("This schedule keeps the checkpoint's learning rate.", stacklevel=2)
        return
    saved_peak, saved_rate = scheduler.base_lrs[0], scheduler.get_last_lr()[0]
    on_schedule = saved_peak * scheduler.lr_lambdas[0](scheduler.last_epoch)
    if peak_rate is not None and peak_rate != saved_peak:
        shares = [each / saved_peak if saved_peak else 1 for each in scheduler.base_lrs]
        scheduler.base_lrs = [peak_rate * share for share in shares]
        warnings.warn(
            f"--learning_rate is {peak_rate:g}, and was {saved_peak:g} in the checkpoint. The new "
            "one is used from here on, at the same point of the schedule.",
            stacklevel=2,
        )
    elif on_schedule == saved_rate:
        return
    scheduler.last_epoch -= 1
    scheduler.step()  # to the same step again
    if not math.isclose(on_schedule, saved_rate, rel_tol=0.01):
        warnings.warn(
            f"The learning rate jumps from {saved_rate:.3g} to {scheduler.get_last_lr()[0]:.3g} "
            f"after step {scheduler.last_epoch:,}, as its schedule has changed.",
            stacklevel=2,
        )
