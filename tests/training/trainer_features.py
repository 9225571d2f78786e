"""A table of Trainer's features, and how to make a Trainer that uses one."""

import datasets
import torch
from support import tiny_model, toy_collator, toy_rows, training_arguments
from transformers import EarlyStoppingCallback, default_data_collator

# Masked once, with three targets in each row, so that every way of averaging gives one loss.
ROWS = datasets.Dataset.from_dict(
    dict(toy_collator(max_length=24, padding="max_length").fixed()(toy_rows(16, 20, 20)))
)
USUAL = {"max_steps": 4, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.1}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
SAVING = {"save_strategy": "steps", "save_steps": 2}
BEST = EVALUATING | SAVING | {"load_best_model_at_end": True}


def accuracy(prediction):
    logits, labels = prediction.predictions, prediction.label_ids
    guesses = logits.argmax(2) if logits.ndim == 3 else logits
    return {"hits": float((guesses == labels).sum())}


def accuracy_by_batch(prediction, compute_result):
    return {"last_rows": len(prediction.label_ids)}


def count_inputs(prediction):
    return {"inputs": float(prediction.inputs.sum())}


def mean_of_losses(prediction):
    return {"mean_of_losses": float(prediction.losses.mean())}


def summed_loss(outputs, labels, num_items_in_batch=None):
    total = torch.nn.functional.cross_entropy(outputs.logits.mT, labels, reduction="sum")
    return total / (labels != -100).sum()


# By feature: its TrainingArguments, and its arguments of Trainer.
FEATURES = {
    "nothing": ({}, {}),
    "epochs": ({"max_steps": -1, "num_train_epochs": 1.5}, {}),
    "a schedule": ({"lr_scheduler_type": "cosine", "warmup_steps": 1}, {}),
    "a schedule by the loss": ({"lr_scheduler_type": "reduce_lr_on_plateau", **EVALUATING}, {}),
    # With a smaller epsilon, Adam turns the rounding errors of a zero gradient into whole steps.
    "adamw": ({"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-3}, {}),
    "clipping and decay": ({"max_grad_norm": 0.1, "weight_decay": 0.1}, {}),
    "gradient checkpointing": ({"gradient_checkpointing": True}, {}),
    "neftune": ({"neftune_noise_alpha": 5.0}, {}),
    "a data seed": ({"data_seed": 3}, {}),
    "every column": ({"remove_unused_columns": False}, {}),
    "label names": ({"label_names": ["labels"]}, {}),
    "counted tokens": ({"include_num_input_tokens_seen": True}, {}),
    "a batch size that is found": ({"auto_find_batch_size": True}, {}),
    "emptied caches": ({"torch_empty_cache_steps": 1}, {}),
    "evaluation at the start": ({"eval_on_start": True, **EVALUATING}, {}),
    "the loss alone": ({"prediction_loss_only": True}, {}),
    "rotated checkpoints": ({"save_total_limit": 1, **SAVING}, {}),
    "the best model": (BEST, {}),
    "saving the best": (
        {"save_strategy": "best", "metric_for_best_model": "loss", **EVALUATING},
        {},
    ),
    "early stopping": (
        BEST | {"max_steps": 8, "greater_is_better": True},
        {"callbacks": [EarlyStoppingCallback(1)]},
    ),
    "metrics": ({}, {"compute_metrics": accuracy}),
    "metrics on the host": ({"eval_accumulation_steps": 1}, {"compute_metrics": accuracy}),
    "metrics by batch": ({"batch_eval_metrics": True}, {"compute_metrics": accuracy_by_batch}),
    "metrics of inputs": ({"include_for_metrics": ["inputs"]}, {"compute_metrics": count_inputs}),
    "metrics of losses": ({"include_for_metrics": ["loss"]}, {"compute_metrics": mean_of_losses}),
    "preprocessed logits": (
        {},
        {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda x, _: x.argmax(2)},
    ),
    "a loss function": ({}, {"compute_loss_func": summed_loss}),
    "two evaluation sets": ({}, {"eval_dataset": {"a": ROWS, "b": ROWS.select(range(8))}}),
    "a stream": ({}, {"train_dataset": ROWS.to_iterable_dataset()}),
    "model_init": ({}, {"model": None, "model_init": lambda: tiny_model()}),
    "an optimizer's class": ({}, {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.2})}),
}


def trainer_of(kind, folder, settings=None, **arguments):
    usual = {
        "model": tiny_model(),
        "args": training_arguments(folder / kind.__name__, **USUAL | (settings or {})),
        "data_collator": default_data_collator,
        "train_dataset": ROWS,
        "eval_dataset": ROWS,
    }
    return kind(**usual | arguments)


def results(metrics):
    timings = ("_runtime", "_per_second", "_time")
    return {name: value for name, value in metrics.items() if not name.endswith(timings)}
