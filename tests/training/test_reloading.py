"""A checkpoint comes back whole, for a resume and as the best model."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    HUB_NAMES,
    load_tokenizer,
    tiny_model,
    toy_collator,
    toy_text,
    toy_trainer,
    weights,
)
from torch import nn
from transformers import AutoModelForMaskedLM, TrainerCallback

from mlm_collator import MLMCollator

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-2}
KEEPING_THE_FIRST = EVERY_STEP | {
    "eval_strategy": "steps",
    "eval_steps": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "earliness",
}


def edit_file(folder, edit):
    file = folder / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(edit(stored), file, {"format": "pt"})


def with_old_names(stored):
    def old(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    return {old(name): tensor for name, tensor in stored.items()}


@pytest.fixture(params=["tied", "untied"])
def load(request, tmp_path):
    """Loads a model whose file names its layer norms as that of bert-base-uncased does."""
    tiny_model(tie_word_embeddings=request.param == "tied").save_pretrained(tmp_path / "start")
    edit_file(tmp_path / "start", with_old_names)
    return lambda: AutoModelForMaskedLM.from_pretrained(tmp_path / "start")


def train_and_keep_the_first(folder, model, collator=None, rows=None, **settings):
    """Returns the weights that the model had after its first step."""
    after_each_step = []

    def earliness(_):
        after_each_step.append(weights(model))
        return {"earliness": -len(after_each_step)}

    extra = {"compute_metrics": earliness}
    toy_trainer(folder, model, collator, rows, extra, **KEEPING_THE_FIRST | settings).train()
    assert not after_each_step[0].equal(after_each_step[-1])
    return after_each_step[0]


def test_the_best_model_has_every_tensor_of_its_checkpoint(tmp_path, load):
    model = load()
    best = train_and_keep_the_first(tmp_path, model, max_steps=3)
    assert weights(model).equal(best)


@pytest.mark.slow
def test_so_has_the_real_bert_base_uncased(tmp_path):
    tokenizer = load_tokenizer("bert")
    model = AutoModelForMaskedLM.from_pretrained(HUB_NAMES["bert"])
    rows = [tokenizer(text) for text in toy_text(2)]
    settings = {"max_steps": 2, "optim": "sgd", "save_only_model": True}
    best = train_and_keep_the_first(tmp_path, model, MLMCollator(tokenizer), rows, **settings)
    assert weights(model).equal(best)


def assert_resumes_exactly(folder, make_model):
    whole = toy_trainer(folder, make_model(), max_steps=4, **EVERY_STEP)
    whole.train()
    resumed = toy_trainer(folder, make_model(), max_steps=4, **EVERY_STEP)
    resumed.train(str(folder / "checkpoint-2"))
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), atol=1e-6, rtol=0)


def test_a_resumed_run_ends_where_the_unbroken_one_did(tmp_path, load):
    assert_resumes_exactly(tmp_path, load)


class SharingEmbeddings(nn.Module):
    """Two models with one table of embeddings, as in ELECTRA's recipe."""

    def __init__(self):
        super().__init__()
        self.first = tiny_model()
        self.second = copy.deepcopy(self.first)
        self.second.bert.embeddings = self.first.bert.embeddings

    def forward(self, input_ids, attention_mask, labels):
        models = self.first, self.second
        return {"loss": sum(each(input_ids, attention_mask, labels=labels).loss for each in models)}


def test_a_module_of_ones_own_with_tied_weights_saves_and_resumes(tmp_path):
    assert_resumes_exactly(tmp_path, SharingEmbeddings)
    SharingEmbeddings().load_state_dict(load_file(tmp_path / "checkpoint-4/model.safetensors"))


@pytest.mark.parametrize("make_model", [tiny_model, SharingEmbeddings])
def test_a_tensor_that_the_checkpoint_lacks_is_an_error(tmp_path, make_model):
    toy_trainer(tmp_path, make_model(), max_steps=1, **EVERY_STEP).train()
    lost = "layer.1.output.dense.bias"
    edit_file(
        tmp_path / "checkpoint-1",
        lambda stored: {name: stored[name] for name in stored if not name.endswith(lost)},
    )
    trainer = toy_trainer(tmp_path, make_model(), toy_collator(), max_steps=2)
    with pytest.raises(ValueError, match=f"checkpoint-1 lacks . of the model's tensors.*{lost}"):
        trainer.train(True)


def test_an_untied_model_resumes_from_the_one_bias_that_transformers_4_saved(tmp_path):
    toy_trainer(tmp_path, tiny_model(tie_word_embeddings=False), max_steps=1, **EVERY_STEP).train()
    checkpoint, bias = tmp_path / "checkpoint-1", torch.linspace(-9, 9, 100)

    def with_one_bias(stored):
        stored.pop("cls.predictions.decoder.bias", None)
        return stored | {"cls.predictions.bias": bias}

    edit_file(checkpoint, with_one_bias)
    model = tiny_model(tie_word_embeddings=False)
    toy_trainer(tmp_path, model, max_steps=2, learning_rate=1e-2).train(str(checkpoint))
    torch.testing.assert_close(model.get_output_embeddings().bias, bias, atol=0.05, rtol=0)


def test_a_best_checkpoint_that_is_gone_is_an_error(tmp_path):
    class Cleaner(TrainerCallback):
        def on_epoch_end(self, *_, **__):
            shutil.rmtree(tmp_path / "checkpoint-1")

    extra = {"compute_metrics": lambda _: {"earliness": 0}, "callbacks": [Cleaner]}
    trainer = toy_trainer(tmp_path, tiny_model(), extra=extra, max_steps=2, **KEEPING_THE_FIRST)
    with pytest.raises(ValueError, match=r"best checkpoint, .*checkpoint-1, is gone"):
        trainer.train()
