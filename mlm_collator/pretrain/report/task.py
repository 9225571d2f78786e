"""`--task_file`: keeps a task's test texts out of training, and judges the saved model by them."""

from __future__ import annotations

import inspect
import json
from dataclasses import fields
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from transformers import set_seed

from ...corpus.cache import digest
from ...corpus.copies.keys import copy_key
from ...corpus.copies.overlap import Search, Verdict
from ...corpus.copies.windows import Windows, codes_of, window_length
from ...corpus.sources import sample
from ...corpus.texts import Texts
from ...corpus.tokenize import Encoder
from ...evaluation.tasks.advice import advising, as_task_options
from ...evaluation.tasks.evaluate import Tuning, judge
from ...evaluation.tasks.fine_tune import fine_tune, trainable_copy
from ...evaluation.tasks.report import TaskReport
from ...evaluation.tasks.rows import encode
from ...evaluation.tasks.task import Task
from ...fast.attention.own_flash import without_flash
from ...hub.card import code_block
from ...models.loading import encoder_of, load_encoder, own_tokenizer, tokenizer_of
from ...ragged import Ragged
from ...vocabulary import Vocabulary
from .. import distributed
from ..arguments import Job
from ..setup.build import Setup
from ..setup.data import Data
from .scores import margins

BEFORE, AFTER = "the starting model", "the trained model"
CARD_HEADING = "\n## Task\n"

_READING_OPTIONS = list(inspect.signature(Task.read).parameters)[2:]
_TUNING_OPTIONS = [option.name for option in fields(Tuning)]
_LISTS = ("text_column", "learning_rates")
_REHEARSED_TOKENS = 16
_SEARCHED = 2**28  # characters of the corpus, in which the test texts are sought


class JobTask(NamedTuple):
    task: Task
    tuning: Tuning

    @property
    def test_keys(self) -> frozenset[int]:
        return frozenset(key for example in self.task.test for key in example.key)

    @property
    def identity(self) -> str:
        """Checkpoints store it."""
        return digest(sorted(self.test_keys))


def read(job: Job) -> JobTask | None:
    if not (paths := job.adaptation.task_file):
        return None
    options: dict[str, Any] = {
        "encoding": job.data.encoding,
        "progress": not job.training.disable_tqdm,
    }
    if paths[0] in job.data.train_names:  # one file is read in one way
        options |= {name: job.given[name] for name in ("separator", "quotes") if name in job.given}
    options |= dict(map(_parsed_option, job.adaptation.task_options or ()))
    tuning = Tuning(**{name: options.pop(name) for name in _TUNING_OPTIONS if name in options})
    with advising(as_task_options):
        return JobTask(Task.read(*paths, **options), tuning)


def _parsed_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or name not in (known := _READING_OPTIONS + _TUNING_OPTIONS):
        raise ValueError(f"--task_options takes name=value for one of {known}, got {text!r}.")
    if name in _LISTS:
        return name, [_parsed_value(item) for item in value.strip("[]").split(",")]
    return name, value if name in ("encoding", "separator") else _parsed_value(value)


def _parsed_value(text: str) -> Any:
    text = text.strip()
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


def rehearse(given: JobTask, setup: Setup, job: Job) -> None:
    """Fine-tune a model with its own code for one step, so that it cannot fail after training."""
    model = setup.model
    if not job.model.trust_remote_code or distributed.sharding(job.training):
        return
    try:
        rows = encode(given.task.train[:2], setup.collator.tokenizer, _REHEARSED_TOKENS)
        targets = np.zeros(sum(row.label_count for row in rows), np.int64)
        encoder = trainable_copy(encoder_of(model), rows)
        with without_flash(encoder):
            fine_tune(encoder, rows, targets, 2, learning_rate=0, steps=1, seed=0)
    except Exception as error:  # its code may raise anything
        raise ValueError(
            f"A {model.config.model_type} model cannot be fine-tuned on a task here "
            f"({type(error).__name__}: {error}). Drop --task_file."
        ) from None


def judge_run(given: JobTask, data: Data, folder: Path) -> TaskReport:
    job, saved = data.job, str(folder)
    encoder, tokenizer = load_encoder(saved, **job.model.hub_arguments(saved)), tokenizer_of(saved)
    task = _without_pretrained_texts(given.task, data, tokenizer)
    models = {BEFORE: _start(job, encoder, tokenizer), AFTER: (encoder, tokenizer)}
    return judge(task, models, given.tuning)


def _start(job: Job, trained: Any, tokenizer: Any) -> tuple[Any, Any]:
    """The pretrained model as it was named, or else an untrained one like the trained."""
    if name := job.model.model_name_or_path:
        hub = job.model.hub_arguments(name)
        return load_encoder(name, **hub), own_tokenizer(name, **hub) or tokenizer
    set_seed(job.training.seed)
    return type(trained)(trained.config).to(trained.device), tokenizer


def _without_pretrained_texts(task: Task, data: Data, tokenizer: Any) -> Task:
    """A test text may stand within a longer one, or the run may have begun without the task."""
    encoder, vocabulary = Encoder(tokenizer), Vocabulary.from_tokenizer(tokenizer)

    def ids_of(items: list[Any]) -> Ragged:
        if not isinstance(items[0], str):
            return Texts.of_rows(pa.Table.from_pylist(items)).ids(vocabulary)
        ids, sizes = encoder([" " + text for text in items])
        return Ragged.of_sizes(sizes, ids)

    texts = [" ".join(example.whole_texts) for example in task.test]
    tested = ids_of(texts)
    counts = np.bincount(tested.values, minlength=vocabulary.size)
    length = window_length([counts], vocabulary, sum(map(len, texts)) / max(counts.sum(), 1))
    hashed = partial(Windows.of, length=length, codes=codes_of(tokenizer.get_vocab()))
    search = Search(hashed(tested))
    test_keys = {key for example in task.test for key in example.key}
    trained_keys: set[int] = set()
    items = data.passages.of(sample(data.sources.train, None, _SEARCHED))
    while batch := list(islice(items, 1024)):
        search.scan(hashed(ids_of(batch)))
        if not data.is_tokenized:
            trained_keys |= test_keys.intersection(map(copy_key, batch))

    copies = Verdict.of(search.held_out, search.counts).is_copy
    fresh = [
        example
        for example, is_copy in zip(task.test, copies, strict=True)
        if not is_copy and trained_keys.isdisjoint(example.key)
    ]
    return task.tested_on(fresh, "stand in the corpus that the model was pretrained on")


def flat(report: TaskReport) -> dict[str, float]:
    """For all_results.json."""
    found = {"before": report[BEFORE], "after": report[AFTER], "change": report.differences[AFTER]}
    intervals = {
        f"task_{name}_{metric}": getattr(scores, metric)
        for name, scores in found.items()
        for metric in report.baseline
    }
    values = {name: interval.value for name, interval in intervals.items()}
    baseline = {f"task_baseline_{metric}": value for metric, value in report.baseline.items()}
    return values | margins(**intervals) | baseline


def card_section(report: TaskReport) -> str:
    return f"{CARD_HEADING}\n{code_block(str(report))}\n"
