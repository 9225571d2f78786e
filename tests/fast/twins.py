"""A fast model beside its ordinary twin."""

import copy

import pytest
import torch
import transformers
from support import gradients, rows_through, tiny_model, toy_collator, toy_rows

from mlm_collator import fast_model
from mlm_collator.fast.checks import findings

FAMILIES = [
    "bert",
    "roberta",
    "xlm-roberta",
    "distilbert",
    "albert",
    "electra",
    "esm",
    "modernbert",
]
ROWS = toy_rows(6, 3, 40)
needs_transformers_5 = pytest.mark.skipif(
    transformers.__version__ < "5", reason="attention has no common interface in transformers 4"
)


def twins(family="bert", attention=None, **settings):
    """With weights large enough that attention and positions matter."""
    ordinary = tiny_model(family, attention, initializer_range=0.3, **settings)
    return fast_model(copy.deepcopy(ordinary)), ordinary


def padded(rows=ROWS, side="right", **options):
    batch = dict(toy_collator(**options).fixed()(rows))
    if side == "left":
        shifts = (batch["attention_mask"] == 0).sum(1).tolist()
        batch = {k: torch.stack([*map(torch.roll, v, shifts)]) for k, v in batch.items()}
    return batch


def assert_same_step(fast, ordinary, batch, ordinary_batch=None, **tolerances):
    ours, theirs = fast(**batch).loss, ordinary(**ordinary_batch or batch).loss
    torch.testing.assert_close(
        (ours, list(gradients(fast, ours).values())),
        (theirs, list(gradients(ordinary, theirs).values())),
        **tolerances or {"atol": 2e-5, "rtol": 1e-4},
    )


def positions_computed(model, batch):
    """The most positions that any linear layer works on in one call."""
    model(**batch)  # with the checks
    with rows_through(*(each for each in model.modules() if type(each) is torch.nn.Linear)) as seen:
        model(**batch)
    return max(seen)


def savings_of(model):
    """What the checks found, for each kind of call so far."""
    return list(findings._RESULTS[model].savings.values())


def tokens(batch):
    return int(batch["attention_mask"].sum())
