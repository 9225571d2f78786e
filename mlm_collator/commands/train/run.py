"""One run, from the parsed flags to the saved model and its scores."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import datasets
import torch.distributed as dist

from ...columns import IGNORE_INDEX
from ...training.trainer import MLMTrainer
from . import outputs, summary
from .arguments import Job
from .assembly import Setup, set_up
from .progress import show_progress

PRETRAINED_LEARNING_RATE = 5e-5
TINY_LEARNING_RATE = 2e-3  # for a new model of width 128. It falls to 1.4e-4 at BERT-base's 768.


def run(job: Job) -> None:
    args, is_main = job.training, job.training.process_index == 0
    if not is_main:
        datasets.disable_progress_bars()
        warnings.simplefilter("ignore", UserWarning)
    elif job.data.is_builtin:
        print("No file was given, so the text is the prose in Python's own documentation.")
    checkpoint = outputs.checkpoint_to_resume(job)
    setup = set_up(job, checkpoint)
    trainer = _trainer(job, setup)

    scores = {}
    if job.do_eval and setup.log_frequencies is not None and is_main:
        scores["guessing by frequency"] = _baseline(setup)
    if job.do_train:
        if job.do_eval and job.model.model_name_or_path and checkpoint is None:
            scores["before training"] = _evaluate(trainer)
        _train(job, trainer, checkpoint)
    if job.do_eval:
        scores["after training" if job.do_train else "the model"] = _evaluate(trainer)

    if is_main:
        _report(job, setup, trainer, scores)
    if job.do_train and args.push_to_hub:
        trainer.push_to_hub(tasks="fill-mask")
    if dist.is_available() and dist.is_initialized():
        trainer.accelerator.wait_for_everyone()
        dist.destroy_process_group()


def _trainer(job: Job, setup: Setup) -> MLMTrainer:
    args, model = job.training, setup.model
    if "learning_rate" not in job.given:
        from_scratch = TINY_LEARNING_RATE * min(128 / model.config.hidden_size, 1) ** 1.5
        pretrained = job.model.model_name_or_path
        args.learning_rate = PRETRAINED_LEARNING_RATE if pretrained else from_scratch
    if args.ddp_find_unused_parameters is None and model.config.model_type == "bert":
        args.ddp_find_unused_parameters = False  # it has none, and looking costs time
    trainer = MLMTrainer(
        model=model,
        args=args,
        data_collator=setup.collator,
        train_dataset=setup.corpus.train,
        eval_dataset=setup.corpus.validation,
        processing_class=setup.collator.tokenizer,
    )
    show_progress(trainer)
    return trainer


def _train(job: Job, trainer: MLMTrainer, checkpoint: Path | None) -> None:
    folder = Path(job.training.output_dir)
    if job.overwrite and checkpoint is None and job.training.should_save:
        outputs.clear(folder)
    result = trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    trainer.save_model(_internal_call=True)  # that is, without pushing: the scores are to follow
    trainer.save_metrics("train", result.metrics)


def _evaluate(trainer: MLMTrainer) -> dict[str, float]:
    return {name.removeprefix("eval_"): value for name, value in trainer.evaluate().items()}


def _baseline(setup: Setup) -> dict[str, float]:
    assert setup.log_frequencies is not None
    collator = setup.collator.fixed(getattr(setup.collator.randomness, "seed", 0))
    collator.label_pad = IGNORE_INDEX
    return summary.frequency_baseline(setup.log_frequencies, setup.corpus.validation, collator)


def _report(job: Job, setup: Setup, trainer: MLMTrainer, scores: dict[str, Any]) -> None:
    folder = Path(job.training.output_dir)
    if scores:
        print("", summary.score_table(scores), "", sep="\n")
        print(*summary.filled_in(setup.model, setup.collator, setup.corpus.validation), sep="\n")
        if job.do_train or "output_dir" in job.given:
            prefixes = {"guessing by frequency": "baseline", "before training": "before"}
            flat = {
                f"{prefixes.get(title, 'eval')}_{name}": value
                for title, metrics in scores.items()
                for name, value in metrics.items()
            }
            trainer.save_metrics("eval", flat)
    if job.do_train:
        trainer.save_state()
        baseline = scores.get("guessing by frequency", {}).get("loss")
        summary.plot_loss(trainer.state.log_history, baseline, folder / "loss.png")
        print(f"\nThe model, its tokenizer and collator, and loss.png are in {folder}.")
