"""What a new model gets by default, and what the flags and a checkpoint change about that."""

import shutil
from pathlib import Path

import pytest
import torch
from jobs import TEXT, model_bytes, prepared, saved, train, workplace  # noqa: F401
from support import toy_text, toy_tokenizer, weights, write_lines

from mlm_collator.pretrain.setup import recipe


def groups(checkpoint="out/checkpoint-3"):
    return torch.load(f"{checkpoint}/optimizer.pt")["param_groups"]


@pytest.mark.parametrize("model_type", ["bert", "roberta", "modernbert"])
def test_the_default_learns_more_than_a_start_without_counts(model_type, monkeypatch):
    flags = f"{TEXT} --model_type={model_type} --max_steps=20 --validation_file=text.txt"
    new = train(flags)
    monkeypatch.setattr(recipe, "is_known", lambda _: False)
    assert new["eval_masked_loss"] < train(flags, "classic")["eval_masked_loss"] - 0.5


def test_flags_win():
    train(TEXT)
    assert [group["algorithm"] for group in groups()] == ["Muon", "AdamW", "AdamW"]
    train(f"{TEXT} --overwrite_output_dir --learning_rate=1e-4 --weight_decay=0.2 --adam_beta1=0.5")
    assert (groups()[0]["initial_lr"], groups()[0]["weight_decay"]) == (1e-4, 0.2)
    assert groups()[1]["betas"][0] == 0.5
    train(f"{TEXT} --overwrite_output_dir --optim=sgd")
    assert "dampening" in groups()[0]
    assert saved("mlm_run")["counts"]
    train(f"{TEXT} --overwrite_output_dir --model_type=electra")
    assert (groups()[0]["initial_lr"], groups()[0]["betas"]) == (2e-3, (0.9, 0.98))


@pytest.mark.parametrize(
    ("first", "then"), [("--optim=adamw_torch", "--optim=adamw_torch"), ("", "--optim=sgd")]
)
def test_a_checkpoint_keeps_its_optimizer(first, then):
    flags = f"{TEXT} --max_steps=4 --save_steps=2"
    train(f"{flags} {first}")
    shutil.copytree("out/checkpoint-2", "again/checkpoint-2")
    train(f"{flags} {then} --resume_from_checkpoint", "again")
    assert model_bytes("again") == model_bytes()


def test_a_new_rate_keeps_each_groups_multiple():
    train(f"{TEXT} --max_steps=4 --save_steps=2")
    shutil.copytree("out/checkpoint-2", "again/checkpoint-2")
    with pytest.warns(UserWarning, match="--learning_rate is 0.0001"):
        train(
            f"{TEXT} --max_steps=4 --save_steps=1 --learning_rate=1e-4 --resume_from_checkpoint",
            "again",
        )
    old, new = (
        torch.load(f"{name}/checkpoint-4/scheduler.pt")["base_lrs"] for name in ("out", "again")
    )
    assert new == pytest.approx([1e-4 * rate / old[0] for rate in old])
    assert len(set(new)) > 1


@pytest.mark.parametrize("rows", ["", "--streaming"])
def test_only_training_text_is_counted(rows):
    started = []
    for name, line in (("text.txt", "a fox"), ("text.txt", "a owl"), ("other.txt", "a owl")):
        write_lines(Path("held.txt"), [line] * 50)
        write_lines(Path("other.txt"), toy_text(seed=1))
        flags = f"--train_file {name} held.txt --validation_file=held.txt {rows}"
        started.append(weights(prepared(flags).model))
    assert started[0].equal(started[1])
    assert not started[0].equal(started[2])


@pytest.mark.parametrize(
    ("start", "flags", "muon", "rate"),
    [
        ("out", "--optim=muon", True, 1e-3),
        ("out", "", False, 5e-5),
        ("other", "--optim=muon", True, 5e-5),
    ],
)
def test_a_model_of_ours_goes_on_with_muon_at_a_rate_that_fits_it(start, flags, muon, rate):
    train(TEXT)
    shutil.copytree("out", "other", ignore=shutil.ignore_patterns("mlm_run.json"))
    for previous, phase in ((start, "second"), ("second", "third")):
        train(f"{TEXT} --model_name_or_path={previous} --max_seq_length=48 {flags}", phase)
        record = saved("mlm_run", phase)
        assert (record["muon"], record["phases"][0]["learning_rate"]) == (muon, rate)


def test_a_small_mixture_that_never_ends_is_counted_only_a_few_times_over(monkeypatch):
    counted = []
    monkeypatch.setattr(recipe, "start_from_sample", lambda _, rows, __: counted.append(rows))
    prepared("--train_file text.txt text.txt --file_weights 1 3 --streaming")
    distinct = sum(map(len, toy_tokenizer()(toy_text())["input_ids"]))
    assert 10 * distinct < len(counted[0].values) < 40 * distinct
