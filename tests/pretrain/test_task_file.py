"""`train.py --task_file`, `mlm-collator task`, and the dropout that a model is saved with."""

# ruff: noqa: F811

from pathlib import Path

import pytest
from jobs import TEXT, launch, model_bytes, saved, train, workplace  # noqa: F401
from support import tiny_model, toy_text, toy_tokenizer, write_lines

from mlm_collator.cli.main import main
from mlm_collator.evaluation import task

ALONE = "about the masked loss alone"


def shorten(rank=0, patch=setattr):
    patch(task, "_FEWEST_STEPS", 2)
    patch(task, "_EPOCHS", 1)


@pytest.fixture(autouse=True)
def files(workplace, monkeypatch):
    shorten(patch=monkeypatch.setattr)
    rows = [f"{text},{'fox' in text}" for text in dict.fromkeys(toy_text(100, seed=2))]
    for name, own in {"task.csv": rows[:40], "test.csv": rows[40:60]}.items():
        write_lines(Path(name), ["text,label", *own])
    for part in (tiny_model(vocab_size=len(toy_tokenizer())), toy_tokenizer()):
        part.save_pretrained("start")


@pytest.mark.parametrize("start", ["", "--model_name_or_path=start --lora_rank=2"])
def test_a_run_closes_with_the_tasks_verdict(start, capsys):
    results = train(f"{TEXT} {start} --task_file task.csv test.csv")
    printed = capsys.readouterr().out
    assert printed.splitlines()[-1].startswith("On the task, ")
    assert "40 training and 20 test examples" in printed
    assert ALONE not in printed
    change = results["task_after_accuracy"] - results["task_before_accuracy"]
    assert results["task_change_accuracy"] == pytest.approx(change)
    assert "eval_loss" in results


def test_without_a_task_the_run_says_so_and_can_be_judged_later(capsys):
    job = f"{TEXT} --resume_from_checkpoint=auto"
    first, weights = train(job), model_bytes()
    assert ALONE in capsys.readouterr().out
    assert train(f"{job} --task_file task.csv").items() > first.items()
    assert "finished already" in capsys.readouterr().out
    assert model_bytes() == weights


def test_two_ranks_give_one_verdict():
    codes, printed = launch(f"{TEXT} --task_file task.csv", ranks=2, before=shorten)
    assert codes == [0, 0]
    assert [text.count("On the task") for text in printed] == [1, 0]
    assert "task_change_macro_f1" in saved("all_results")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("text.txt", "one column of labels in text.txt"),
        ("task.csv test.csv test.csv", "at most a test file"),
        ("task.csv --do_eval --model_name_or_path=start", "mlm-collator task"),
    ],
)
def test_a_bad_task_is_refused_before_any_work(flags, message):
    with pytest.raises(SystemExit, match=message):
        train(f"{TEXT} --task_file {flags}")
    assert not Path("out").exists()


def test_the_command_holds_a_model_against_itself(capsys):
    main(
        ["task", "start", "start", "--train=task.csv", "--test=test.csv", "--examples_per_label=4"]
    )
    printed = capsys.readouterr().out
    assert printed.startswith("8 training and 20 test examples")
    assert printed.endswith("no clear difference between start and start again.\n")


@pytest.mark.parametrize(
    ("flags", "rate"), [("", 0.1), ("--config_overrides=hidden_dropout_prob=0", 0)]
)
def test_a_tiny_model_trains_without_dropout_and_is_saved_with_it(flags, rate):
    train(f"{TEXT} --save_steps=2 {flags}")
    assert saved("config", "out/checkpoint-2")["hidden_dropout_prob"] == 0
    assert saved("config")["hidden_dropout_prob"] == rate
