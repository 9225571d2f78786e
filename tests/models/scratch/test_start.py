"""The start from counts."""

import datasets
import numpy as np
import pytest
import torch
from support import CLS, MASK, SEP, tiny_model, toy_collator, toy_rows, weights

from mlm_collator import pack_dataset, start_from_counts
from mlm_collator.models.scratch.attention_init import offset_of
from mlm_collator.models.scratch.cooccurrence import Counts
from mlm_collator.models.scratch.count_init import sample
from mlm_collator.ragged import Ragged

FAMILIES = ["bert", "roberta", "modernbert"]


def chains(count, seed=0):
    """Each token is of one of eight kinds, and the kinds follow each other in a circle."""
    rng = np.random.default_rng(seed)
    kinds = (rng.integers(8, size=(count, 1)) + np.arange(20)) % 8
    ids = kinds + 8 * rng.integers(1, 12, kinds.shape)
    return [{"input_ids": [CLS, *row, SEP]} for row in ids.tolist()]


def started(family="bert", rows=None, **settings):
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 128}
    model = tiny_model(family, "eager", **sizes | settings)
    return start_from_counts(model, toy_collator(), chains(500) if rows is None else rows).eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_head_looks_at_its_neighbour(family):
    """Not on chains, where the first layer is so sure that it drowns the positions."""
    rows = toy_rows(2000, 22, 22)
    ids = torch.tensor([row["input_ids"] for row in rows[:8]])
    for layer in started(family, rows)(ids, output_attentions=True).attentions:
        shares, places = layer[:, :, 10].mean(0).max(1)
        assert (places - 10).tolist() == list(map(offset_of, range(4)))
        assert shares.min() > 0.3


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_before_any_step_it_predicts_a_token_from_its_neighbours(family, tied):
    ids = torch.tensor([row["input_ids"] for row in chains(64, seed=1)])
    model = started(family, tie_word_embeddings=tied)
    guesses = model(ids.index_fill(1, torch.tensor(9), MASK)).logits[:, 9].argmax(1)
    assert (guesses % 8 == ids[:, 9] % 8).double().mean() > 0.75  # chance is an eighth


def test_the_counts_are_those_of_a_plain_loop_and_never_cross_sequences():
    rows = [row["input_ids"] for row in toy_rows(40, 0, 9, vocab_size=12)]
    counts = Counts(Ragged.of_sizes(np.array(list(map(len, rows))), np.concatenate(rows)))
    expected = np.zeros((12, 12))
    for row in rows:
        for at, other in ((at, at + offset) for at in range(len(row)) for offset in (-3, 1)):
            if 0 <= other < len(row):
                expected[row[at], row[other]] += 1
    found = counts.pairs((-3, 1), 5) @ torch.eye(5)
    assert found.tolist() == expected[np.ix_(counts.ids, counts.ids[:5])].tolist()


def test_it_repeats_and_leaves_the_generator_and_the_shapes_alone():
    first = started()
    state = torch.get_rng_state()
    second = tiny_model(
        "bert", "eager", hidden_size=128, num_attention_heads=4, intermediate_size=128
    )
    assert torch.get_rng_state().equal(state)
    assert weights(start_from_counts(second, toy_collator(), iter(chains(500)))).allclose(
        weights(first), atol=1e-4
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([[5]], {}),
        ([[5] * 30] * 3, {}),
        (toy_rows(200, vocab_size=33), {"hidden_size": 256}),
        (chains(20), {"hidden_size": 16, "num_attention_heads": 1}),
        (chains(20), {"hidden_size": 8, "num_attention_heads": 4}),
    ],
    ids=["one token", "one id", "33 ids", "one head", "narrow"],
)
def test_little_text_and_odd_sizes_give_a_sound_model(family, rows, settings):
    model = started(family, rows, **settings)
    loss = model(**toy_collator().fixed()(chains(4))).loss
    assert weights(model).isfinite().all()
    assert 0 < loss < 30
    assert len(model.get_input_embeddings().weight.unique(dim=0)) >= 99


def test_a_sample_is_bounded_and_comes_from_all_over_a_dataset():
    rows = datasets.Dataset.from_dict({"input_ids": [[4 + at // 100] * 10 for at in range(9600)]})
    taken = sample(rows, toy_collator(), 5000).values
    assert 5000 <= len(taken) < 8000
    assert set(taken) == set(range(4, 100))
    endless = ({"input_ids": [5] * 10} for _ in iter(int, 1))
    assert 5000 <= len(sample(endless, toy_collator(), 5000).values) < 8000


def test_packed_rows_are_sampled_as_their_sequences():
    rows = datasets.Dataset.from_list(toy_rows(30))
    taken = sample(pack_dataset(rows, 64), toy_collator(), 10**6)
    assert sorted(each.tolist() for each in taken.rows() if len(each)) == sorted(rows["input_ids"])


def test_what_it_does_not_know_is_refused():
    for model, rows, cause in [
        (tiny_model("distilbert"), chains(2), "and not DistilBert"),
        (tiny_model().bert, chains(2), "no masked-LM head"),
        (tiny_model(vocab_size=50), chains(2), "100 ids"),
        (tiny_model(), [], "no tokens"),
    ]:
        before = weights(model)
        with pytest.raises(ValueError, match=cause):
            start_from_counts(model, toy_collator(), rows)
        assert weights(model).equal(before)


@pytest.mark.parametrize("tokens", [100, 1500])
def test_rows_of_one_token_each_give_a_finite_start(tokens):
    model = tiny_model(vocab_size=tokens, hidden_size=128, num_attention_heads=4)
    start_from_counts(model, toy_collator(tokens), [[2, id, 3] for id in range(4, tokens)])
    assert all(weight.isfinite().all() for weight in model.parameters())
