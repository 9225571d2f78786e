"""A fast model gives the ordinary loss and gradients, with less work."""

import datasets
import pytest
import torch
from support import HUB_NAMES, PAD, load_tokenizer, rows_through, toy_collator, toy_rows
from transformers import AutoModelForMaskedLM
from twins import (
    FAMILIES,
    ROWS,
    assert_same_step,
    needs_transformers_5,
    padded,
    positions_computed,
    tokens,
    twins,
)

from mlm_collator import MLMCollator, fast_model, pack_dataset

PACKED = pack_dataset(datasets.Dataset.from_list(ROWS), 64)[:]


@pytest.mark.parametrize("family", [*FAMILIES, "deberta-v2", "mpnet"])
@pytest.mark.parametrize(
    ("attention", "side"), [(None, "right"), (None, "left"), ("eager", "right")]
)
def test_the_loss_and_gradients_are_the_ordinary_ones(family, attention, side):
    batch = padded(side=side)
    batch["input_ids"][:, 3] = PAD  # as labml's strategy may insert it
    fast, ordinary = twins(family, attention)
    assert_same_step(fast, ordinary, batch)
    assert fast(**batch).logits is None


@needs_transformers_5
@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_is_computed_at_padding_and_no_logits_are_kept(family):
    (fast, _), batch = twins(family), padded()
    assert positions_computed(fast, batch) == tokens(batch) < 0.7 * batch["input_ids"].numel()
    with rows_through(fast.get_output_embeddings()) as logits:
        fast(**batch)
    assert logits == [0]


@needs_transformers_5
@pytest.mark.parametrize("family", ["bert", "roberta", "electra", "esm"])
@pytest.mark.parametrize("rows", [ROWS, toy_rows(3, 20, 20)], ids=["padded", "full"])
def test_the_last_feed_forward_works_at_the_targets_only(family, rows):
    (fast, ordinary), batch = twins(family), padded(rows)
    with rows_through(fast.base_model.encoder.layer[-1].intermediate.dense) as seen:
        assert_same_step(fast, ordinary, batch)
    assert seen[-1] == (batch["labels"] != -100).sum()


@pytest.mark.parametrize("name", ["tiny-bert", "esm"])
def test_so_it_is_with_trained_weights(name):
    tokenizer = load_tokenizer(name)
    fast, ordinary = (AutoModelForMaskedLM.from_pretrained(HUB_NAMES[name]) for _ in range(2))
    fast_model(fast).training = True  # but with no dropout in its parts
    texts = (
        ["MKTAYIAKQRQISFVKSHFSRQ" * 2, "MKVLAAGIVG"] if name == "esm" else ["It is " * 20, "So."]
    )
    batch = MLMCollator(tokenizer).fixed()(tokenizer(texts))
    assert_same_step(fast, ordinary, batch, atol=1e-3, rtol=1e-3)
    assert fast(**batch).logits is None


@pytest.mark.parametrize("family", ["bert", "roberta", "esm", "modernbert"])
def test_positions_and_segments_of_the_callers_own_are_kept(family):
    batch = padded() | {"packed": torch.zeros(len(ROWS))}
    batch["position_ids"] = (torch.arange(batch["input_ids"].shape[1]) % 7)[None]
    if family == "bert":
        batch["token_type_ids"] = batch["input_ids"] % 2
    assert_same_step(*twins(family), batch, {k: v for k, v in batch.items() if k != "packed"})


@pytest.mark.parametrize("family", [*FAMILIES, "roberta-prelayernorm"])
def test_packed_rows_are_kept_apart_in_every_mode(family):
    fast, ordinary = twins(family)
    packed, unpacked = padded(PACKED), padded()
    try:
        fast(**packed)
    except ValueError as error:
        if needs_transformers_5.args[0] and "cannot train on packed rows" in str(error):
            pytest.skip("refused, as transformers 4 has no mask for it")
        raise
    assert_same_step(fast, ordinary, packed, unpacked)
    expected = ordinary(**unpacked).logits[unpacked["labels"] != -100].sum(1).sort().values
    targets = packed.pop("labels") != -100
    for mode in (fast.train, fast.eval):
        found = mode()(**packed).logits[targets].sum(1).sort().values
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_rows_packed_by_version_0_1_are_too_with_a_warning():
    packed = padded(
        {name: PACKED[name] for name in ("input_ids", "position_ids")}
        | {"packed": [1] * len(PACKED["packed"])}
    )
    del packed["packed"]
    with pytest.warns(UserWarning, match="packed=False"):
        assert_same_step(*twins("roberta"), packed, padded())


@needs_transformers_5
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_attention_costs_the_squares_of_the_sequences_and_never_of_the_row(family):
    rows = toy_rows(200, 10, 60)
    batch = padded(pack_dataset(datasets.Dataset.from_list(rows), 8192)[:])
    fast, ordinary = twins(family)
    assert_same_step(fast, ordinary, batch, padded(rows))
    with torch.profiler.profile(record_shapes=True) as profile:
        fast(**batch)
    shapes = [event.input_shapes for event in profile.events() if event.input_shapes]
    calls = [e for e in profile.events() if e.name == "aten::scaled_dot_product_attention"]
    squares = sum(e.input_shapes[0][0] * e.input_shapes[0][2] ** 2 for e in calls)
    least = 2 * sum(len(row["input_ids"]) ** 2 for row in rows)  # in two layers
    assert least <= squares < 1.25 * least  # a few short sequences share a call, under a mask
    sizes = [torch.Size(s).numel() for each in shapes for s in each if s and type(s[0]) is int]
    assert max(sizes) < 100 * tokens(batch)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_without_labels_or_in_evaluation_the_outputs_are_the_ordinary_ones(family):
    (fast, ordinary), batch = twins(family), padded()
    fast(**batch)
    features = {name: batch[name] for name in batch if name != "labels"}
    assert fast(**features).logits.equal(ordinary(**features).logits)
    torch.testing.assert_close(fast.eval()(**batch), ordinary.eval()(**batch), atol=0, rtol=0)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_it_divides_by_the_steps_count(family, mode):
    (fast, ordinary), batch = twins(family), padded()
    loss = getattr(fast, mode)()(**batch, num_items_in_batch=torch.tensor(1000)).loss
    torch.testing.assert_close(1000 * loss, ordinary(**batch).loss * (batch["labels"] >= 0).sum())


@pytest.mark.parametrize("flags", [{"return_dict": False}, {"output_hidden_states": True}])
def test_other_outputs_that_are_asked_for_are_returned(flags):
    (fast, ordinary), batch = twins(), padded()
    found, expected = (model(**batch, **flags) for model in (fast, ordinary))
    torch.testing.assert_close(found, expected)  # at the padding too


def test_labels_padded_with_the_pad_id_give_the_loss_of_those_padded_with_minus_100():
    assert_same_step(*twins(), padded(label_pad="pad"), padded())


def test_targets_in_the_padding_count_as_they_ordinarily_do():
    batch = padded()
    assert_same_step(*twins(), batch | {"labels": batch["labels"].clamp(min=PAD)})


def test_a_batch_with_no_target_has_a_loss_of_zero_that_reaches_every_weight():
    fast, _ = twins()
    loss = fast(**toy_collator(mlm_probability=0)(ROWS)).loss
    loss.backward()
    assert loss == 0
    assert all(weight.grad is not None and not weight.grad.any() for weight in fast.parameters())


def test_the_callers_batch_is_not_changed():
    batch = padded(PACKED)
    twins()[0](**batch)
    torch.testing.assert_close(batch, padded(PACKED))
