"""fast_model follows a model that its user changes, and leaves no trace where it only visits."""

import copy
import gc
import logging
import weakref

import pytest
import surgery
import torch
from support import gradients, rows_through, tiny_model, toy_collator, toy_rows, toy_trainer
from torch.nn.modules.module import register_module_forward_hook
from transformers import BertForMaskedLM
from transformers.loss.loss_utils import LOSS_MAPPING
from twins import (
    ROWS,
    assert_same_step,
    needs_transformers_5,
    padded,
    positions_computed,
    savings_of,
    tokens,
    twins,
)

from mlm_collator import compare, fast_model
from mlm_collator.fast.checks import dry_run


@pytest.mark.parametrize(
    "change",
    [surgery.drop_the_last_layer, surgery.append_a_layer, surgery.copy_the_encoder],
)
@needs_transformers_5
def test_a_changed_model_gets_its_savings_back(change):
    fast, _ = twins()
    fast(**padded())
    change(fast)
    with rows_through(fast.bert.encoder.layer[-1].intermediate.dense) as seen:
        assert positions_computed(fast, padded()) == tokens(padded())
    assert seen[-1] == (padded()["labels"] != -100).sum()


def narrow_the_window(model, monkeypatch):
    model.config.local_attention = 4


def register_another_loss(model, monkeypatch):
    stock = LOSS_MAPPING[model.loss_type]
    monkeypatch.setitem(LOSS_MAPPING, model.loss_type, lambda *a, **k: 2 * stock(*a, **k))


def override_the_loss_function(model, monkeypatch):
    class Doubled(type(model)):
        def loss_function(self, *args, **kwargs):
            return 2 * LOSS_MAPPING[self.loss_type](*args, **kwargs)

    model.__class__ = Doubled


@pytest.mark.parametrize(
    "change", [narrow_the_window, register_another_loss, override_the_loss_function]
)
def test_settings_and_losses_that_change_elsewhere_are_noticed(change, monkeypatch):
    fast, ordinary = twins("modernbert")
    fast(**padded())
    for model in (fast, ordinary):
        change(model, monkeypatch)
    assert_same_step(fast, ordinary, padded())


def modules_of(model):
    return [module for module in model.modules() if not isinstance(module, torch.nn.ModuleList)]


def test_a_hook_on_any_module_sees_what_it_would_see_and_only_that():
    (fast, ordinary), batch = twins(), padded()
    fast(**batch)
    for pair in zip(modules_of(fast), modules_of(ordinary), strict=True):
        seen = [], []
        for model, module, outputs in zip((fast, ordinary), pair, seen, strict=True):
            with module.register_forward_hook(lambda _, __, y, to=outputs: to.append(y)):
                model(**batch)
        torch.testing.assert_close(*seen)
    assert len(savings_of(fast)) == 1  # hooks that come and go need no new checks
    assert fast(**batch).logits is None


@pytest.mark.parametrize("where", ["layer", "everywhere"])
def test_hooks_never_see_the_samples_of_the_checks_and_are_named_in_the_log(caplog, where):
    (fast, _), shapes = twins(), []
    layer = fast.bert.encoder.layer[0].output
    register = layer.register_forward_hook if where == "layer" else register_module_forward_hook
    with register(lambda module, _, y: shapes.append(y.shape[:2]) if module is layer else None):
        outputs = fast(**padded())
    assert shapes == [padded()["input_ids"].shape]
    assert (outputs.logits is None) == (where == "layer")  # the head still skips what it can
    assert [r.levelno for r in caplog.records if "your hooks" in r.message] == [logging.WARNING]


def test_two_fast_models_may_share_an_encoder():
    (one, ordinary), other = twins(), twins()[0]
    other.bert, other.cls.predictions.decoder.weight = one.bert, one.get_output_embeddings().weight
    for fast in (one, other, one):
        assert_same_step(fast, ordinary, padded())


class LateTermOnThePadding(BertForMaskedLM):
    weight = 0.0

    def forward(self, input_ids, attention_mask, labels):
        outputs = super().forward(input_ids, attention_mask, labels=labels)
        outputs.loss += self.weight * outputs.logits.square().mean()
        return outputs


def test_a_forward_of_the_users_keeps_the_padding_that_no_check_would_see_it_read():
    ordinary = LateTermOnThePadding(tiny_model(initializer_range=0.3).config)
    fast = fast_model(copy.deepcopy(ordinary))
    fast(**padded())
    fast.weight = ordinary.weight = 5.0
    assert_same_step(fast, ordinary, padded())


