"""Nothing is lost: to a kill, a full disk, a second run or a loss that is not finite."""

import random
import signal
from functools import partial
from pathlib import Path

import faults
import pytest
import torch
from jobs import (  # noqa: F401
    TEXT,
    TINY,
    finish,
    launch,
    model_bytes,
    saved,
    steps_saved,
    train,
    workplace,
)
from safetensors.torch import load_file
from support import contents

from mlm_collator import MLMTrainer
from mlm_collator.pretrain.callbacks import PATIENCE, NonFiniteStreak
from mlm_collator.pretrain.checkpoints.record import checkpoints

JOB = f"{TEXT} {TINY} --max_steps=20 --save_steps=4"
AUTO = "--resume_from_checkpoint auto"


def visible(folder="out"):
    paths = [path for path in Path(folder).glob("[!.]*") if path.is_file()]
    return {path.name: path.read_bytes() for path in paths}


def is_finite(folder):
    return all(w.isfinite().all() for w in load_file(Path(folder, "model.safetensors")).values())


@pytest.mark.parametrize(
    ("ranks", "flags", "seed"),
    [(1, "", 0), (1, "--streaming", 1), (2, "--packing", 2), (2, "--streaming", 3)],
)
def test_killed_at_random_moments_one_command_ends_with_the_unbroken_weights(ranks, flags, seed):
    job = f"{JOB} {flags} {AUTO}"
    finish(job, "unbroken", ranks=ranks, before=faults.count_moments)
    rng, reached = random.Random(seed), []
    for attempt in range(1, 8):  # ever later, or an early one might reach the end
        victim, number = rng.randrange(ranks), rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM])
        moment = rng.randrange(Path(f"moments-{victim}").stat().st_size * attempt // 14)
        launch(job, ranks=ranks, before=partial(faults.signal_at_moment, number, moment, victim))
        assert all(each.is_complete() for each in checkpoints(Path("out")))
        assert not visible() or model_bytes() == model_bytes("unbroken")
        reached += steps_saved()[-1:]
    assert len(set(reached)) > 1
    finish(job, ranks=ranks)
    assert model_bytes() == model_bytes("unbroken")
    assert saved("eval_results")["eval_loss"] == saved("eval_results", "unbroken")["eval_loss"]
    assert not list(Path("out").glob(".*"))


@pytest.mark.parametrize(
    ("ranks", "flags"), [(1, "--streaming --dataloader_num_workers=2"), (2, "")]
)
def test_sigterm_to_one_rank_saves_that_very_step(ranks, flags):
    job = f"{JOB} {flags} --save_steps=100 {AUTO}"
    stop = partial(faults.signal_in_step, signal.SIGTERM, 9, ranks - 1)
    codes, printed = launch(job, ranks=ranks, before=stop)
    assert codes == [143] * ranks
    assert "Stopped at step 9" in printed[0]
    assert (steps_saved(), visible()) == ([9], {})
    assert "resuming after step 9" in finish(job, ranks=ranks)[0]
    finish(job, "unbroken", ranks=ranks)
    assert model_bytes() == model_bytes("unbroken")


def test_ctrl_c_ends_without_a_traceback():
    codes, (printed,) = launch(JOB, before=partial(faults.signal_in_step, signal.SIGINT, 10, 0))
    assert (codes, steps_saved()) == ([130], [4, 8])
    assert "Traceback" not in printed


def test_a_checkpoint_that_one_rank_did_not_finish_never_appears():
    launch(JOB, ranks=2, before=partial(faults.die_before_saving, "rng_state_1.pth", 12))
    assert steps_saved() == [4, 8]


@pytest.mark.parametrize("flags", ["", "--save_strategy=no", "--max_steps=15"])
def test_a_kill_in_the_closing_evaluation_costs_no_training(flags):
    launch(f"{JOB} {flags}", before=faults.die_in_evaluation)
    resumed = train(f"{JOB} {flags} --resume_from_checkpoint")
    unbroken = train(f"{JOB} {flags}", "unbroken")
    assert model_bytes() == model_bytes("unbroken")
    assert resumed["eval_loss"] == unbroken["eval_loss"]
    assert resumed["train_loss"] == pytest.approx(unbroken["train_loss"], abs=1e-4)
    assert steps_saved() == steps_saved("unbroken")
    assert bool(steps_saved()) == ("no" not in flags)


def test_earlier_work_is_replaced_only_when_asked():
    train(f"{TEXT} --max_steps=5")
    before = contents(Path("out"))
    for flags in ("", "--resume_from_checkpoint", AUTO):
        with pytest.raises(SystemExit, match="holds a finished model"):
            train(f"{TEXT} {flags}")
    assert contents(Path("out")) == before
    Path("out/vocab.txt").write_text("of the old tokenizer")
    Path("out/notes.txt").write_text("the user's")
    assert "eval_loss" not in train(f"{TEXT} --overwrite_output_dir --do_train")
    assert steps_saved() == [3]
    assert visible().keys() & {"vocab.txt", "notes.txt", "eval_results.json"} == {"notes.txt"}


def test_a_finished_run_that_is_requeued_does_nothing(capsys):
    train(f"{JOB} {AUTO} --overwrite_output_dir")
    before = contents(Path("out"))
    train(f"{JOB} {AUTO} --overwrite_output_dir")
    assert "finished already" in capsys.readouterr().out
    assert contents(Path("out")) == before


def test_a_run_that_overwrites_keeps_the_old_model_until_the_end_and_its_own_start_for_good():
    train(JOB)
    old = contents(Path("out"))
    job = f"{TEXT} --model_name_or_path=out/checkpoint-16 --max_steps=6 {AUTO}"
    unbroken = train(job, "unbroken")
    job += " --overwrite_output_dir"
    launch(job.replace(AUTO, ""), before=partial(faults.signal_in_step, signal.SIGTERM, 2, 0))
    assert old.items() <= contents(Path("out")).items()
    assert train(job)["before_loss"] == unbroken["before_loss"]
    assert model_bytes() == model_bytes("unbroken")
    assert steps_saved() == [2, 6, 16]


@pytest.mark.parametrize("size", [30_000, 60_000])  # the weights fail, or the optimizer does
def test_a_full_disk_ends_in_one_line_and_leaves_the_old_model(size):
    train(JOB)
    old = contents(Path("out"))
    job = f"{JOB} --overwrite_output_dir --seed=1"
    codes, (printed,) = launch(job, before=partial(faults.limit_files, size))
    assert codes == [1]
    assert printed.splitlines()[-1].startswith("error: Could not write checkpoint-4 in out")
    assert "Traceback" not in printed
    assert contents(Path("out")) == old


def test_a_kill_while_the_model_is_replaced_leaves_the_old_or_the_new():
    job = f"{JOB} --max_steps=2 --vocab_size=60 --overwrite_output_dir"
    train(f"{JOB} --max_steps=1")
    old = visible()
    train(job, "new")
    parts = ["model.safetensors", "config.json", "tokenizer.json"]
    old, new = ([model[name] for name in parts] for model in (old, visible("new")))
    found = []
    for renames, resume in ((4, ""), (12, AUTO), (20, AUTO)):
        launch(f"{job} {resume}", before=partial(faults.die_in_replacing, renames))
        found.append([old, new].index([visible()[name] for name in parts]))
    assert (found[0], found[-1]) == (0, 1)
    train(job)
    assert [visible()[name] for name in parts] == new
    assert not any(path.is_symlink() or path.name[0] == "." for path in Path("out").iterdir())


def test_a_second_run_into_the_folder_is_refused(monkeypatch):
    outcomes = []
    second = f"{JOB} --overwrite_output_dir"
    monkeypatch.setattr(MLMTrainer, "log", lambda *_: outcomes or outcomes.append(launch(second)))
    train(JOB)
    ((codes, (printed,)),) = outcomes
    assert codes == [1]
    assert printed.startswith("error: Another run is writing to out")
    assert steps_saved() == [16, 20]


@pytest.mark.parametrize("flags", ["--max_steps=200 --save_steps=1", "--max_steps=12"])
def test_a_run_that_diverges_stops_and_saves_nothing_broken(flags):
    with pytest.raises(SystemExit, match=r"diverged at step \d.*Lower --learning_rate from 1e\+06"):
        train(f"{TEXT} --learning_rate=1e6 {flags}")
    assert not visible()
    assert bool(steps_saved()) == ("save_steps" in flags)
    assert all(is_finite(f"out/checkpoint-{step}") for step in steps_saved())


def test_a_loss_that_stays_nan_on_one_rank_stops_both_and_spares_the_checkpoints():
    spoil = partial(faults.spoil_steps, range(10, 99), 1)
    codes, printed = launch(f"{JOB} --max_steps=99", ranks=2, before=spoil)
    assert codes == [1, 1]
    assert all("error: Training diverged at step 10" in text for text in printed)
    assert steps_saved() == [4, 8]


@pytest.mark.parametrize("optimizer", ["", "--optim=adamw_torch_fused", "--optim=sgd"])
def test_a_single_bad_step_is_skipped(monkeypatch, optimizer):
    faults.spoil_steps({5, 20}, 0, 0, monkeypatch.setattr)
    with pytest.warns(UserWarning, match="Skipped step (5|20)"):
        results = train(f"{JOB} {optimizer}")
    assert is_finite("out")
    assert 0 < results["train_loss"] < 5


def test_so_it_is_on_a_device_whose_fused_adamw_takes_every_step(monkeypatch):
    fused_adamw = torch._fused_adamw_
    monkeypatch.setattr(
        torch, "_fused_adamw_", lambda *args, found_inf, **kwargs: fused_adamw(*args, **kwargs)
    )
    monkeypatch.setattr("mlm_collator.pretrain.trainer.IGNORES_FOUND_INF", ("cpu",))
    faults.spoil_steps({5}, 0, 0, monkeypatch.setattr)
    with pytest.warns(UserWarning, match="Skipped step 5"):
        train(f"{JOB} --optim=adamw_torch_fused")
    assert is_finite("out")


def test_the_overflows_that_find_a_loss_scale_are_no_divergence(recwarn):
    streak = NonFiniteStreak(scaled=True)
    for step in range(1, PATIENCE + 1):
        assert not streak.is_suspect
        assert not streak.is_hopeless
        streak.note(step, finite=False)
    assert streak.is_hopeless
    assert PATIENCE > 16
    assert not recwarn


def test_the_best_checkpoint_is_kept_and_loaded():
    best = "--eval_strategy=steps --eval_steps=4 --load_best_model_at_end --save_total_limit=1"
    train(f"{JOB} {best} --metric_for_best_model=loss --greater_is_better=true")
    assert steps_saved() == [4, 20]
    assert saved("trainer_state", "out/checkpoint-4")["best_model_checkpoint"] == "out/checkpoint-4"
    assert model_bytes() == model_bytes("out/checkpoint-4")
