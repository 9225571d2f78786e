"""Whatever works in a stock Trainer works in MLMTrainer, and gives the same result."""

import datasets
import numpy as np
import pytest
import torch
from support import (
    tiny_model,
    toy_collator,
    toy_rows,
    toy_spans,
    toy_tokenizer,
    toy_trainer,
    training_arguments,
    weights,
)
from transformers import (
    DataCollatorWithPadding,
    EarlyStoppingCallback,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    default_data_collator,
)

from mlm_collator import MLMTrainer

pytestmark = pytest.mark.filterwarnings("ignore")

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


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_gives_the_weights_metrics_and_files_that_it_gives_in_trainer(tmp_path, feature):
    settings, arguments = FEATURES[feature]
    outcomes = []
    for kind in (Trainer, MLMTrainer):
        trainer = trainer_of(kind, tmp_path, settings, **arguments)
        metrics = results(trainer.train().metrics | trainer.evaluate())
        predictions = trainer.predict(ROWS).predictions
        saved = sorted(path.name for path in (tmp_path / kind.__name__).iterdir())
        outcomes.append((metrics, saved, (weights(trainer.model), predictions)))
    (expected, expected_files, expected_values), (found, files, values) = outcomes
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert files == expected_files
    torch.testing.assert_close(values, expected_values, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.slow
def test_a_search_minimises_the_sum_of_the_losses_of_two_evaluation_sets(tmp_path, streams):
    pytest.importorskip("optuna")
    rows = datasets.Dataset.from_list(toy_rows(16))
    trainer = MLMTrainer(
        model_init=lambda: tiny_model(),
        args=training_arguments(tmp_path, **USUAL),
        data_collator=toy_collator(),
        train_dataset=rows.to_iterable_dataset() if streams else rows,
        eval_dataset={"a": rows, "b": rows.select(range(8))},
    )
    best = trainer.hyperparameter_search(lambda _: {}, n_trials=2, backend="optuna")
    losses = [
        [entry[name] for entry in trainer.state.log_history if name in entry][-1]
        for name in ("eval_a_loss", "eval_b_loss")
    ]
    assert best.objective == pytest.approx(sum(losses))


def test_predict_takes_rows_with_no_labels(tmp_path):
    tokenizer = toy_tokenizer()
    rows = [tokenizer(text) for text in ("the red [MASK]", "the [MASK] owl looks at a fox")]
    collator = DataCollatorWithPadding(tokenizer)
    stock, ours = (
        trainer_of(kind, tmp_path, data_collator=collator).predict(rows)
        for kind in (Trainer, MLMTrainer)
    )
    np.testing.assert_array_equal(ours.predictions, stock.predictions)
    assert (ours.label_ids, ours.metrics.keys()) == (None, stock.metrics.keys())


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_t5_learns_a_prompt(tmp_path, method):
    peft = pytest.importorskip("peft")
    config = T5Config(vocab_size=200, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    tuning = getattr(peft, method)(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(T5ForConditionalGeneration(config), tuning)
    rows, before = toy_rows(8, 20, 30), weights(model)
    trainer = toy_trainer(tmp_path, model, toy_spans(), rows, max_steps=2)
    trainer.train()
    assert not weights(model).equal(before)
    expected = model.eval()(**toy_spans().fixed()(rows)).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_notebooks_table_has_five_columns_and_the_log_has_every_metric(tmp_path, monkeypatch):
    from transformers.utils import notebook

    monkeypatch.setattr(
        "transformers.trainer.DEFAULT_PROGRESS_CALLBACK", notebook.NotebookProgressCallback
    )
    lines = []
    monkeypatch.setattr(
        notebook.NotebookTrainingTracker, "write_line", lambda _, values: lines.append(values)
    )
    monkeypatch.setattr(notebook.NotebookTrainingTracker, "display", lambda _: None)
    monkeypatch.setattr(notebook.NotebookProgressBar, "display", lambda _: None)
    trainer = toy_trainer(tmp_path, max_steps=2, disable_tqdm=False, **EVALUATING)
    trainer.train()
    assert set(lines[-1]) == {"Step", "Training Loss", "Validation Loss", "Accuracy", "Perplexity"}
    assert any("eval_kept_accuracy" in entry for entry in trainer.state.log_history)