@pytest.mark.parametrize("key", [1, -1, slice(2), "logits"])
def test_no_position_of_the_output_changes_its_meaning(key):
    outputs = twins()[0](**padded())
    assert outputs[0] is outputs["loss"] is outputs.loss
    assert (outputs.logits, outputs.hidden_states, len(outputs.to_tuple())) == (None, None, 1)
    with pytest.raises(LookupError, match="keep_logits=True"):
        outputs[key]


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("labelled", [True, False])
def test_keep_logits_gives_the_real_tokens_their_logits_and_skips_the_padding(family, labelled):
    (fast, ordinary), batch = twins(family), padded()
    fast_model(fast, keep_logits=True)
    batch = {name: batch[name] for name in batch if labelled or name != "labels"}

    def with_a_term(model):
        outputs = model(**batch)
        loss = outputs.logits[batch["attention_mask"] == 1].square().mean() + (outputs.loss or 0)
        return loss, gradients(model, loss)

    torch.testing.assert_close(with_a_term(fast), with_a_term(ordinary), atol=2e-5, rtol=1e-4)
    layer = next(each for each in fast.base_model.modules() if type(each) is torch.nn.Linear)
    with rows_through(layer) as seen:
        fast(**batch)
    assert needs_transformers_5.args[0] or seen == [tokens(batch)]


@pytest.mark.parametrize("family", ["bert", "esm", "modernbert"])
@pytest.mark.parametrize("rows", [ROWS, toy_rows(2, 9, 9)], ids=["padded", "full"])
def test_second_order_gradients(family, rows):
    results = []
    for model in twins(family, "eager"):
        learning = [each for each in model.parameters() if each.requires_grad]
        loss = model(**padded(rows)).loss
        first = torch.autograd.grad(loss, learning, create_graph=True, allow_unused=True)
        penalty = sum(each.square().sum() for each in first if each is not None)
        results.append(torch.cat([each.flatten() for each in gradients(model, penalty).values()]))
    assert (results[0] - results[1]).norm() < 1e-4 * results[1].norm()


def test_torch_func_gets_the_ordinary_pass():
    def functional_gradients(model):
        def loss(parameters):
            return torch.func.functional_call(model, parameters, (), batch).loss

        return torch.func.grad(loss)(dict(model.named_parameters()))

    batch = padded()
    torch.testing.assert_close(*map(functional_gradients, twins("bert", "eager")))


def test_mlm_trainer_keeps_the_logits_for_a_hook_on_a_wrapper(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(r=2, target_modules=["query"]))
    trainer, shapes = toy_trainer(tmp_path, model), []
    model.register_forward_hook(lambda _, __, outputs: shapes.append(outputs.logits.shape[:2]))
    trainer.compute_loss(model, padded())
    assert shapes == [padded()["labels"].shape]


def state_of(model):
    """The type of every attribute of every module, and its hooks."""
    return [
        {
            name: dict(value) if "hooks" in name else type(value)
            for name, value in vars(each).items()
        }
        for each in model.modules()
    ]


@pytest.mark.parametrize("family", ["bert", "esm", "modernbert"])
def test_comparing_leaves_nothing_on_a_model_and_takes_nothing_off_a_fast_one(family):
    fast, ordinary = twins(family)
    for model in (fast, ordinary):  # a first call may fill a cache of the model's own
        model(**padded())
    before = state_of(fast), state_of(ordinary)
    compare({"fast": fast, "ordinary": ordinary}, toy_collator(), ROWS)
    assert (state_of(fast), state_of(ordinary)) == before
    assert_same_step(fast, ordinary, padded())


def test_what_the_checks_found_keeps_no_model_alive():
    fast, _ = twins()
    fast(**padded())
    reference = weakref.ref(fast)
    del fast
    gc.collect()
    assert reference() is None


def test_a_check_under_autocast_leaves_no_weight_without_its_gradient():
    model, batch = tiny_model(), padded()
    with torch.autocast("cpu", torch.bfloat16):
        with dry_run.dry_run(model, torch.device("cpu")), torch.autocast("cpu", torch.bfloat16):
            model(**batch)
        loss = model(**batch).loss
    assert gradients(model, loss).keys() == dict(model.named_parameters()).keys()
