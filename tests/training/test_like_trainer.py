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
from trainer_features import EVALUATING, FEATURES, ROWS, USUAL, results, trainer_of
from transformers import (
    DataCollatorWithPadding,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
)

from mlm_collator import MLMTrainer

pytestmark = pytest.mark.filterwarnings("ignore")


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
