"""MLMTrainer when compiled."""

import datasets
import pytest
import torch
from support import toy_collator, toy_rows, toy_trainer, weights, with_words
from torch._dynamo.utils import counters

from mlm_collator import pack_dataset

ROWS = datasets.Dataset.from_list(with_words(toy_rows(64, 5, 60)))


@pytest.mark.parametrize(
    ("options", "packed"),
    [
        ({"rate_schedule": {0: 0.1, 1: 0.4}}, False),
        ({}, True),
    ],
)
@pytest.mark.slow
def test_compiled_training_reuses_its_graphs_and_learns_the_same(
    tmp_path, fresh_compiler, options, packed
):
    counters.clear()

    def train(steps, **settings):
        collator = toy_collator(max_length=64, padding="max_length", **options)
        rows = pack_dataset(ROWS, 64) if packed else ROWS
        settings |= {
            "max_steps": steps,
            "dataloader_drop_last": True,
            "optim": "sgd",
            "learning_rate": 0.1,
        }
        trainer = toy_trainer(tmp_path, None, collator, rows, **settings)
        graphs, step = [], trainer.training_step
        trainer.training_step = lambda *a: (
            step(*a),
            graphs.append(counters["stats"]["unique_graphs"]),
        )[0]
        trainer.train()
        return weights(trainer.model), graphs

    plain, _ = train(30)
    compiled, graphs = train(30, torch_compile=True, torch_compile_backend="eager")
    assert graphs[0] > 0
    assert graphs[15] == graphs[-1]
    torch.testing.assert_close(compiled, plain)
