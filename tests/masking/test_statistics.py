"""No bias in count, split, position or replacement. Every draw here is seeded."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support import MASK, PAD, missing, outcome, toy_collator

from mlm_collator import MLM


def ids(rows, length, vocab_size=100):
    return np.random.default_rng(0).integers(4, vocab_size, (rows, length))


@pytest.mark.parametrize("length", [3, 7, 10, 33, 101])
def test_exact_means_hold_at_lengths_that_do_not_divide(length):
    collator = toy_collator(10_000, min_predictions=0).fixed()
    target, *treated = outcome(collator(ids(100_000, length, 10_000)))
    assert target.sum(1).mean() == pytest.approx(0.15 * length, abs=0.005)
    assert [t.sum() / target.sum() for t in treated] == pytest.approx([0.8, 0.1, 0.1], abs=0.004)


@pytest.mark.parametrize(
    ("strategy", "split"), [("independent", [0.8, 0.1, 0.1]), ("labml", [0.81, 0.1, 0.09])]
)
def test_coins_give_a_binomial_count_and_their_own_split(strategy, split):
    collator = toy_collator(10_000, strategy=strategy).fixed()
    target, *treated = outcome(collator(ids(30_000, 100, 10_000)))
    assert target.mean() == pytest.approx(0.15, abs=0.001)
    assert target.sum(1).var() == pytest.approx(100 * 0.15 * 0.85, rel=0.03)
    assert [t.sum() / target.sum() for t in treated] == pytest.approx(split, abs=0.002)


@pytest.mark.parametrize("strategy", ["exact", "independent", "labml"])
def test_every_position_is_as_likely_to_get_each_treatment(strategy):
    for flags in outcome(toy_collator(strategy=strategy).fixed()(ids(40_000, 37))):
        assert stats.chisquare(flags.sum(0)).pvalue > 0.001


def test_every_other_token_is_as_likely_a_replacement():
    collator = toy_collator(24, mlm_probability=1, mask_replace_prob=0, random_replace_prob=1)
    original = ids(2000, 100, 24)
    shown = collator.fixed()(original)["input_ids"].numpy()
    pairs = np.bincount(((original - 4) * 20 + shown - 4).ravel(), minlength=400).reshape(20, 20)
    assert not pairs.diagonal().any()
    assert stats.chisquare(pairs[~np.eye(20, dtype=bool)]).pvalue > 0.001


def labml_class():
    package = importlib.util.find_spec("labml_nn")
    if package is None:
        missing("needs labml's class: pip install --no-deps labml-nn")
    path = Path(package.origin).parent / "transformers" / "mlm" / "__init__.py"
    spec = importlib.util.spec_from_file_location("labml_mlm", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.MLM


@pytest.mark.parametrize(
    "rates", [{}, {"masking_prob": 0.4, "randomize_prob": 0.3, "no_change_prob": 0.5}]
)
def test_mlm_has_the_distribution_of_labmls_own_class(rates):
    settings = {"padding_token": PAD, "mask_token": MASK, "no_mask_tokens": [2], "n_tokens": 8}
    torch.manual_seed(0)
    x = torch.randint(8, (1000, 3000))

    def joint_counts(mlm):
        inputs, labels = mlm(x.clone())
        return torch.bincount((x * 64 + inputs * 8 + labels).flatten(), minlength=512).numpy()

    def strategy(x):
        options = {"strategy": "labml", "label_pad": "pad", "no_mask_tokens": [2]}
        return (
            type(toy_collator())
            .from_ids(vocab_size=8, pad_token_id=PAD, mask_token_id=MASK, **options)
            .fixed()
            .torch_mask_tokens(x)
        )

    theirs = joint_counts(labml_class()(**settings, **rates))
    for ours in map(joint_counts, [MLM(**settings, **rates)] + ([] if rates else [strategy])):
        assert np.array_equal(ours > 0, theirs > 0)
        assert stats.chi2_contingency([ours[ours > 0], theirs[ours > 0]]).pvalue > 0.001


@pytest.mark.parametrize("shape", [(), (0,), (50,), (7, 50), (3, 4, 50)])
def test_mlm_takes_any_shape_follows_torchs_seed_and_changes_nothing(shape):
    mlm = MLM(padding_token=PAD, mask_token=MASK, no_mask_tokens=[], n_tokens=10)
    x = torch.full(shape, 5, dtype=torch.int32)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(torch.stack(mlm(x)))
    assert (results[0].shape, results[0].dtype) == ((2, *shape), torch.int32)
    assert results[0].equal(results[1])
    assert (x == 5).all()
