"""Runs that formats 2 to 4 stored carry on as they began. Fix the code, never the files."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from jobs import batches, saved, workplace  # noqa: F401
from support import ROOT, contents

from mlm_collator.pretrain import main

STORED = ROOT / "tests" / "released" / "version_2"
VERSION_3 = STORED.with_name("version_3")
VERSION_4 = STORED.with_name("version_4")
RESUME = "--resume_from_checkpoint"

pytestmark = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


def stored_run(name, release=STORED):
    """Lay out the run as a kill after step 4 left it, and return what the unbroken run did."""
    for file in ("a.txt", "b.txt"):
        shutil.copy(release / file, file)
    shutil.copytree(release / "model", "model")
    shutil.copytree(release / name / "checkpoint-4", "out/checkpoint-4")
    return json.loads((release / name / "run.json").read_text())


def train(run, flags):
    stored = run["flags"].removesuffix(" --recipe=classic")  # as the changelog says to
    main(f"{stored} --cache_dir=cache --output_dir=out {flags}".split())


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *((STORED, name) for name in ("muon", "stream", "lora", "classic")),
        *((VERSION_3, name) for name in ("muon", "stream", "adapted")),
        *((VERSION_4, name) for name in ("muon", "stream", "packed", "adapted")),
    ],
)
def test_a_checkpoint_resumes_on_its_rows_and_its_split(release, name, batches):  # noqa: F811
    run = stored_run(name, release)
    how = {"muon": "", "stream": "auto"}.get(name, "auto --overwrite_output_dir")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(checkpoint|saved state|held against|other rows)")
        train(run, f"{RESUME} {how}")
    assert [batch["input_ids"].tolist() for batch in batches] == run["batches"]
    results = saved("all_results")
    assert {key: results[key] for key in run["scores"]} == pytest.approx(
        run["scores"] | {"train_loss": results["train_loss"]}, abs=2e-3
    )


def test_a_checkpoint_keeps_its_split_in_the_next_format_and_takes_no_validation_file():
    run = stored_run("muon")
    Path("held.txt").write_text("the red fox")
    for _ in ("from format 2", "from the checkpoint that this wrote"):
        with pytest.raises(SystemExit, match="held-out text differs"):
            train(run, f"{RESUME} --overwrite_output_dir --validation_file held.txt")
        train(run, f"{RESUME} --overwrite_output_dir")
        assert saved("all_results")["baseline_loss"] == pytest.approx(
            run["scores"]["baseline_loss"]
        )
    assert saved("mlm_run")["format_version"] == 5


def test_a_checkpoint_resumes_on_a_moved_corpus_and_says_what_it_cannot_check():
    run = stored_run("muon")
    shutil.move("b.txt", "c.txt")
    with pytest.warns(UserWarning, match="does not record its validation data"):
        train(run, f"{RESUME} --train_file a.txt c.txt")
    assert saved("all_results")["baseline_loss"] == pytest.approx(run["scores"]["baseline_loss"])


@pytest.mark.parametrize("change", ["--train_file b.txt a.txt", "--max_seq_length 12"])
def test_a_run_that_held_out_first_rows_has_no_score_once_its_rows_have_changed(change, capsys):
    """Those rows may now hold text that it has trained on, even after the change is taken back."""
    run = stored_run("muon")
    for flags in (change, "--max_steps 9"):
        train(run, f"{RESUME} auto {flags}")
        assert "The run has no held-out score" in capsys.readouterr().out
        assert "eval_loss" not in saved("all_results")


@pytest.mark.parametrize(
    ("release", "name", "is_scored"),
    [(STORED, "muon", False), (STORED, "stream", False), (VERSION_3, "muon", True)],
)
def test_a_corpus_that_was_read_otherwise_is_scored_only_on_texts_with_stored_keys(
    release, name, is_scored
):
    run = stored_run(name, release)
    for file in (Path("a.txt"), Path("b.txt")):
        sentences = file.read_text().splitlines()
        file.write_text("".join(f"# text = {line}\n1\tword\n\n" for line in sentences))
    with pytest.warns(UserWarning, match="read its corpus into other rows"):
        train(run, f"{RESUME} --format conll")
    assert saved("trainer_state")["global_step"] == 8
    assert ("eval_loss" in saved("all_results")) == is_scored


def test_a_finished_run_is_still_finished(capsys):
    run = stored_run("muon")
    train(run, f"--output_dir=model {RESUME} auto --overwrite_output_dir")
    assert "finished already" in capsys.readouterr().out
    Path("a.txt").write_text("the red fox")
    with pytest.raises(SystemExit, match="the corpus differs"):
        train(run, f"--output_dir=model {RESUME} auto")
    assert contents(Path("model")) == contents(STORED / "model")


@pytest.mark.parametrize("release", [VERSION_3, VERSION_4])
def test_an_adapted_model_is_still_finished_and_scores_what_it_scored(release, capsys):
    run = stored_run("adapted", release)
    shutil.copytree(release / "adapted_model", "adapted_model")
    train(run, f"--output_dir=adapted_model {RESUME} auto")
    assert "finished already" in capsys.readouterr().out
    assert contents(Path("adapted_model")) == contents(release / "adapted_model")
    train(run, "--model_name_or_path=adapted_model --do_eval --output_dir=scores")
    scores = json.loads(Path("scores/eval_results.json").read_text())
    assert scores["eval_loss"] == pytest.approx(run["scores"]["eval_loss"], abs=1e-4)
