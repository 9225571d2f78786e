"""Installed outside the checkout, the package is whole and its commands run."""

import shutil
import sys

import pytest
from support import ROOT, environment, fresh_environment, run, toy_text, write_lines


def wheel(source):
    run([sys.executable, "-m", "build", source])  # the wheel is built from the source archive
    return next(source.glob("dist/*.whl"))


def git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Add"]):
        run(["git", *arguments], cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_job_runs_once_installed(package, tmp_path):
    source, elsewhere = tmp_path / "source", tmp_path / "elsewhere"
    shutil.copytree(ROOT / "mlm_collator", source / "mlm_collator")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python = fresh_environment(elsewhere)
    outside = {"cwd": elsewhere, "env": environment(PYTHONPATH="")}
    run([python, "-m", "pip", "install", "--no-deps", "-I", package(source)], **outside)
    shutil.rmtree(source)
    assert list(elsewhere.glob("lib/*/site-packages/mlm_collator/py.typed"))

    write_lines(elsewhere / "text.txt", toy_text())
    launch = [python, "-m", "accelerate.commands.launch", "-m", "mlm_collator.pretrain"]
    trained = run([*launch, "--train_file=text.txt", "--max_steps=3"], **outside)
    assert "after training" in trained.stdout
    audited = run([python.with_name("mlm-collator"), "mlm-output", "text.txt"], **outside)
    assert "stock collator" in audited.stdout
