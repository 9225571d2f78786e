"""`--task_file`: judges the saved model against its start, by a labelled task."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers import set_seed

from ...corpus.reading import Reading
from ...evaluation.task import Task
from ...evaluation.task_report import TaskReport
from ...models.loading import load_encoder, own_tokenizer, tokenizer_of
from ..arguments import Job
from .scores import margins

BEFORE, AFTER = "the starting model", "the trained model"


def read(job: Job) -> Task | None:
    if not job.adaptation.task_file:
        return None
    train, test, *_ = *job.adaptation.task_file, None
    return Task.read(str(train), test, Reading(job.data.encoding))


def judge(job: Job, task: Task, folder: Path) -> TaskReport:
    saved = str(folder)
    trained = load_encoder(saved, **job.model.hub_arguments(saved)), tokenizer_of(saved)
    models = {BEFORE: _start(job, *trained), AFTER: trained}
    return task.evaluate(models, progress=not job.training.disable_tqdm)


def _start(job: Job, trained: Any, tokenizer: Any) -> tuple[Any, Any]:
    """The pretrained model as it was named, or else an untrained one like the trained."""
    if name := job.model.model_name_or_path:
        hub = job.model.hub_arguments(name)
        return load_encoder(name, **hub), own_tokenizer(name, **hub) or tokenizer
    set_seed(job.training.seed)
    return type(trained)(trained.config).to(trained.device), tokenizer


def flat(report: TaskReport) -> dict[str, float]:
    """For all_results.json."""
    found = {"before": report[BEFORE], "after": report[AFTER], "change": report.differences[AFTER]}
    intervals = {
        f"task_{name}_{metric}": getattr(scores, metric)
        for name, scores in found.items()
        for metric in ("accuracy", "macro_f1")
    }
    return {name: each.value for name, each in intervals.items()} | margins(**intervals)
