"""Masked diffusion: the levels, the weights, and that the weighted loss is the bound."""

import itertools
import math

import datasets
import numpy as np
import pytest
import torch
from support import (
    CLS,
    MASK,
    SEP,
    gradients,
    load_tokenizer,
    outcome,
    tiny_model,
    toy_collator,
    toy_rows,
)

from mlm_collator import DiffusionCollator, audit, compare, explain, fast_model, pack_dataset
from mlm_collator.collators.guards import unguarded


def diffusion(**options):
    return toy_collator(cls=DiffusionCollator, **options)


def test_each_level_and_each_position_is_as_likely_as_any_other():
    batch = diffusion(seed=0)([[CLS, *range(10, 18), SEP]] * 40_000)
    target, masked, _, _ = outcome(batch)
    counts, weights = target.sum(1), batch["loss_weights"].numpy()
    assert np.bincount(counts) / 40_000 == pytest.approx([0] + [1 / 8] * 8, abs=0.006)
    assert target[counts == 2].mean(0) == pytest.approx([0] + [2 / 8] * 8 + [0], abs=0.02)
    assert (masked == target).all()
    assert weights == pytest.approx(target * 8 / counts[:, None])


def test_a_prompt_is_never_masked_and_does_not_count():
    row = {"input_ids": [CLS, *range(10, 18), SEP], "labels": [-100] * 6 + [0] * 4}
    batch = diffusion(seed=0)([row] * 200 + [{"input_ids": [CLS, SEP], "labels": [0, 0]}])
    assert outcome(batch)[0].any(0).tolist() == [False] * 6 + [True] * 3 + [False]
    assert batch["loss_weights"].sum(1).tolist() == pytest.approx([3] * 200 + [0])


@pytest.mark.parametrize("special_column", [False, True])
def test_a_closing_token_with_its_own_id_as_its_label_is_a_target(special_column):
    tokenizer = load_tokenizer("roberta")
    row = tokenizer("what is broken?", "the kettle", return_special_tokens_mask=special_column)
    row["labels"] = [-100] * (len(row["input_ids"]) - 3) + row["input_ids"][-3:]
    batch = DiffusionCollator(tokenizer, seed=0)([row] * 1000)
    counts = (batch["labels"] != -100).sum(0).tolist()
    assert counts == [0] * (len(counts) - 3) + [pytest.approx(667, abs=50)] * 3
    assert batch["loss_weights"].sum(1).tolist() == pytest.approx([3] * 1000)
    report = audit(DiffusionCollator(tokenizer, seed=0), [row] * 1000)
    assert (report.rate.value, report.findings) == (pytest.approx(2 / 3, abs=0.03), [])


def test_no_other_special_token_is_a_target_whatever_its_label(bert):
    ids = bert("a [CLS] [UNK] [PAD] b")["input_ids"]
    labels = DiffusionCollator(bert, seed=0)([{"input_ids": ids, "labels": ids}] * 99)["labels"]
    assert bert.convert_ids_to_tokens(labels.unique()[1:].tolist()) == ["[SEP]", "a", "b"]


def test_an_opening_token_padding_and_a_spared_id_stay_protected_whatever_their_labels():
    ids = [[CLS, 10, SEP, SEP], [0, CLS, MASK, SEP]]
    rows = [{"input_ids": row, "labels": row} for row in ids]
    packed = list(pack_dataset(datasets.Dataset.from_list(rows[:1] * 2), 8))
    for collator, examples, expected in (
        (diffusion(), rows, [[0, 1, 1, 1], [0, 0, 0, 1]]),
        (diffusion(no_mask_tokens=[SEP]), rows, [[0, 1, 0, 0], [0, 0, 0, 0]]),
        (diffusion(), packed, [[0, 1, 1, 1] * 2]),
    ):
        chosen = sum(collator(examples)["labels"] >= 0 for _ in range(50))
        assert (chosen > 0).tolist() == expected


def test_each_packed_sequence_has_its_own_level():
    rows, fixed = toy_rows(24), diffusion().fixed()
    packed = fixed(list(pack_dataset(datasets.Dataset.from_list(rows), 64)))
    pairs = [
        sorted(
            zip(
                b["labels"][b["labels"] > 0].tolist(),
                b["loss_weights"][b["labels"] > 0].tolist(),
                strict=True,
            )
        )
        for b in (packed, fixed(rows))
    ]
    assert pairs[0] == pairs[1]


