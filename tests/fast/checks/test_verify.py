"""Savings are tried on the model at hand, and what fails falls back and says why."""

import copy
import logging
import random

import numpy as np
import pytest
import torch
import zoo
from support import rows_through, tiny_model, toy_collator, toy_rows, training_arguments
from transformers import (
    AlbertForPreTraining,
    BertForMaskedLM,
    BertForSequenceClassification,
    BertForTokenClassification,
    RobertaForSequenceClassification,
    Trainer,
)
from twins import (
    ROWS,
    assert_same_step,
    needs_transformers_5,
    padded,
    tokens,
    twins,
)

from mlm_collator import fast_model


def pair(model):
    return fast_model(copy.deepcopy(model)), model


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "mlm_collator")
    return lambda: [record.message for record in caplog.records if record.name == "mlm_collator"]


@needs_transformers_5
@pytest.mark.parametrize(
    ("family", "line"),
    [
        ("bert", "on: no padding, logits at targets only, logits in chunks, last layer at"),
        ("deberta-v2", "off: no padding (its attention does not go through AttentionInterface)"),
        ("mobilebert", "off: no padding (the logits differ by"),
    ],
)
def test_one_line_says_what_is_on_and_why_the_rest_is_not(family, line, lines):
    fast, _ = twins(
        family,
        **{"embedding_size": 8, "intra_bottleneck_size": 8} if family == "mobilebert" else {},
    )
    for count in (2, 5, 3):
        fast(**padded(toy_rows(count)))
    assert len(lines()) == 1
    assert line in lines()[0]


def test_the_trials_run_once_on_a_few_dozen_tokens_whatever_the_batch():
    fast, _ = twins()
    batch = padded(toy_rows(30, 100, 100))
    with rows_through(fast.bert.encoder.layer[0].intermediate.dense) as seen:
        fast(**batch)
        assert max(seen[:-1]) < 48
        seen.clear()
        fast(**batch)
    assert seen == [tokens(batch)]


class Dicing(BertForMaskedLM):
    calls = 0

    def forward(self, input_ids, attention_mask, labels):
        self.noise = random.random() + np.random.rand() + torch.rand(1).item()
        self.count += 1
        self.steps += 1
        return super().forward(input_ids, attention_mask, labels=labels)


def test_they_disturb_neither_the_generators_nor_the_model():
    model = Dicing(tiny_model().config)
    model.count = 0
    model.register_buffer("steps", torch.zeros(()))
    results = []
    for each in pair(model):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        each(**padded())
        results.append(
            (each.noise, each.count, int(each.steps), [m.training for m in each.modules()])
        )
    assert results[0] == results[1]


def test_big_bird_keeps_its_sparse_attention_after_such_short_rows():
    model = zoo.build("BigBirdForMaskedLM", "big_bird")
    model.config.block_size = 4
    fast, ordinary = pair(type(model)(model.config))
    assert_same_step(fast, ordinary, padded(toy_rows(2, 60, 62)))
    assert (
        fast.bert.attention_type
        == fast.bert.encoder.layer[0].attention.attention_type
        == "block_sparse"
    )


def test_a_model_that_changes_itself_in_a_check_keeps_only_the_savings_of_its_head(lines):
    settings = {"block_size": 64, "num_random_blocks": 3, "max_position_embeddings": 1024}
    fast, ordinary = pair(zoo.build("BigBirdForMaskedLM", "big_bird", **settings))
    batch = padded([*toy_rows(1, 766, 766), *toy_rows(1, 498, 498)])
    assert_same_step(fast, ordinary, batch)
    assert "last layer at targets only (it changes itself" in lines()[0]
    assert fast(**batch).logits is None


@pytest.mark.parametrize("rows", [toy_rows(3, 20, 20), ROWS], ids=["full", "padded"])
def test_a_last_layer_that_takes_only_a_flat_row_of_targets_gets_no_other(rows):
    assert_same_step(*pair(zoo.build("XmodForMaskedLM", "xmod")), padded(rows))


