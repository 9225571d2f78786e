"""One run of `train.py`, from the command line to the saved model. Read it top to bottom."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..corpus.split import HashSplit
from ..corpus.stream import RowStream
from ..models.loading import trusting_remote_code
from ..training.trainer import MLMTrainer
from . import callbacks, distributed
from .arguments import Job, parse
from .checkpoints import resume
from .checkpoints.files import ADAPTER, CARD, PLOT
from .checkpoints.held_out import StreamNotes
from .checkpoints.manager import CheckpointManager
from .checkpoints.record import DATA_VERSION
from .checkpoints.results import results_text, save_scores
from .report import console, phases, scores, task
from .report.model_card import Results, model_card
from .report.plot import loss_figure
from .report.progress import progress
from .report.samples import samples
from .report.scores import RunScores
from .report.task import JobTask
from .settle import settle
from .setup import lora, recipe
from .setup.build import Setup, set_up, why_nothing_is_scored
from .setup.data import Data
from .setup.model import restore_dropout
from .trainer import RunTrainer, for_evaluation

_FEW_LONG_SEQUENCES = 0.1  # as a share of the tokens
_ONLY_THE_LOSS = (
    "This is about the masked loss alone, which need not help a task. --task_file measures that."
)


def run(argv: Sequence[str]) -> None:
    job = parse(argv)
    is_main = job.training.process_index == 0
    with console.tidy(is_main=is_main), trusting_remote_code(job.model.trust_remote_code):
        distributed.use_the_cores(job.training)
        if job.data.is_builtin:
            _say(job, "No file was given, so the text is the prose in Python's own documentation.")
        if job.prepare_only:
            _prepare_only(job)
        elif job.do_train:
            distributed.check_launch(job)
            recipe.check_scheduler(job.training)
            job_task = task.read(job)  # now, so that a fault in its files costs no work
            with CheckpointManager.claim(job) as manager:
                data = _find_start(job, job_task, manager)
                if manager.is_finished:
                    _say(job, f"This run is finished already. Its model is in {manager.path}.")
                else:
                    _train(data, manager, job_task)
                if job_task is not None:
                    _judge(job_task, data, manager)
                manager.finish()
        else:
            distributed.check_launch(job)
            _evaluate_only(job)
    distributed.close()


def _prepare_only(job: Job) -> None:
    data, job_task = Data.load(job), task.read(job)
    if job_task is not None:
        data = data.without(job_task.test_keys, job_task.identity)
    corpus = set_up(job, None, data).corpus
    _say(job, f"Prepared {console.describe_data(corpus)}. Read {console.describe_reading(corpus)}.")


def _find_start(job: Job, job_task: JobTask | None, manager: CheckpointManager) -> Data:
    """Have the manager find where to start, and return the data as that run reads it."""
    data = Data.load(job)
    manager.find_start(data)
    manager.protect([*data.paths, *map(Path, job.adaptation.task_file or ())])
    manager.open_repository()

    # A task's test texts are kept out only of a run that has kept them out from its first step.
    is_new = not (manager.checkpoint or manager.is_finished)
    if job_task is not None and (is_new or manager.record.task == job_task.identity):
        return data.without(job_task.test_keys, job_task.identity)
    if manager.checkpoint and manager.record.task:
        warnings.warn(
            "The run has kept the test texts of a --task_file out of training. Without that file, "
            "it trains on them from here on.",
            stacklevel=2,
        )
    return data


def _train(data: Data, manager: CheckpointManager, job_task: JobTask | None) -> None:
    job, checkpoint = data.job, manager.checkpoint
    record, changed = resume.merge(manager.record, data)
    if checkpoint:
        data = resume.inherit(data, checkpoint, record, changed)
        job = data.job

    # Build the tokenizer, the collator, the model and the rows.
    setup = set_up(job, checkpoint, data)
    if job_task is not None:
        task.rehearse(job_task, setup, job)
    if job.adaptation.extend_positions or "max_seq_length" in changed:
        _warn_of_short_sequences(setup)
    record = record if checkpoint else recipe.chosen(record, job, setup.model)
    history = data.history_after(setup.corpus)
    hashed = history.split.percentage if isinstance(history.split, HashSplit) else None
    manager.record = replace(
        record,
        data_version=DATA_VERSION,
        held_out=data.split_identity,
        hashed_percentage=hashed,
        first_rows=history.first_rows,
        task=data.left_out,
    )
    manager.reserve(_particular_names(setup))
    manager.carry(setup.carried)
    evaluates = job.do_eval and setup.corpus.validation is not None
    if job.do_eval and not evaluates:
        _say(
            job, f"{why_nothing_is_scored(setup.corpus, checkpoint)} The run has no held-out score."
        )

    # Settle the arguments, and train.
    settle(job, setup, manager, changed)
    trainer = RunTrainer(
        manager, data, history, setup.corpus.scored, **_trainer_arguments(job, setup)
    )
    trainer.add_callback(phases.Observer(trainer, manager))
    trainer.add_callback(callbacks.AtTrainBegin(partial(_begin, job, setup, trainer)))
    if patience := job.adaptation.early_stopping_patience:
        trainer.add_callback(callbacks.EarlyStopping(patience))
    rows = setup.corpus.train
    if notes := isinstance(rows, RowStream) and rows.sieve and StreamNotes(rows.sieve, history):
        trainer.add_callback(notes)
    with progress(trainer):
        metrics = trainer.train(checkpoint and str(checkpoint)).metrics
        if notes and evaluates:
            _say(job, notes.skipped())
        result = _closing_scores(job, setup, trainer) if evaluates else None
    # Trainer's figure leaves out the steps before a resume, and takes in those that were skipped.
    if checkpoint or not math.isfinite(metrics["train_loss"]):
        metrics |= _logged_loss(trainer.state.log_history)

    # Save the model with its report.
    _save_results(job, setup, trainer, metrics, result)
    _say(job, f"\nThe model, its tokenizer, collator, card and loss.png are in {manager.path}.")


def _warn_of_short_sequences(setup: Setup) -> None:
    lengths, row_length = setup.packed_lengths, setup.collator.options.max_length
    if lengths is None or row_length is None:
        return
    share = lengths[lengths > row_length / 2].sum() / lengths.sum()
    if share < _FEW_LONG_SEQUENCES:
        warnings.warn(
            f"Only {share:.1%} of the tokens are in sequences of more than {row_length // 2:,}. "
            "Packed sequences cannot attend to each other, so the model learns little about long "
            "text. Give it whole documents, or drop --packing for blocks of running text.",
            stacklevel=2,
        )


def _begin(job: Job, setup: Setup, trainer: RunTrainer) -> None:
    """Print the opening lines, and evaluate a pretrained model before its first step.

    This waits for training to begin: FSDP and DeepSpeed can evaluate only once they are set up.
    """
    manager = trainer.manager
    if manager.checkpoint:
        trainer.finish_resuming(manager.checkpoint, job.given)
    _note_phase(job, trainer)
    _print_opening(job, setup, trainer)
    evaluates = job.do_eval and setup.corpus.validation is not None
    is_first_try = manager.record.before is None  # --auto_find_batch_size may begin several times
    if evaluates and job.model.model_name_or_path and not manager.checkpoint and is_first_try:
        job.announce("Evaluating the starting model", has_bar=True)
        start = setup.start
        manager.record = replace(manager.record, before=scores.evaluate(trainer) | start.facts)
        trainer.before = start.per_byte if start.facts else trainer.measurement


def _note_phase(job: Job, trainer: RunTrainer) -> None:
    manager, phase = trainer.manager, phases.current(job, trainer)
    earlier = manager.record.phases
    if manager.checkpoint and not earlier:
        earlier = phases.before_format_4(manager.checkpoint, phase)
    manager.record = replace(manager.record, phases=phases.extended(earlier, phase))


def _closing_scores(job: Job, setup: Setup, trainer: MLMTrainer) -> RunScores:
    """Score the model, and print the closing report."""
    job.announce("Evaluating", has_bar=True)
    result = scores.score(trainer, setup)
    shown = samples(job.model.objective, trainer.model, setup.collator, setup.corpus.validation)
    parts = [
        result.table("after training" if job.do_train else "the model"),
        "\n".join(shown),
        result.change and result.change.token_table(5),
        job.do_train and callbacks.outcome(job.training, trainer.state),
        job.do_train and result.verdict(),
        job.do_train and not job.adaptation.task_file and _ONLY_THE_LOSS,
    ]
    _say(job, "".join(f"\n{part}\n" for part in parts if part).removesuffix("\n"))
    return result


def _save_results(
    job: Job, setup: Setup, trainer: RunTrainer, metrics: dict[str, float], result: RunScores | None
) -> None:
    """Save the adapter, if there is one, and then the model with its results."""
    state = trainer.state
    trainer.note_tokens()
    decay = trainer.optimizer.param_groups[0].get("weight_decay")
    facts = Results(trainer.manager.record, state, console.precision(trainer), decay, result)
    text = model_card(job, setup, facts)
    results = {"train": metrics} | ({"eval": result.flat()} if result else {})
    results["all"] = {name: value for each in results.values() for name, value in each.items()}

    def add_card(text: str, folder: Path) -> None:
        trainer.complete(folder)
        (folder / CARD).write_text(text, encoding="utf-8")

    def add_results(folder: Path) -> None:
        add_card(text, folder)
        for kind, values in results.items():
            (folder / f"{kind}_results.json").write_text(results_text(values))
        baseline = result.baseline["loss"] if result and result.baseline else None
        kept = callbacks.kept_step(job.training, state)
        later_phases = [phase["after_step"] for phase in facts.record.phases[1:]]
        figure = loss_figure(state.log_history, baseline, kept, [*trainer.sources], later_phases)
        figure.savefig(folder / PLOT, dpi=120)

    if lora.is_adapted(trainer.model):
        own = model_card(job, setup, facts, of_adapter=True)
        trainer.manager.save_adapter(trainer.write_model, partial(add_card, own))
        trainer.merge_adapter()
    restore_dropout(trainer.model.config, trainer.manager.record.settings)
    trainer.manager.save_model(trainer.write_model, add_results)


def _judge(job_task: JobTask, data: Data, manager: CheckpointManager) -> None:
    """Fine-tune the saved model and its start on the task, on one rank."""
    data.job.announce("Fine-tuning on the task", has_bar=True)
    is_first = data.job.training.process_index == 0
    (report,) = distributed.run_on(is_first, partial(task.judge_run, job_task, data, manager.path))
    manager.add_results(task.flat(report))
    manager.end_card_with(task.CARD_HEADING, task.card_section(report))
    _say(data.job, f"\n{report}")


def _evaluate_only(job: Job) -> None:
    setup = set_up(job, None)
    with_fixed_masks = setup._replace(collator=for_evaluation(setup.collator))
    trainer = MLMTrainer(**_trainer_arguments(job, with_fixed_masks))
    _print_opening(job, setup, trainer)
    with progress(trainer):
        result = _closing_scores(job, setup, trainer)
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


def _print_opening(job: Job, setup: Setup, trainer: MLMTrainer) -> None:
    _say(job, console.opening(setup, trainer))
    if trainer.state.global_step:
        return
    if job.adaptation.add_tokens:
        _say(
            job, f"Added {setup.added_tokens:,} token(s). Every score is of a model that has them."
        )
    for note in setup.start.notes:
        _say(job, note)


def _particular_names(setup: Setup) -> list[str]:
    """What this model and its tokenizer may save, beyond the files of every run."""
    assert setup.collator.tokenizer is not None
    names = list(setup.collator.tokenizer.vocab_files_names.values())
    return [*names, ADAPTER] if lora.is_adapted(setup.model) else names


def _logged_loss(history: list[dict[str, Any]]) -> dict[str, float]:
    """The mean training loss, from logs that are each the mean since the one before."""
    logs = [(entry["step"], entry["loss"]) for entry in history if "loss" in entry]
    steps, losses = np.reshape(logs, (-1, 2)).T
    weights = np.diff(steps, prepend=0)
    counted = np.isfinite(losses) & (weights > 0)
    if not counted.any():
        return {}
    return {"train_loss": float(np.average(losses[counted], weights=weights[counted]))}


def _say(job: Job, text: str) -> None:
    if job.training.process_index == 0:
        print(text, flush=True)
