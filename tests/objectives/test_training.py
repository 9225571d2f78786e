"""`MLMTrainer` with loss weights, and with an encoder and a decoder."""

import math
from functools import partial

import pytest
import torch
from ranks import on_ranks
from support import (
    tiny_model,
    toy_collator,
    toy_rows,
    toy_spans,
    toy_trainer,
    weights,
)
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from mlm_collator import DiffusionCollator

ROWS = toy_rows(16)
diffusion = partial(toy_collator, cls=DiffusionCollator)


def seq2seq(family, dropout=0.0):
    sizes = {
        "t5": {"d_ff": 16, "d_kv": 4, "num_layers": 1, "num_heads": 2, "dropout_rate": dropout},
        "bart": {
            f"{h}_{k}": 2
            for h in ("encoder", "decoder")
            for k in ("layers", "attention_heads", "ffn_dim")
        }
        | {"dropout": dropout},
    }
    ids = {"vocab_size": 200, "pad_token_id": 0, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, d_model=16, **ids, **sizes[family])
    return AutoModelForSeq2SeqLM.from_config(config)


SETUPS = {
    "diffusion": (partial(tiny_model, initializer_range=0.3), diffusion),
    "t5": (partial(seq2seq, "t5"), toy_spans),
    "bart": (partial(seq2seq, "bart"), toy_spans),
    "infilling": (partial(seq2seq, "bart"), partial(toy_spans, infilling=True)),
}


def plain_loss(model, batch, smoothing=0.0):
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    losses = torch.nn.functional.cross_entropy(
        model(**inputs).logits.mT, batch["labels"], reduction="none", label_smoothing=smoothing
    )
    shares = batch.get("loss_weights", batch["labels"] != -100)
    return (losses * shares).sum() / shares.sum()


def after_one_step(name, smoothing=0.0):
    build, collator = SETUPS[name]
    model, step = build(), collator().per_epoch(42)
    plain_loss(
        model, step([r | {"example_number": n} for n, r in enumerate(ROWS)]), smoothing
    ).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    return weights(model)


def one_step_trainer(folder, name, rows, accumulation, extra=None, **settings):
    build, collator = SETUPS[name]
    settings |= {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation}
    settings |= {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
    return toy_trainer(folder, build(), collator(), ROWS, extra, **settings)


@pytest.mark.parametrize(("fast", "smoothing"), [(True, 0), (True, 0.1), (False, 0), (False, 0.1)])
@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.slow
def test_an_accumulated_step_is_that_of_the_whole_batch(tmp_path, name, fast, smoothing):
    extra = {"fast_model": fast}
    trainer = one_step_trainer(tmp_path, name, 4, 4, extra, label_smoothing_factor=smoothing)
    trainer.train()
    torch.testing.assert_close(
        weights(trainer.model), after_one_step(name, smoothing), atol=1e-5, rtol=1e-4
    )


@pytest.mark.slow
def test_two_ranks_give_that_step_and_that_bound_too(tmp_path):
    (trained, scores), _ = on_ranks(2, step_and_scores, tmp_path)
    torch.testing.assert_close(torch.from_numpy(trained), after_one_step("diffusion"))
    expected = plain_loss(SETUPS["diffusion"][0](), diffusion().fixed()(ROWS[:13])).item()
    assert scores["eval_loss"] == pytest.approx(expected)


def step_and_scores(folder):
    trainer = one_step_trainer(folder, "diffusion", 4, 2, per_device_eval_batch_size=3)
    scores = trainer.evaluate(ROWS[:13])
    trainer.train()
    return weights(trainer.model).numpy(), scores


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("name", SETUPS)
def test_evaluation_reports_the_whole_loss_and_its_perplexity(tmp_path, name, size):
    build, collator = SETUPS[name]
    trainer = toy_trainer(tmp_path, build(), collator(), ROWS, per_device_eval_batch_size=size)
    metrics, batch = trainer.evaluate(), collator().fixed()(ROWS)
    loss = plain_loss(build(), batch).item()
    assert metrics["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert trainer.measurement.loss.value == pytest.approx(loss, rel=1e-5)
    assert metrics["eval_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert metrics["eval_targets"] == (batch["labels"] != -100).sum()
    hidden = ((batch["labels"] > 3) & (batch["labels"] < 100)).sum()
    assert metrics.get("eval_masked_targets") == (None if name == "infilling" else hidden)


@pytest.mark.parametrize("name", ["diffusion", "t5"])
@pytest.mark.slow
def test_a_resume_is_exact_and_the_checkpoint_holds_the_collator(tmp_path, name):
    def trained(resume=None):
        build, collator = SETUPS[name]
        settings = {"max_steps": 5, "save_strategy": "steps", "save_steps": 3}
        trainer = toy_trainer(tmp_path, build(dropout=0.1), collator(), ROWS, **settings)
        trainer.train(resume)
        return weights(trainer.model)

    assert trained().equal(trained(str(tmp_path / "checkpoint-3")))
    kind = type(SETUPS[name][1]())
    assert type(kind.from_pretrained(tmp_path / "checkpoint-3")) is kind


def test_a_loss_function_that_would_not_see_the_weights_is_refused(tmp_path):
    extra = {"compute_loss_func": lambda outputs, labels, **_: outputs.logits.sum()}
    with pytest.raises(ValueError, match="never sees the batch's loss_weights"):
        toy_trainer(tmp_path, None, diffusion(), ROWS, extra).train()