class LateTerm(BertForMaskedLM):
    weight = 0.0

    def forward(self, input_ids, attention_mask, labels):
        outputs = super().forward(input_ids, attention_mask, labels=labels)
        outputs.loss += self.weight * outputs.logits[attention_mask == 1].square().mean()
        return outputs


def test_a_term_that_is_zero_at_first_still_counts_later():
    models = pair(LateTerm(tiny_model().config))
    for weight in (0.0, 5.0):
        for model in models:
            model.weight = weight
        assert_same_step(*models, padded())


class ReadsThePadding(BertForMaskedLM):
    def forward(self, input_ids, attention_mask, labels):
        outputs = super().forward(input_ids, attention_mask, labels=labels)
        outputs.loss += outputs.logits.square().mean()
        return outputs


def test_a_loss_that_reads_the_padding_gets_it_computed():
    assert_same_step(*pair(ReadsThePadding(tiny_model().config)), padded())


@pytest.mark.parametrize(
    ("kind", "family", "column"),
    [
        (BertForSequenceClassification, "bert", "labels"),
        (RobertaForSequenceClassification, "roberta", "labels"),
        (AlbertForPreTraining, "albert", "sentence_order_label"),
        (BertForTokenClassification, "bert", None),
    ],
)
def test_other_heads_skip_the_padding_too(kind, family, column):
    config = tiny_model(family, initializer_range=0.3, classifier_dropout_prob=0.0).config
    fast, ordinary = pair(kind(config))
    for side in ("left", "right"):
        batch = padded(side=side)
        if column is None:
            batch["labels"] = batch["labels"].clamp(max=1)
        else:
            batch[column] = torch.arange(6) % 2
        assert_same_step(fast, ordinary, batch)
    layer = next(m for m in fast.base_model.encoder.modules() if type(m) is torch.nn.Linear)
    with rows_through(layer) as seen:
        fast(**batch)
    assert needs_transformers_5.args[0] or seen == [tokens(batch)]


@needs_transformers_5
def test_a_soft_cap_that_small_logits_would_hide_is_found(lines):
    fast, ordinary = pair(zoo.build("NanoChatForCausalLM", "nanochat"))
    fast(**padded())
    assert "it transforms its logits" in lines()[0]
    for model in (fast, ordinary):
        model.get_output_embeddings().weight.data *= 300
    assert_same_step(fast, ordinary, padded(), atol=1e-3, rtol=1e-3)


@needs_transformers_5
def test_a_leak_is_found_in_half_precision_too(lines):
    fast_model(zoo.build("MobileBertForMaskedLM", "mobilebert").bfloat16())(**padded())
    assert "tokens attend across sequences" in lines()[0]


def test_an_input_that_no_trial_covers_takes_the_ordinary_path():
    fast, ordinary = twins("xlm", emb_dim=16, n_langs=2)
    for model in (fast, ordinary):
        model.transformer.eval()  # no dropout
    batch = padded()
    assert_same_step(fast, ordinary, batch | {"langs": batch["input_ids"] % 2})


def test_a_new_output_layer_is_tried_anew():
    fast, ordinary = twins()
    fast(**padded())
    for model in (fast, ordinary):
        torch.manual_seed(0)
        model.resize_token_embeddings(120)
    assert_same_step(fast, ordinary, padded())
    assert fast(**padded()).logits is None


def test_noise_that_depends_on_the_padded_length_keeps_the_padding(tmp_path):
    fast, _ = twins()
    args = training_arguments(tmp_path, max_steps=1, neftune_noise_alpha=5)
    with rows_through(fast.bert.encoder.layer[0].intermediate.dense) as seen:
        Trainer(fast, args, toy_collator(), ROWS).train()
    assert seen[-1] == padded()["input_ids"].numel()


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="takes a torch model, got str"):
        fast_model("bert-base-uncased")
