"""The table of Trainer's features, in half precision, beside a stock Trainer."""

import pytest
import torch
from card import ON_GPU, with_small_loss_scale
from support import tiny_model, weights
from trainer_features import FEATURES, ROWS, results, trainer_of
from transformers import Trainer

from mlm_collator import MLMTrainer
from mlm_collator.fast.outputs import relative_error

QUICK = ("nothing", "gradient checkpointing", "the best model", "metrics")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "feature",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.thorough) for name in FEATURES],
)
def test_a_feature_gives_what_it_gives_in_trainer(tmp_path, feature):
    settings, arguments = FEATURES[feature]
    outcomes = []
    for kind in (Trainer, MLMTrainer):
        trainer = with_small_loss_scale(trainer_of(kind, tmp_path, settings | ON_GPU, **arguments))
        metrics = results(trainer.train().metrics | trainer.evaluate())
        change = weights(trainer.model).cpu() - weights(tiny_model())
        files = sorted(path.name for path in (tmp_path / kind.__name__).iterdir())
        outcomes.append((metrics, change, trainer.predict(ROWS).metrics["test_loss"], files))
    (expected, expected_change, expected_loss, expected_files), (found, change, loss, files) = (
        outcomes
    )
    exact = [name for name in expected if "hits" not in name]  # rounding may move a guess
    assert [found[name] for name in exact] == pytest.approx([expected[n] for n in exact], rel=5e-3)
    assert relative_error(change, expected_change) < 0.03
    assert loss == pytest.approx(expected_loss, rel=5e-3)
    assert files == expected_files
    assert next(trainer.model.parameters()).device == torch.device("cuda", 0)
