"""Layers and losses that agree with the fast path on a sample, and would not in training."""

import copy
from functools import partial

import datasets
import pytest
import torch
from support import PAD, tiny_model, toy_collator, toy_trainer, weights
from torch import nn
from transformers.models.bert import modeling_bert
from twins import ROWS, assert_same_step, padded, twins

from mlm_collator import fast_model, pack_dataset


def torchs_encoder_layer(config):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    return layer, [layer.self_attn.out_proj]


def transformers_attention(config):
    layer = modeling_bert.BertLayer(config)
    return layer, [layer.attention.output.dense]


def with_a_dormant_layer_in_the_head(make):
    """Also returns the linear layers that start at zero, and so hide that it mixes positions."""
    model = tiny_model(initializer_range=0.3)
    layer, projections = make(model.config)
    for weight in nn.ModuleList(projections).parameters():
        nn.init.zeros_(weight)
    head = model.cls.predictions
    head.transform = nn.Sequential(layer, head.transform)
    return model, projections


MIXERS = [
    torchs_encoder_layer,
    pytest.param(
        transformers_attention,
        marks=pytest.mark.skipif(
            not hasattr(modeling_bert, "eager_attention_forward"), reason="it returns a tuple"
        ),
    ),
]


@pytest.mark.parametrize("make", MIXERS)
def test_a_mixing_layer_that_starts_at_zero_gives_the_ordinary_step_once_it_has_learned(make):
    model, projections = with_a_dormant_layer_in_the_head(make)
    before = weights(model)
    fast_model(model)(**padded())
    assert weights(model).equal(before)
    for projection in projections:
        nn.init.normal_(projection.weight)
    ordinary, _ = with_a_dormant_layer_in_the_head(make)
    ordinary.load_state_dict(model.state_dict())
    assert_same_step(model, ordinary, padded())


@pytest.mark.parametrize("make", MIXERS)
def test_packed_rows_are_refused_where_such_a_layer_would_mix_them(make):
    model, _ = with_a_dormant_layer_in_the_head(make)
    packed = padded(pack_dataset(datasets.Dataset.from_list(ROWS), 64)[:])
    with pytest.raises(ValueError, match="cannot train on packed rows"):
        fast_model(model)(**packed)


def test_a_layer_of_torch_that_mixes_only_in_training_sees_the_ordinary_batch():
    ordinary = tiny_model(initializer_range=0.3)
    head = ordinary.cls.predictions
    head.transform = nn.Sequential(nn.Dropout1d(0.5), head.transform)  # it drops whole positions
    losses = []
    for model in (fast_model(copy.deepcopy(ordinary)), ordinary):
        torch.manual_seed(0)
        losses.append(model(**padded()).loss)
    torch.testing.assert_close(*losses)


def test_layers_that_keep_positions_apart_keep_the_savings():
    model = tiny_model()
    head = model.cls.predictions
    head.transform = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16), head.transform)
    assert fast_model(model)(**padded()).logits is None


CLASS_WEIGHTS = torch.cat([torch.ones(50), torch.full((50,), 9.0)])


class WeightedByHand(nn.Module):
    def forward(self, logits, labels):
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        return (losses * CLASS_WEIGHTS[labels.clamp(min=0)]).sum() / (labels != -100).sum()


@pytest.mark.parametrize(
    "loss", [partial(nn.CrossEntropyLoss, weight=CLASS_WEIGHTS), WeightedByHand]
)
@pytest.mark.parametrize("after_a_step", [False, True])
def test_a_loss_with_class_weights_that_no_sample_meets(monkeypatch, tmp_path, loss, after_a_step):
    fast, ordinary = twins()
    unweighted = ordinary(**padded()).loss.item()
    if after_a_step:
        fast(**padded())
    monkeypatch.setattr(modeling_bert, "CrossEntropyLoss", loss)
    expected = ordinary(**padded()).loss.item()
    assert abs(expected - unweighted) > 0.01
    assert_same_step(fast, ordinary, padded())
    in_trainer = toy_trainer(tmp_path, ordinary, rows=ROWS).evaluate()["eval_loss"]
    assert in_trainer == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "setting", [("weight", CLASS_WEIGHTS), ("label_smoothing", 0.2), ("reduction", "sum")]
)
def test_a_loss_module_whose_setting_changes_after_a_step(setting):
    fast, ordinary = twins("distilbert")
    assert fast(**padded()).logits is None
    for model in (fast, ordinary):
        setattr(model.mlm_loss_fct, *setting)
    assert_same_step(fast, ordinary, padded())


def test_a_loss_module_that_ignores_the_pad_id_gets_it(tmp_path):
    expected = tiny_model("distilbert")(**padded()).loss.item()
    model = tiny_model("distilbert")
    model.mlm_loss_fct = nn.CrossEntropyLoss(ignore_index=PAD)
    trainer = toy_trainer(tmp_path, model, toy_collator(label_pad="pad"), ROWS)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert fast_model(model)(**padded(label_pad="pad")).loss.item() == pytest.approx(expected)
