"""Which checkpoint a run carries on from, and what it says if the command has changed."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from jobs import TEXT, TINY, model_bytes, saved, steps_saved, train, workplace  # noqa: F401
from support import ROOT, toy_text, write_lines
from transformers import PreTrainedTokenizerFast

from mlm_collator.pretrain import main
from mlm_collator.pretrain.checkpoints.publish import hub_name
from mlm_collator.pretrain.checkpoints.record import Checkpoint

JOB = f"{TEXT} {TINY} --max_steps=6 --save_steps=2"
RESUME = "--resume_from_checkpoint"
RATE = 0.004  # the recipe's, without the flag
RELEASED = ROOT / "tests" / "released" / "version_1"


def cut_short(flags=JOB):
    """A run's weights. Its folder is left as a kill after step 4 would leave it."""
    train(flags)
    finished = model_bytes()
    for file in filter(Path.is_file, Path("out").iterdir()):
        file.unlink()
    shutil.move("out/checkpoint-6", "last")
    return finished


def saved_rate():
    return torch.load("out/checkpoint-6/scheduler.pt")["base_lrs"][0]


def told(flags):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(f"{RESUME} {flags}")
    return [str(each.message) for each in caught if "checkpoint" in str(each.message)]


@pytest.mark.parametrize(
    "victim", ["model.safetensors", "optimizer.pt", "trainer_state.json", "mlm_run.json"]
)
def test_a_resume_passes_over_a_damaged_checkpoint(victim):
    finished = cut_short()
    shutil.move("last", "out/checkpoint-6")
    (cut := Path("out/checkpoint-6", victim)).write_bytes(cut.read_bytes()[:-30])
    with pytest.raises(SystemExit, match="holds checkpoints"):
        train(JOB)
    with pytest.warns(UserWarning, match="checkpoint-6 is incomplete"):
        train(f"{JOB} {RESUME}")
    assert model_bytes() == finished


def test_a_damaged_record_bears_only_on_a_resume_that_asks_for_it():
    finished = cut_short()
    shutil.move("last", "out/checkpoint-6")
    Path("out/checkpoint-6/mlm_run.json").write_text("{")
    shutil.copytree("out", "untouched")
    (earlier,) = {path.name for path in Path("out").glob("checkpoint-*")} - {"checkpoint-6"}

    with pytest.warns(UserWarning, match=f"checkpoint-6 is incomplete. Using .*{earlier}"):
        train(f"{JOB} --resume_from_checkpoint out/checkpoint-6")
    assert model_bytes() == finished

    shutil.rmtree("out")
    shutil.move("untouched", "out")
    assert told(f"{JOB} --resume_from_checkpoint out/{earlier}") == []


@pytest.mark.parametrize(
    ("optim", "expected"),
    [("muon", []), ("adafactor", ["--optim is new, but the checkpoint's Muon stays."])],
)
def test_a_resume_says_once_which_optimizer_it_uses(optim, expected):
    cut_short()
    assert told(f"{JOB} --optim={optim}") == expected


def test_an_unchanged_resume_says_nothing_and_prepares_nothing(capsys):
    finished = cut_short()
    shutil.move("text.txt", "renamed.txt")
    cached = sorted(Path("cache").rglob("*.arrow"))
    capsys.readouterr()
    assert told(f"{JOB} --train_file renamed.txt --seed=42 --disable_tqdm=false") == []
    assert "Tokenizing" not in capsys.readouterr().err
    assert sorted(Path("cache").rglob("*.arrow")) == cached
    assert model_bytes() == finished


@pytest.mark.parametrize(
    ("flags", "message", "takes_effect"),
    [
        ("--train_file other.txt", "The corpus differs", True),
        ("--seed=1", "--seed is 1, and was 42", True),
        ("--mlm_probability=0.3", "--mlm_probability is 0.3, and was 0.15", True),
        ("--learning_rate=1e-4", f"--learning_rate is 0.0001, and was {RATE}", True),
        ("--weight_decay=0.5", "--weight_decay is 0.5, and was 0.01", False),
        ("--model_size=mini", "--model_size is mini, and was tiny", False),
    ],
)
def test_a_changed_resume_says_what_differs_and_what_it_does(flags, message, takes_effect):
    write_lines(Path("other.txt"), toy_text(seed=1))
    finished = cut_short()
    (warning,) = told(f"{JOB} {flags}")
    assert warning.startswith(message)
    assert ("new one is used" if takes_effect else "checkpoint's stays") in warning
    assert (model_bytes() != finished) == takes_effect


def test_a_new_learning_rate_follows_the_schedule_and_holds_in_the_next_resume():
    def rates():
        history = saved("trainer_state")["log_history"]
        return [entry["learning_rate"] for entry in history if "learning_rate" in entry]

    job = f"{JOB} --save_steps=1 --save_total_limit=9"
    train(job)
    before, again = rates(), f"{job} --overwrite_output_dir {RESUME} out/checkpoint"
    with pytest.warns(UserWarning, match="--learning_rate"):
        train(f"{again}-2 --learning_rate={RATE / 10}")
    assert rates() == pytest.approx([*before[:2], *(rate / 10 for rate in before[2:])])
    lowered = model_bytes()
    train(f"{again}-4")
    assert model_bytes() == lowered


