"""One run, from the parsed flags to the saved model and its scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerCallback

from ..evaluation.metrics import Measurement
from . import callbacks, distributed
from .arguments import Job
from .checkpoints import resume
from .checkpoints.files import ADAPTER, CARD, PLOT
from .checkpoints.manager import CheckpointManager, results_text, save_scores
from .checkpoints.record import BEFORE
from .flags import DATA_FLAGS
from .report import console, model_card, scores
from .report.samples import samples
from .report.scores import Scores
from .setup import lora, recipe
from .setup.build import Setup, set_up
from .setup.data import CORPUS, Data
from .trainer import Evaluator, RunTrainer


def run(job: Job) -> None:
    args = job.training
    with console.tidy(is_main=args.process_index == 0):
        distributed.use_the_cores(args)
        if job.data.is_builtin:
            _say(job, "No file was given, so the text is the prose in Python's own documentation.")
        if job.prepare_only:
            _say(job, f"Prepared {console.describe_data(set_up(job, None).corpus)}.")
        elif job.do_train:
            distributed.check(job)
            recipe.check_scheduler(args)
            _train_into_folder(job)
        else:
            distributed.check(job)
            _evaluate_only(job)
    distributed.close()


def _train_into_folder(job: Job) -> None:
    load_data = cache(partial(Data.load, job))  # by the format that a run began in
    with CheckpointManager.claim(job) as manager:
        manager.find_start(lambda each: resume.differences(each, load_data(each.data_version)))
        data = load_data(manager.record.data_version)
        manager.protect(data.paths)
        manager.open_repository()
        if manager.is_finished:
            _say(job, f"This run is finished already. Its model is in {manager.path}.")
        else:
            _train(data, manager)
            saved = "The model, its tokenizer, collator, card and loss.png"
            _say(job, f"\n{saved} are in {manager.path}.")
        manager.finish()


def _resumed(data: Data, checkpoint: Path, settings: dict[str, Any], changed: set[str]) -> Data:
    """The data and the job, with what the checkpoint decides whatever the flags now say."""
    job = data.job
    if job.data.streaming and changed & {*DATA_FLAGS, CORPUS, "seed", "data_seed"}:
        job.training.ignore_data_skip = True  # the saved place is one in another stream
    objective, percentage = (
        settings.get(name, job.default(name))
        for name in ("objective", "validation_split_percentage")
    )
    model = replace(job.model, objective=objective)
    job = replace(job, model=model, data=replace(job.data, validation_split_percentage=percentage))
    return replace(data, job=job, checkpoint=checkpoint)


def _train(data: Data, manager: CheckpointManager) -> None:
    checkpoint = manager.checkpoint
    record, changed = resume.merge(manager.record, data)
    if checkpoint:
        data = _resumed(data, checkpoint, record.settings, changed)
        resume.check_split(manager.record, data)
    job, args = data.job, data.job.training
    setup = set_up(job, checkpoint, data)
    if not checkpoint:
        record = recipe.chosen(record, job, setup.model)
    manager.record = replace(record, held_out=data.split_identity)
    manager.reserve(_particular_names(setup))
    if job.do_eval and setup.corpus.validation is None:
        job = replace(job, do_eval=False)
        why = (
            "none of the run's held-out texts" if checkpoint else "too few distinct texts to split"
        )
        _say(job, f"The corpus has {why}. The run trains on all of it, and has no held-out score.")
    recipe.set_defaults(job, record, setup.model)
    if args.ddp_find_unused_parameters is None and setup.model.config.model_type == "bert":
        # Looking for them costs time, and BERT has one only if its output layer is untied.
        args.ddp_find_unused_parameters = not setup.model.config.tie_word_embeddings
    trainer = RunTrainer(manager, data, **_trainer_arguments(job, setup))

    def begin() -> None:
        if checkpoint:
            recipe.rescale(trainer, rate_was_given="learning_rate" in job.given)
            callbacks.find_the_best(trainer.state, checkpoint)
            if (checkpoint / BEFORE).exists():
                trainer.before = Measurement.load(checkpoint / BEFORE)
        _open(job, setup, trainer)
        if job.do_eval and job.model.model_name_or_path and not checkpoint:
            # Not earlier: FSDP and DeepSpeed can evaluate only once training has set them up.
            manager.record = replace(manager.record, before=scores.evaluate(trainer))
            trainer.before = trainer.measurement

    trainer.add_callback(_AtTrainBegin(begin))
    if patience := job.adaptation.early_stopping_patience:
        trainer.add_callback(callbacks.Patience(patience))
    with console.progress(trainer):
        metrics = trainer.train(checkpoint and str(checkpoint)).metrics
        result = _report(job, setup, trainer) if job.do_eval else None
    # Trainer's figure leaves out the steps before a resume, and takes in those that were skipped.
    if checkpoint or not math.isfinite(metrics["train_loss"]):
        metrics |= _logged_loss(trainer.state.log_history)
    _finish(job, setup, trainer, metrics, result)


def _particular_names(setup: Setup) -> list[str]:
    """What this model and its tokenizer may save, beyond the files of every run."""
    assert setup.collator.tokenizer is not None
    names = list(setup.collator.tokenizer.vocab_files_names.values())
    return [*names, ADAPTER] if lora.is_adapted(setup.model) else names


def _logged_loss(history: list[dict[str, Any]]) -> dict[str, float]:
    """Each log is the mean over the steps since the one before."""
    logs = [(entry["step"], entry["loss"]) for entry in history if "loss" in entry]
    steps, losses = np.reshape(logs, (-1, 2)).T
    weights = np.diff(steps, prepend=0) * np.isfinite(losses)
    mean = weights @ np.where(weights, losses, 0) / (weights.sum() or 1)
    return {"train_loss": float(mean)} if weights.any() else {}


def _finish(
    job: Job, setup: Setup, trainer: RunTrainer, metrics: dict[str, float], result: Scores | None
) -> None:
    """Save the adapter, if there is one, and then the model with its results."""
    text, state = model_card.model_card(job, setup, trainer, result), trainer.state
    results = {"train": metrics} | ({"eval": result.flat()} if result else {})
    results["all"] = {name: value for each in results.values() for name, value in each.items()}

    def add_card(folder: Path) -> None:
        trainer.complete(folder)
        (folder / CARD).write_text(text, encoding="utf-8")

    def add_results(folder: Path) -> None:
        add_card(folder)
        for kind, values in results.items():
            (folder / f"{kind}_results.json").write_text(results_text(values))
        baseline = result.baseline["loss"] if result and result.baseline else None
        kept = callbacks.kept_step(job.training, state)
        scores.loss_figure(state.log_history, baseline, kept).savefig(folder / PLOT, dpi=120)

    if lora.is_adapted(trainer.model):
        trainer.manager.save_adapter(trainer.write_model, add_card)
        trainer.merge_adapter()
    trainer.manager.save_model(trainer.write_model, add_results)


def _evaluate_only(job: Job) -> None:
    setup = set_up(job, None)
    trainer = Evaluator(**_trainer_arguments(job, setup))
    _open(job, setup, trainer)
    with console.progress(trainer):
        result = _report(job, setup, trainer)
    if "output_dir" in job.given:
        _say(job, f"\nThe scores are in {save_scores(job, result.flat())}.")


def _trainer_arguments(job: Job, setup: Setup) -> dict[str, Any]:
    return {
        "model": setup.model,
        "args": job.training,
        "data_collator": setup.collator,
        "train_dataset": setup.corpus.train,
        "eval_dataset": setup.corpus.validation,
        "fast_model": job.model.fast_model,
        "processing_class": setup.collator.tokenizer,
    }


def _open(job: Job, setup: Setup, trainer: Evaluator) -> None:
    _say(job, console.opening(setup.model, setup.corpus, trainer))
    if job.adaptation.add_tokens and not trainer.state.global_step:
        _say(
            job, f"Added {setup.added_tokens:,} token(s). Every score is of a model that has them."
        )


def _report(job: Job, setup: Setup, trainer: Evaluator) -> Scores:
    result = scores.score(trainer, setup)
    shown = samples(job.model.objective, trainer.model, setup.collator, setup.corpus.validation)
    parts = [
        result.table("after training" if job.do_train else "the model"),
        "\n".join(shown),
        result.change and result.change.token_table(5),
        job.do_train and callbacks.outcome(job.training, trainer.state),
        job.do_train and result.verdict(),
    ]
    _say(job, "".join(f"\n{part}\n" for part in parts if part).removesuffix("\n"))
    return result


def _say(job: Job, text: str) -> None:
    if job.training.process_index == 0:
        print(text, flush=True)


class _AtTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.action()