@torch.no_grad()
def losses_by_mask(model, ids):
    """For each subset of the tokens, the loss of each of its tokens when all of it is hidden."""
    subsets = list(itertools.product([False, True], repeat=len(ids)))
    hidden, ids = torch.tensor(subsets), torch.tensor(ids).expand(len(subsets), -1)
    logits = model.eval()(ids.masked_fill(hidden, MASK)).logits
    losses = -logits.double().log_softmax(-1).gather(2, ids[..., None])[..., 0]
    return dict(zip(subsets, (losses * hidden).numpy(), strict=True))


def test_the_estimate_is_the_bound_and_is_far_steadier_than_coins():
    ids, n = [10, 11, 12, 13, 14], 5
    losses = losses_by_mask(tiny_model(initializer_range=0.5), ids)
    # The bound: the negative log-likelihood, averaged over every order of unmasking.
    orders = list(itertools.permutations(range(n)))
    bound = sum(
        losses[tuple(at in order[step:] for at in range(n))][order[step]]
        for order in orders
        for step in range(n)
    ) / (len(orders) * n)

    batch = diffusion(seed=0)([ids] * 60_000)
    drawn, first, counts = np.unique(outcome(batch)[0], True, return_counts=True, axis=0)
    weights = batch["loss_weights"].numpy()[first]
    values = [
        losses[tuple(mask)] @ w / w.sum() for mask, w in zip(drawn.tolist(), weights, strict=True)
    ]
    chances = np.array([1 / (n * math.comb(n, k)) for k in drawn.sum(1)])
    assert (len(drawn), chances.sum()) == (2**n - 1, pytest.approx(1))
    assert counts / counts.sum() == pytest.approx(chances, abs=0.004)
    assert chances @ values == pytest.approx(bound, rel=1e-6)

    rng = np.random.default_rng(0)
    times = rng.uniform(1e-3, 1, 60_000)
    masks = (rng.random((len(times), n)) < times[:, None]).tolist()
    coins = np.array([losses[tuple(mask)].sum() for mask in masks]) / times / n
    assert coins.mean() == pytest.approx(bound, rel=0.02)
    assert coins.var() > 10 * (chances @ (np.array(values) - bound) ** 2)


def weighted_loss(model, batch, shift=0):
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    logits = type(model).forward(model, **inputs).logits
    labels, weights = batch["labels"][:, shift:], batch["loss_weights"][:, shift:]
    losses = torch.nn.functional.cross_entropy(
        logits[:, : labels.shape[1]].mT, labels, reduction="none"
    )
    return (losses * weights).sum() / weights.sum()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("family", ["bert", "modernbert", "esm", "deberta-v2"])
def test_a_fast_model_gives_the_weighted_loss_and_its_gradients(family, training):
    batch, model = diffusion().fixed()(toy_rows(6)), tiny_model(family, initializer_range=0.3)
    loss = weighted_loss(model.train(training), batch)
    expected, plain = gradients(model, loss), unguarded(batch)
    del plain["loss_weights"]
    outputs = fast_model(model)(**batch)
    assert outputs.loss.item() == pytest.approx(loss.item(), rel=1e-5)
    assert outputs.loss.item() != pytest.approx(model(**plain).loss.item(), rel=1e-5)
    assert (outputs.logits is None) == training
    torch.testing.assert_close(gradients(model, outputs.loss), expected, atol=1e-5, rtol=1e-3)


def test_a_loss_that_cannot_be_weighted_is_refused():
    class Regularised(type(tiny_model())):
        def forward(self, input_ids, attention_mask, labels):
            outputs = super().forward(input_ids, attention_mask, labels=labels)
            return {"loss": outputs.loss + 1, "logits": outputs.logits}

    with pytest.raises(ValueError, match="loss_weights cannot be applied"):
        fast_model(Regularised(tiny_model().config))(**diffusion()(toy_rows(2)))


def test_audit_explain_and_compare_follow():
    rows = toy_rows(2000)
    report = audit(diffusion(seed=0), rows)
    assert (report.masked.value, report.without_target, report.findings) == (1, 0, [])
    assert report.rate.low < report.expected_rate < report.rate.high
    stages = explain(diffusion(), rows[0]).stages
    assert sum(map(float, stages["loss weight"])) == pytest.approx(sum(stages["eligible"]), 0.01)
    model = tiny_model(initializer_range=0.3)
    measured = compare({"a": model, "b": model}, diffusion(), rows[:20], seeds=1)["a"].loss.value
    assert measured == pytest.approx(weighted_loss(model, diffusion().fixed()(rows[:20])).item())


def test_weighted_targets_are_refused():
    with pytest.raises(ValueError, match="no bound"):
        diffusion()([{"input_ids": [5, 6], "mask_weights": [1, 2]}])
