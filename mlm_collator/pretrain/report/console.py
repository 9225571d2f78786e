"""What a run prints while it works: what it is about to do, and one-line warnings."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from logging import LogRecord
from typing import Any

import datasets
import numpy as np
import torch
from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
from transformers import (
    PreTrainedModel,
    Trainer,
    TrainingArguments,
)
from transformers.trainer_utils import has_length
from transformers.utils import logging

from ...corpus.selection import Corpus
from ...models.loading import quiet_peft
from ...ragged import Array
from ...vocabulary.ids import spelled
from ..setup.build import Setup
from ..trainer import RunTrainer

# Trainer's remarks on a checkpoint that call for no action. The run makes its own checks of these.
_NOISE = (
    "There were missing keys in the checkpoint",  # tied weights
    "There were unexpected keys in the checkpoint",  # carried ones, such as a pooler
    "There seems not to be a single sample",  # a run that is resumed at its end
    "The best checkpoint",
    "Warning: The following arguments do not match",
)
_WHY_LEFT_OUT = (
    "training has copies",
    "the model was trained on them before",
    "the model may have been trained on them",
)
_SHOWN_SOURCES, _SHOWN_CHARACTERS, _SHOWN_TOKENS = 4, 200, 16


@contextmanager
def tidy(*, is_main: bool) -> Iterator[None]:
    """Show warnings only on the main process, and of the libraries' bars only downloads."""
    with warnings.catch_warnings(), quiet_peft(), ExitStack() as undo:
        if not is_main:
            warnings.simplefilter("ignore", UserWarning)
        for name in ("transformers.trainer", "transformers.trainer_utils"):
            logging.get_logger(name).addFilter(_matters)
            undo.callback(logging.get_logger(name).removeFilter, _matters)
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            undo.callback(datasets.enable_progress_bars)
        if logging.is_progress_bar_enabled() and not are_progress_bars_disabled():
            logging.disable_progress_bar()  # which turns off the Hub's too
            undo.callback(logging.enable_progress_bar)
            enable_progress_bars()
        yield


def _matters(record: LogRecord) -> bool:
    return not record.getMessage().startswith(_NOISE)


def describe_model(model: PreTrainedModel) -> str:
    total, trainable = model.num_parameters(), model.num_parameters(only_trainable=True)
    part = f", of which {trainable:,} train" if 0 < trainable < total else ""
    return f"{model.config.model_type}, {total:,} parameters{part}"


def describe_data(corpus: Corpus) -> str:
    parts = []
    if has_length(corpus.train) and corpus.counts is not None:
        parts.append(f"{len(corpus.train):,} rows, {corpus.counts.sum():,.0f} tokens")
    elif corpus.train is not None:
        parts.append("a stream of rows, whose tokens are not counted ahead")
    if corpus.validation is not None:
        sample = ", drawn from all over the held-out text" if corpus.scored.is_sample else ""
        parts.append(f"{len(corpus.validation):,} rows to evaluate on{sample}")
    for count, reason in zip(corpus.scored.left_out, _WHY_LEFT_OUT, strict=True):
        if count:
            parts.append(f"{count:,} held-out text(s) left out, as {reason}")
    return "; ".join(parts)


def describe_reading(corpus: Corpus) -> str:
    """A long text counts once for each of its passages."""
    read = f"{corpus.tally.texts:,} texts" if corpus.tally.texts else "token ids"
    columns = f", from the column(s) {', '.join(map(repr, corpus.columns))}"
    return "a sample of " * corpus.is_sampled + read + columns * bool(corpus.columns)


def opening(setup: Setup, trainer: Trainer) -> str:
    """The opening lines. The number of steps is known only once training has begun."""
    args, state, corpus = trainer.args, trainer.state, setup.corpus
    lines = {"model": describe_model(setup.model), "read": describe_reading(corpus)}
    if setup.tokenizer_findings:
        lines["tokenizer"] = setup.tokenizer_findings
    lines["data"] = describe_data(corpus)
    if state.max_steps:
        rows = trainer.get_total_train_batch_size(args)
        resumed = f", resuming after step {state.global_step:,}" if state.global_step else ""
        rate = f"learning rate {args.learning_rate:.3g}"
        lines["training"] = f"{state.max_steps:,} steps of {rows:,} rows, {rate}{resumed}"
    lines["device"] = f"{_device(args)}, {precision(trainer)}"
    lines["rows"] = _describe_rows(corpus, setup.packed_lengths)
    shown = [*lines.items(), *_first_rows(corpus, trainer.processing_class)]
    return "\n".join(f"{title:<10}{line}" for title, line in shown)


def _describe_rows(corpus: Corpus, packed_lengths: Array | None) -> str:
    """How long they are, and what was cut off to make them."""
    tally, is_sample = corpus.tally, corpus.is_sampled
    length = f"up to {corpus.longest:,} tokens a row"
    if packed_lengths is not None:
        median, high = np.percentile(packed_lengths, [50, 99])
        length = (
            f"packed from sequences with a median of {median:,.0f} tokens, and 99% of at most "
            f"{high:,.0f}"
        )
    elif has_length(corpus.train) and corpus.counts is not None:
        length = f"{corpus.counts.sum() / len(corpus.train):,.1f} tokens a row on average"
    unread = round(tally.unread * tally.tokens / max(tally.characters, 1))
    cut_off, tokens = tally.cut_off + unread, tally.tokens + unread
    if not tokens:
        return length
    if not cut_off:
        return f"{length}; none cut off in a sample" if is_sample else f"{length}; none cut off"
    part = f"about {cut_off:,}" if unread else f"{cut_off:,}"
    whole = f"a sample of {tokens:,}" if is_sample else f"{tokens:,}"
    share = f"{part} of {whole} tokens ({cut_off / tokens:.0%})"
    return f"{length}; {share} cut off, which --packing would keep"


def _first_rows(corpus: Corpus, tokenizer: Any) -> Iterator[tuple[str, str]]:
    """Each source's first row, decoded and as tokens. A glance shows a file that was misread."""
    for name, ids in islice(corpus.first_rows.items(), _SHOWN_SOURCES):
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[:_SHOWN_CHARACTERS]} ..."
        # A corpus must not be able to send the terminal a control sequence.
        text = "".join(
            c if c.isprintable() or c in "\u200c\u200d" else ascii(c)[1:-1] for c in text
        )
        yield "first row", f"{name}: {text}" if len(corpus.first_rows) > 1 else text
        tokens = " | ".join(spelled(tokenizer, token) for token in ids[:_SHOWN_TOKENS])
        yield "", f"{tokens} ..." if len(ids) > _SHOWN_TOKENS else tokens


def precision(trainer: Trainer) -> str:
    if isinstance(trainer, RunTrainer) and trainer.manager.record.cpu_bfloat16:
        return "bf16"
    mixed = trainer.accelerator.mixed_precision
    return str(trainer.model.dtype).removeprefix("torch.") if mixed == "no" else mixed


def _device(args: TrainingArguments) -> str:
    if args.device.type == "cpu":
        device = f"CPU, {torch.get_num_threads()} thread(s)"
    else:
        is_cuda = args.device.type == "cuda"
        device = torch.cuda.get_device_name(args.device) if is_cuda else args.device.type
    processes = f" in each of {args.world_size} processes" if args.world_size > 1 else ""
    return device + processes
