"""Muon and AdamW as one optimizer."""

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


def test_another_optimizers_state_is_refused():
    model = tiny_model()
    with pytest.raises(ValueError, match="another optimizer's"):
        muon_optimizer(model).load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())


@needs_muon
@pytest.mark.parametrize("width", [16, 320])  # whose matrices fit in one stack, and in several
def test_in_float32_each_matrix_moves_as_under_torchs_muon(monkeypatch, width):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    monkeypatch.setattr("mlm_collator.fast.cpu.processor.has_bfloat16", lambda: False)
    ours = muon_optimizer(tiny_model(hidden_size=width), 1e-2, weight_decay=0.3)
    matrices = ours.param_groups[0]["params"]
    twins = [each.detach().clone() for each in matrices]
    theirs = torch.optim.Muon(twins, 1e-2, 0.3, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for matrix, twin in zip(matrices[1:], twins[1:], strict=True):
            matrix.grad = twin.grad = torch.randn_like(matrix)
        ours.step()
        theirs.step()
    torch.testing.assert_close(matrices, twins, atol=1e-6, rtol=0)


def test_under_a_loss_scaler_it_unscales_and_skips_an_overflow():
    model, twin = tiny_model(), tiny_model()
    scaled, plain, scaler = muon_optimizer(model), muon_optimizer(twin), torch.GradScaler("cpu")
    for factor in (torch.inf, 1, torch.inf, 1):
        scaler.scale(factor * model(**toy_collator().fixed()(toy_rows(8))).loss).backward()
        scaler.step(scaled)
        scaler.update()
        model.zero_grad()
    for _ in range(2):
        step(twin, plain)
    assert weights(model).equal(weights(twin))


def test_a_state_from_a_device_with_no_fused_adamw_resumes_and_still_skips_a_bad_step(monkeypatch):
    model, batch = tiny_model(), toy_collator()(toy_rows(4))
    with monkeypatch.context() as patch:
        patch.setattr("mlm_collator.models.scratch.muon.FUSING_DEVICES", ())
        elsewhere = muon_optimizer(model)
    model(**batch).loss.backward()
    elsewhere.step()
    optimizer, before = muon_optimizer(model), weights(model)
    optimizer.load_state_dict(elsewhere.state_dict())
    for found_inf in (1.0, 0.0):
        optimizer.found_inf = torch.tensor(found_inf)
        optimizer.step()
        assert weights(model).equal(before) == bool(found_inf)
