"""`train.py --task_file`, `mlm-collator task`, and the dropout that a model is saved with."""

# ruff: noqa: F811

from pathlib import Path

import pytest
from jobs import TEXT, batches, launch, model_bytes, saved, train, workplace  # noqa: F401
from support import tiny_model, toy_text, toy_tokenizer, unpadded, write_lines

from mlm_collator.cli.main import main
from mlm_collator.evaluation.tasks.task import Task

BRIEFLY = "--task_options steps=2"
ALONE = "about the masked loss alone"


@pytest.fixture(autouse=True)
def files(workplace):
    texts = [" ".join(reversed(text.split())) for text in dict.fromkeys(toy_text(100, seed=2))]
    rows = [f"{text},{'fox' in text}" for text in texts]
    for name, own in {"task.csv": rows[:40], "test.csv": rows[40:60]}.items():
        write_lines(Path(name), ["text,label", *own])
    for part in (tiny_model(vocab_size=len(toy_tokenizer())), toy_tokenizer()):
        part.save_pretrained("start")


@pytest.mark.parametrize("start", ["", "--model_name_or_path=start --lora_rank=2"])
def test_a_run_closes_with_the_tasks_verdict(start, capsys):
    results = train(f"{TEXT} {start} --task_file task.csv test.csv {BRIEFLY}")
    printed = capsys.readouterr().out
    assert printed.splitlines()[-1].startswith("On the task, ")
    assert "40 training and 20 test examples" in printed
    assert ALONE not in printed
    change = results["task_after_accuracy"] - results["task_before_accuracy"]
    assert results["task_change_accuracy"] == pytest.approx(change)
    assert "eval_loss" in results
    assert printed.splitlines()[-1] in Path("out/README.md").read_text().partition("## Task")[2]


def test_the_test_texts_are_kept_out_of_pretraining(batches):
    job = "--train_file task.csv --line_by_line --do_train --max_steps=8 --tokenizer_name=tokenizer"
    train(f"{job} --task_file task.csv {BRIEFLY}")
    rows = [row for batch in batches for row in unpadded(batch)]
    originals = {tuple(x if y < 0 else y for x, y in zip(*row, strict=True)) for row in rows}
    tested = {tuple(toy_tokenizer().encode(each.texts[0])) for each in Task.read("task.csv").test}
    assert len(tested) == 8
    assert len(originals) > 25
    assert not originals & tested


def test_a_test_text_that_was_pretrained_on_all_the_same_is_not_tested(capsys):
    rows = [line.split(",") for line in Path("test.csv").read_text().splitlines()[1:]]
    tested = [f"{text} {text}" for text, _ in rows]  # so that each fills a window
    write_lines(Path("test.csv"), ["text,label", *(f"{t} {t},{label}" for t, label in rows)])
    write_lines(Path("text.txt"), [*toy_text(), " ".join(tested[:5])])
    with pytest.warns(UserWarning, match="5 of the 20 test texts stand in the corpus"):
        train(f"{TEXT} --task_file task.csv test.csv {BRIEFLY}")
    assert "15 test examples" in capsys.readouterr().out


def test_the_options_reach_the_reader():
    lines = Path("task.csv").read_text().splitlines()[1:]
    write_lines(Path("a.tsv"), ['"So" ' + line.replace(",", "\t") for line in lines])
    job = f"{TEXT} --task_file a.tsv"
    with pytest.raises(SystemExit, match=r"add: --task_options quotes=false$"):
        train(job)
    options = "quotes=false text_column=1 metric=accuracy learning_rates=1e-3,1e-2"
    assert "task_after_accuracy" in train(f"{job} {BRIEFLY} {options}")


def test_without_a_task_the_run_says_so_and_can_be_judged_later(capsys):
    job = f"{TEXT} --resume_from_checkpoint=auto"
    first, weights = train(job), model_bytes()
    assert ALONE in capsys.readouterr().out
    assert train(f"{job} --task_file task.csv {BRIEFLY}").items() > first.items()
    assert "finished already" in capsys.readouterr().out
    assert model_bytes() == weights


def test_two_ranks_give_one_verdict():
    codes, printed = launch(f"{TEXT} --task_file task.csv {BRIEFLY}", ranks=2)
    assert codes == [0, 0]
    assert [text.count("On the task") for text in printed] == [1, 0]
    assert "task_change_macro_f1" in saved("all_results")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("text.txt", "text.txt has no column of labels"),
        ("task.csv --task_options epochs=3", "name=value for one of"),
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
        [
            "task",
            "start",
            "start",
            "--train=task.csv",
            "--test=test.csv",
            "--examples_per_label=4",
            "--steps=2",
            "--json=kept.json",
        ]
    )
    printed = capsys.readouterr().out
    assert "\n8 training and 20 test examples" in printed
    assert saved("kept", ".")["verdict"] in printed
    assert printed.endswith("no clear difference between start and start again.\n")


@pytest.mark.parametrize(
    ("flags", "rate"), [("", 0.1), ("--config_overrides=hidden_dropout_prob=0", 0)]
)
def test_a_tiny_model_trains_without_dropout_and_is_saved_with_it(flags, rate):
    train(f"{TEXT} --save_steps=2 {flags}")
    assert saved("config", "out/checkpoint-2")["hidden_dropout_prob"] == 0
    assert saved("config")["hidden_dropout_prob"] == rate
