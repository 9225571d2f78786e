"""Muon and AdamW as one optimizer."""

import copy

import pytest
import torch
from support import tiny_model, toy_collator, toy_rows, toy_trainer, weights

from mlm_collator import muon_optimizer

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


def step(model, *optimizers):
    model(**toy_collator().fixed()(toy_rows(8))).loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


@needs_muon
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_it_is_torchs_muon_on_the_hidden_matrices_and_adamw_on_the_rest(family):
    model, twin = tiny_model(family), tiny_model(family)
    ours, start = muon_optimizer(model, 1e-3), weights(model)
    named = dict(twin.named_parameters())
    tables = [named[name] for name in named if "embeddings" in name and named[name].ndim == 2]
    matrices = [named[name] for name in named if "embeddings" not in name and named[name].ndim == 2]
    adam = {"betas": (0.9, 0.98), "weight_decay": 0.01}
    theirs = [
        torch.optim.Muon(matrices, 1e-3, 0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(tables, ours.param_groups[1]["lr"], **adam),
        torch.optim.AdamW(
            [w for w in named.values() if w.ndim == 1],
            ours.param_groups[2]["lr"],
            **adam | {"weight_decay": 0},
        ),
    ]
    for _ in range(3):
        step(model, ours)
        step(twin, *theirs)
    moved, expected = weights(model) - start, weights(twin) - start
    assert (moved - expected).norm() < 0.1 * expected.norm()  # torch's computes in bfloat16


@needs_muon
def test_a_trainer_schedules_saves_and_resumes_it(tmp_path):
    def trained(resume=None):
        model = tiny_model(dropout=0.1)
        extra = {"optimizers": (muon_optimizer(model), None)}
        settings = {"max_steps": 5, "save_strategy": "steps", "save_steps": 2}
        trainer = toy_trainer(tmp_path, model, extra=extra, **settings)
        trainer.train(resume)
        assert {group["lr"] for group in trainer.optimizer.param_groups} == {0}
        return weights(model)

    assert trained().equal(trained(str(tmp_path / "checkpoint-2")))


@needs_muon
def test_a_state_that_it_cannot_carry_on_from_is_refused(monkeypatch):
    model = tiny_model()
    state = copy.deepcopy(muon_optimizer(model).state_dict())
    with pytest.raises(ValueError, match="another optimizer's"):
        muon_optimizer(model).load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
    monkeypatch.delattr(torch.optim, "Muon")
    with pytest.warns(UserWarning, match="has no Muon"):
        older = muon_optimizer(model)
    step(model, older)
    assert not weights(model).equal(weights(tiny_model()))
    with pytest.raises(ValueError, match="Resume under torch"):
        older.load_state_dict(state)
