"""One run, from the parsed flags to the saved model and its scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerCallback

from ... import durable
from ...evaluation.metrics import Measurement
from . import (
    card,
    console,
    launch,
    lora,
    outputs,
    publishing,
    ranks,
    recipe,
    resuming,
    schedule,
    scores,
    stopping,
    summary,
)
from .arguments import Job
from .assembly import Setup, set_up
from .checkpoints import BEFORE, Record, checkpoints
from .data import Data
from .groups import DATA_FLAGS
from .outputs import ADAPTER, OutputFolder
from .resuming import Start
from .samples import samples
from .scores import Scores
from .trainer import Evaluator, RunTrainer


def run(job: Job) -> None:
    args = job.training
    with console.tidy(is_main=args.process_index == 0):
        launch.use_the_cores(args)
        if job.data.is_builtin:
            _say(job, "No file was given, so the text is the prose in Python's own documentation.")
        if job.prepare_only:
            _say(job, f"Prepared {console.describe_data(set_up(job, None).corpus)}.")
        elif job.do_train:
            launch.check(job)
            schedule.check_scheduler(args)
            _train_into_folder(job)
        else:
            launch.check(job)
            _evaluate_only(job)
    ranks.close()


def _train_into_folder(job: Job) -> None:
    args = job.training
    with outputs.claim(args) as folder:
        start = resuming.find_start(job, folder)
        if start is None:
            _say(job, f"This run is finished already. Its model is in {folder.path}.")
        else:
            _train(job, folder, start)
            _say(
                job,
                f"\nThe model, its tokenizer, collator, card and loss.png are in {folder.path}.",
            )
        ranks.run_on(folder.writes, lambda: _remove_superseded(job, folder))
        ranks.run_on(args.push_to_hub and args.process_index == 0, lambda: publishing.push(args))


def _train(job: Job, folder: OutputFolder, start: Start) -> None:
    args, data = job.training, Data.load(job, first_rows=start.record.first_rows)
    record, changed = resuming.compare(job, start, data.identity)
    if job.data.streaming and changed & {*DATA_FLAGS, resuming.CORPUS, "seed", "data_seed"}:
        args.ignore_data_skip = True  # the saved place is one in another stream
    if start.checkpoint:  # whose objective stays, whether or not the flag is given again
        job = replace(
            job, model=replace(job.model, objective=record.settings.get("objective", "mlm"))
        )
    setup = set_up(job, start.checkpoint, data)
    if not start.checkpoint:
        record = recipe.chosen(record, job, setup.model)
    if lora.is_adapted(setup.model) and any(ranks.on_any(folder.holds_foreign_adapter())):
        raise ValueError(f"{folder.path / ADAPTER} is in the way of the new adapter. Move it.")
    recipe.set_defaults(job, record, setup.model)
    if args.ddp_find_unused_parameters is None and setup.model.config.model_type == "bert":
        # Looking for them costs time, and BERT has one only if its output layer is untied.
        args.ddp_find_unused_parameters = not setup.model.config.tie_word_embeddings
    trainer = RunTrainer(folder, record, **_trainer_arguments(job, setup))

    def begin() -> None:
        if start.checkpoint:
            schedule.rescale(trainer, rate_was_given="learning_rate" in job.given)
            stopping.find_the_best(trainer.state, start.checkpoint)
            if (start.checkpoint / BEFORE).exists():
                trainer.before = Measurement.load(start.checkpoint / BEFORE)
        _open(job, setup, trainer)
        if job.do_eval and job.model.model_name_or_path and not start.checkpoint:
            # Not earlier: FSDP and DeepSpeed can evaluate only once training has set them up.
            trainer.record = replace(trainer.record, before=scores.evaluate(trainer))
            trainer.before = trainer.measurement

    trainer.add_callback(_AtTrainBegin(begin))
    if patience := job.adaptation.early_stopping_patience:
        trainer.add_callback(stopping.Patience(patience))
    with console.progress(trainer):
        metrics = trainer.train(start.checkpoint and str(start.checkpoint)).metrics
        result = _report(job, setup, trainer) if job.do_eval else None
    # Trainer's figure leaves out the steps before a resume, and takes in those that were skipped.
    if start.checkpoint or not math.isfinite(metrics["train_loss"]):
        metrics |= _logged_loss(trainer.state.log_history)
    _finish(job, setup, trainer, metrics, result)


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
    """The model and its results appear together, so a folder with a model is a finished run's."""
    folder, written = trainer.folder, trainer.folder.partial / "model"
    state, text = trainer.state, card.model_card(job, setup, trainer, result)
    with trainer.writing("the model"):
        if lora.is_adapted(trainer.model):
            _save_adapter(trainer, text)
            trainer.merge_adapter()
        trainer.save_unpushed(written)
        if folder.writes:
            scores.write_results(
                written, train=metrics, **{"eval": result.flat()} if result else {}
            )
            baseline = result.baseline["loss"] if result and result.baseline else None
            kept = stopping.kept_step(job.training, state)
            summary.loss_figure(state.log_history, baseline, kept).savefig(
                written / "loss.png", dpi=120
            )
            if card.may_replace(folder.path / card.CARD):
                (written / card.CARD).write_text(text, encoding="utf-8")
        trainer.complete(written)
        if folder.writes:
            folder.replace_model(written)
    ranks.wait()


def _save_adapter(trainer: RunTrainer, text: str) -> None:
    folder, written = trainer.folder, trainer.folder.partial / ADAPTER
    trainer.save_unpushed(written)
    if folder.writes:
        (written / card.CARD).write_text(text, encoding="utf-8")
    trainer.complete(written)
    if folder.writes:
        folder.add_folder(written)


def _remove_superseded(job: Job, folder: OutputFolder) -> None:
    """Now that the model is whole: what other runs saved, and any unasked-for checkpoint."""
    folder.remove_others_work(Record.read(folder.path).run)
    if job.training.save_strategy == "no":
        for checkpoint in checkpoints(folder.path):
            durable.remove(checkpoint.path)


def _evaluate_only(job: Job) -> None:
    setup = set_up(job, None)
    trainer = Evaluator(**_trainer_arguments(job, setup))
    _open(job, setup, trainer)
    with console.progress(trainer):
        result = _report(job, setup, trainer)
    if "output_dir" in job.given and job.training.should_save:
        scores.write_results(Path(job.training.output_dir), eval=result.flat())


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
        job.do_train and stopping.outcome(job.training, trainer.state),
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