def test_going_back_to_an_earlier_checkpoint_keeps_the_new_ones_and_not_the_highest():
    train(f"{JOB} --max_steps=8 --save_total_limit=4")
    with pytest.warns(UserWarning, match="--max_steps"):
        train(f"{JOB} --max_steps=5 --overwrite_output_dir {RESUME} out/checkpoint-2")
    assert steps_saved() == [4, 5]


def test_the_card_of_a_resumed_run_names_no_local_folder():
    cut_short(f"{JOB} --save_total_limit=2")
    train(f"{JOB} {RESUME} --save_steps=2 --save_total_limit=1")
    text = Path("out/README.md").read_text()
    assert steps_saved() == [6]
    assert f"peak learning rate of {saved_rate():.3g}" in text
    assert not [word for word in ("base_model", "datasets:", "checkpoint-") if word in text]


@pytest.mark.parametrize(
    ("name", "is_on_the_hub"),
    [("user/model", True), ("gpt2", True), ("tokenizer", False), ("tokenizer/gone", False)],
)
def test_the_card_names_only_what_is_on_the_hub(name, is_on_the_hub):
    assert hub_name(name) == (name if is_on_the_hub else None)


@pytest.fixture
def released():
    """The flags of a run that version 0.1.0 left at step 4, and what that version measured."""
    shutil.copytree(RELEASED / "checkpoint-4", "out/checkpoint-4")
    shutil.copy(RELEASED / "text.txt", "text.txt")
    tokenizer = PreTrainedTokenizerFast.from_pretrained("out/checkpoint-4")
    if (
        tokenizer.__class__.__name__
        != saved("tokenizer_config", "out/checkpoint-4")["tokenizer_class"]
    ):
        pytest.skip("0.1.0 saved this under transformers 5, in a form that 4 cannot load")
    return json.loads((RELEASED / "run.json").read_text())


def test_a_released_checkpoint_resumes_whole(released):
    main([*released["flags"], "--output_dir=out", RESUME])
    results, history = saved("all_results"), saved("trainer_state")["log_history"]
    assert results["eval_targets"] == released["eval_targets"]
    assert results["baseline_loss"] == pytest.approx(released["baseline_loss"])
    assert history[:4] == saved("trainer_state", "out/checkpoint-4")["log_history"]
    assert [e["learning_rate"] for e in history[4:8]] == pytest.approx(
        [n * 2e-3 / 7 for n in (4, 3, 2, 1)]
    )
    optimizer = torch.load("out/checkpoint-8/optimizer.pt")
    assert {int(state["step"]) for state in optimizer["state"].values()} == {8}
    assert saved("tokenizer")["model"] == saved("tokenizer", "out/checkpoint-4")["model"]


def test_a_released_run_keeps_its_split_through_every_resume(released):
    for _ in ("from format 1", "from the checkpoint that this wrote"):
        main([*released["flags"], "--output_dir=out", RESUME, "--overwrite_output_dir"])
        assert saved("all_results")["baseline_loss"] == pytest.approx(released["baseline_loss"])


def test_a_released_run_that_read_two_files_as_one_goes_on_with_no_score(released):
    """It trained on the second file's first rows, which would be held out today."""
    lines = Path("text.txt").read_text().splitlines()
    write_lines(Path("a.txt"), lines[:50])
    write_lines(Path("b.txt"), lines[50:])
    with pytest.warns(UserWarning, match="read its corpus into other rows"):
        main([*released["flags"], "--train_file", "a.txt", "b.txt", "--output_dir=out", RESUME])
    assert saved("trainer_state")["global_step"] == 8
    assert "eval_loss" not in saved("all_results")


def test_a_released_run_that_saved_its_model_and_did_not_finish_replaces_that(released):
    for name in ("config.json", "model.safetensors", "training_args.bin"):
        shutil.copy(f"out/checkpoint-4/{name}", "out")
    main([*released["flags"], "--output_dir=out", RESUME])
    assert model_bytes() == model_bytes("out/checkpoint-8")


def test_a_record_of_a_later_format_is_refused_and_not_passed_over():
    shutil.copytree(RELEASED / "checkpoint-4", "out/checkpoint-4")
    Path("out/checkpoint-4/mlm_run.json").write_text('{"format_version": 99}')
    with pytest.raises(SystemExit, match=r"format version 99.*Upgrade"):
        train(f"{JOB} {RESUME} auto --overwrite_output_dir")


def test_a_released_checkpoint_that_lacks_a_ranks_generator_is_incomplete():
    folder = Path(shutil.copytree(RELEASED / "checkpoint-4", "out/checkpoint-4"))
    (folder / "rng_state.pth").rename(folder / "rng_state_0.pth")
    assert not Checkpoint.at(folder).is_complete()
    shutil.copy(folder / "rng_state_0.pth", folder / "rng_state_1.pth")
    assert Checkpoint.at(folder).is_complete()
