"""A run changes nothing in its output folder but what it wrote, and knows when it is finished."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import faults
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from jobs import (  # noqa: F401
    TEXT,
    TINY,
    arguments,
    finish,
    launch,
    model_bytes,
    saved,
    steps_saved,
    train,
    workplace,
)
from support import contents, tiny_model, toy_text, toy_tokenizer, write_lines

from mlm_collator import MLMTrainer
from mlm_collator.pretrain import main

JOB = f"{TEXT} {TINY} --max_steps=6 --save_steps=2"
AUTO, OVERWRITE = "--resume_from_checkpoint auto", "--overwrite_output_dir"

IN_THE_WAY = [
    *("config.json", "vocab.txt", "vocab.json", "merges.txt", "loss.png", "all_results.json"),
    *("model.safetensors", "adapter_config.json", "training_args.bin", "mlm_run.json"),
    *("checkpoint-2/notes.txt", "checkpoint-4", "checkpoint-6/trainer_state.json"),
]
BYSTANDERS = [
    *("README.md", "notes.txt", "model_v2.safetensors", "adapter/notes.txt", "runs/log"),
    *("checkpoint-9/notes.txt", "checkpoint-best/config.json", "model/config.json"),
    *(".lock", ".partial/draft", ".ready/config.json", ".current", ".link", ".removed-a/b"),
]


def lay_out(folder, names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"the user's {name}")
    return contents(Path(folder))


def save_base(folder="base"):
    tiny_model(vocab_size=len(toy_tokenizer())).save_pretrained(folder)
    toy_tokenizer().save_pretrained(folder)


@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(
    st.sets(st.sampled_from(BYSTANDERS), min_size=3),
    st.sets(st.sampled_from(IN_THE_WAY), max_size=1),
    st.integers(30, 99),
)
@example(set(BYSTANDERS), set(), 85)
def test_whatever_lies_in_the_folder_and_whenever_the_run_is_killed_it_stays(
    bystanders, in_the_way, percent
):
    job = f"{JOB} {AUTO} --tokenizer_name=tokenizer"
    if not Path("unbroken").exists():
        finish(job, "unbroken", before=faults.count_moments)
    out = Path(mkdtemp(dir="."))
    before = lay_out(out, bystanders | in_the_way)
    moment = Path("moments-0").stat().st_size * percent // 100
    launch(job, out, before=partial(faults.signal_at_moment, signal.SIGKILL, moment, 0))
    assert before.items() <= contents(out).items()
    if not in_the_way:
        train(job, out)
        assert model_bytes(out) == model_bytes("unbroken")
        assert before.items() <= contents(out).items()


@pytest.mark.parametrize("name", IN_THE_WAY)
def test_a_file_in_the_way_is_refused_before_any_work(name):
    before = lay_out("out", [name])
    with pytest.raises(SystemExit, match=OVERWRITE):
        train(JOB)
    assert contents(Path("out")) == before
    assert not Path("cache").exists()


def test_the_flag_replaces_what_is_in_the_way_and_nothing_else():
    kept = lay_out("out", BYSTANDERS)
    lay_out("out", IN_THE_WAY)
    train(f"{JOB} {OVERWRITE}")
    after = contents(Path("out"))
    assert {name: text for name, text in after.items() if text.startswith(b"the user's")} == kept


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("out/config.json --add_tokens=terms.txt", "config.json"),
        ("--add_tokens=out/vocab.txt", "vocab.txt"),
        ("--weight_terms=link.txt", "vocab.txt"),
        ("--train_file out/vocab.txt", "vocab.txt"),
        ("--validation_file out/*.txt", "vocab.txt"),
        ("--config_name=out --tokenizer_name=out", "config.json"),
        ("--model_name_or_path=out", "config.json"),
        ("--model_name_or_path=out/checkpoint-2", "checkpoint-2"),
    ],
)
def test_an_input_is_not_replaced_even_with_the_flag(flags, name):
    save_base("out/checkpoint-2")
    Path("out/config.json").write_text('{"seed": 1}')
    write_lines(Path("out/vocab.txt"), ["foxowl"])
    write_lines(Path("terms.txt"), ["foxowl"])
    os.symlink("out/vocab.txt", "link.txt")
    before, (first, *rest) = contents(Path("out")), flags.split()
    file, flags = ([first], rest) if first.endswith(".json") else ([], [first, *rest])
    with pytest.raises(SystemExit, match=f"would replace out/{name}, which is one of its inputs"):
        main([*file, *arguments(f"{TEXT} {OVERWRITE}"), *flags])
    assert contents(Path("out")) == before


def test_files_that_appear_during_the_run_stay_and_cost_no_training(monkeypatch):
    evaluate = MLMTrainer.evaluate
    with monkeypatch.context() as patch:
        patch.setattr(
            MLMTrainer,
            "evaluate",
            lambda *a, **k: lay_out("out", ["loss.png"]) and evaluate(*a, **k),
        )
        with pytest.raises(SystemExit, match=r"loss\.png is in the way"):
            train(JOB)
    Path("out/loss.png").rename("out/checkpoint-4/loss.png")
    with pytest.warns(UserWarning, match="--max_steps"):
        train(f"{JOB} {AUTO} --max_steps=10")
    assert steps_saved() == [4, 8, 10]
    assert Path("out/checkpoint-4/loss.png").read_text() == "the user's loss.png"


def test_a_resume_from_elsewhere_leaves_another_runs_checkpoints():
    train(f"{JOB} --max_steps=2", "other")
    train(f"{JOB} --max_steps=4")
    shutil.copytree("other/checkpoint-2", "resumed/checkpoint-2")
    train(f"{JOB} --resume_from_checkpoint out/checkpoint-4 --save_total_limit=1", "resumed")
    assert steps_saved("resumed") == [2, 6]


def backwards(seed):
    """Text that no run has trained on."""
    return [" ".join(reversed(text.split())) for text in toy_text(40, seed)]


def test_evaluating_keeps_every_earlier_score(capsys):
    train(JOB)
    before = contents(Path("out"))
    evaluate = "--model_name_or_path=out --do_eval --validation_file"
    write_lines(Path("other.txt"), backwards(seed=1))
    write_lines(Path("third.txt"), backwards(seed=2))
    train(f"{evaluate} other.txt")
    assert "The scores are in out/eval_results-1.json" in capsys.readouterr().out
    assert before.items() <= contents(Path("out")).items()
    other = saved("eval_results-1")
    assert "baseline_loss" not in other

    assert train(f"{evaluate} other.txt", "scores")["eval_loss"] == other["eval_loss"]
    assert train(f"{evaluate} third.txt", "scores")["eval_loss"] != other["eval_loss"]
    assert saved("eval_results-1", "scores")["eval_loss"] == other["eval_loss"]


def test_a_run_with_no_scores_gets_those_of_its_first_evaluation():
    trained = train(f"{TEXT} --do_train")
    evaluate = "--model_name_or_path=out --do_eval --validation_file"
    write_lines(Path("third.txt"), backwards(seed=2))
    scored = train(f"{evaluate} third.txt")
    assert scored == trained | saved("eval_results-1") != trained
    write_lines(Path("other.txt"), backwards(seed=1))
    assert train(f"{evaluate} other.txt") == scored


def edit(path):
    """In its last line, so that neither its size nor its opening changes."""
    text = Path(path).read_text()
    Path(path).write_text(f"{text[:-3]}x{text[-2:]}")


@pytest.mark.parametrize(
    ("flags", "file", "name"),
    [
        ("", "text.txt", "the corpus"),
        ("--streaming", "text.txt", "the corpus"),
        ("--validation_file=more.txt", "more.txt", "the validation data"),
        ("--weight_terms=more.txt", "more.txt", "--weight_terms"),
    ],
)
def test_finished_means_the_same_content(flags, file, name, capsys):
    write_lines(Path("text.txt"), toy_text(2500))
    write_lines(Path("more.txt"), ["red fox", "old owl"])
    job = f"{JOB} {AUTO} --max_steps=1 {flags}"
    train(job)
    shutil.copy(file, f"moved-{file}")
    train(job.replace(file, f"moved-{file}"))
    assert "finished already" in capsys.readouterr().out
    run = saved("mlm_run")["run"]
    edit(file)
    with pytest.raises(SystemExit, match=f"holds a finished model, but {name} differs"):
        train(job)
    train(job.replace(AUTO, OVERWRITE))
    assert saved("mlm_run")["run"] != run


def test_finished_means_the_same_starting_model_unless_that_is_gone(capsys):
    save_base()
    job = f"{TEXT} --model_name_or_path=base {AUTO}"
    train(job)
    Path("base/config.json").write_text(
        json.dumps(saved("config", "base") | {"hidden_act": "relu"})
    )
    with pytest.raises(SystemExit, match="--model_name_or_path differs"):
        train(job)
    shutil.rmtree("base")
    train(f"{job} {OVERWRITE}")
    assert "finished already" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("corpus", "out"), [("data", "data/out"), ("data/**", "data/out"), ("data", "data")]
)
def test_what_runs_wrote_inside_the_corpus_folder_is_no_corpus(corpus, out, recwarn):
    Path("data").mkdir()
    shutil.move("text.txt", "data")
    job = f"{JOB} --train_file {corpus} --cache_dir=data/cache {AUTO}"
    train(job, "data/unbroken")
    shutil.copytree("data/unbroken/checkpoint-4", f"{out}/checkpoint-4")
    train(job, out)
    assert model_bytes(out) == model_bytes("data/unbroken")
    assert not [each for each in recwarn if "Skipping" in str(each) or "differs" in str(each)]
