"""Models with the Hub kernels that transformers 5 loads on a GPU, here with a local one."""

import pytest
import torch
import transformers
from local_kernel import use_local_kernel
from support import gradients, tiny_model, toy_collator, toy_trainer
from twins import ROWS, assert_same_step, padded, positions_computed, savings_of, tokens, twins

from mlm_collator import compare
from mlm_collator.evaluation.tasks.fine_tune import trainable_copy
from mlm_collator.evaluation.tasks.rows import Row
from mlm_collator.models.loading import load_encoder, load_masked_lm

pytestmark = [
    pytest.mark.skipif(
        not hasattr(transformers.PreTrainedModel, "kernels_mode"),
        reason="this transformers does not swap kernels with a model's mode",
    ),
    pytest.mark.skipif(torch.__version__ < "2.7", reason="there `kernels` needs an accelerator"),
]


def kernels_of(model):
    return [vars(module).get("forward") for module in model.modules()]


def test_every_saving_stays_on_and_every_weight_learns(tmp_path):
    fast, ordinary = twins()
    use_local_kernel(fast, tmp_path)
    for _ in range(2):
        assert any(kernels_of(fast.eval()))
        assert not any(kernels_of(fast.train()))
        assert_same_step(fast, ordinary, padded())
        assert positions_computed(fast, padded()) == tokens(padded())
    assert fast(**padded()).logits is None


def test_a_trainer_checks_once_and_evaluates_with_the_savings(tmp_path, caplog):
    model = tiny_model()
    use_local_kernel(model, tmp_path)
    trainer = toy_trainer(tmp_path, model, max_steps=2, eval_strategy="steps", eval_steps=1)
    trainer.evaluate()
    (checked,) = savings_of(model)
    trainer.train()
    assert [each is checked for each in savings_of(model)] == [True]
    assert not any(checked.faults.values())
    assert "your hooks" not in caplog.text


@pytest.mark.parametrize("training", [True, False])
def test_our_tools_leave_the_mode_and_the_kernels_as_they_were(tmp_path, training):
    model = tiny_model()
    use_local_kernel(model, tmp_path)
    before = kernels_of(model.train(training)), model.kernels_mode
    compare({"one": model, "other": tiny_model()}, toy_collator(), ROWS)
    assert (kernels_of(model), model.kernels_mode) == before
    assert all(module.training == training for module in model.modules())
    learning = gradients(model, model(**padded()).loss)
    assert (learning.keys() == dict(model.named_parameters()).keys()) == training


@pytest.mark.parametrize("load", [load_masked_lm, load_encoder])
def test_a_model_that_we_load_never_fetches_a_kernel(tmp_path, load):
    tiny_model().save_pretrained(tmp_path)
    assert transformers.AutoModelForMaskedLM.from_pretrained(tmp_path).use_kernels
    assert not any(getattr(each, "use_kernels", False) for each in load(str(tmp_path)).modules())


def test_every_weight_learns_in_the_encoder_that_a_task_fine_tunes(tmp_path):
    model = tiny_model()
    use_local_kernel(model, tmp_path)
    encoder = trainable_copy(model.eval().bert, [Row(padded()["input_ids"].numpy())]).train()
    learning = gradients(encoder, encoder(padded()["input_ids"])[0].square().sum())
    assert learning.keys() == dict(encoder.named_parameters()).keys()
    assert any(kernels_of(model))
