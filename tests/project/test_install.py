"""Installed outside the checkout, the package is whole and its commands run."""

import shutil
import sys

from support import ROOT, environment, fresh_environment, missing, run, toy_text, write_lines

STATUS = "from mlm_collator import kernel; print(kernel.status())"


def wheel(source):
    run([sys.executable, "-m", "build", source])  # the wheel is built from the source archive
    return next(source.glob("dist/*.whl"))


def git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Add"]):
        run(["git", *arguments], cwd=source)
    return f"git+{source.as_uri()}"


def install(package, tmp_path, **variables):
    """The new environment's Python, and how to run it away from the checkout."""
    source, elsewhere = tmp_path / "source", tmp_path / "elsewhere"
    built = shutil.ignore_patterns("*.so", "*.pyd")
    shutil.copytree(ROOT / "mlm_collator", source / "mlm_collator", ignore=built)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python = fresh_environment(elsewhere)
    outside = {"cwd": elsewhere, "env": environment(PYTHONPATH="", **variables)}
    run([python, "-m", "pip", "install", "--no-deps", "-I", package(source)], **outside)
    shutil.rmtree(source)
    assert list(elsewhere.glob("lib/*/site-packages/mlm_collator/py.typed"))
    return python, outside


def test_from_git_with_no_compiler_it_installs_and_masks_alike(tmp_path):
    python, outside = install(git_url, tmp_path, CC=str(tmp_path / "no-compiler"))
    labels = """
from mlm_collator import MLMCollator
collator = MLMCollator.from_ids(vocab_size=99, pad_token_id=0, mask_token_id=1).fixed()
print(collator([list(range(99))])["labels"].tolist())
"""
    status, masks = run([python, "-c", STATUS + labels], **outside).stdout.splitlines(keepends=True)
    assert status.startswith("numpy: the kernel is not in use, as it was not built")
    assert masks == run([sys.executable, "-c", labels]).stdout


def test_from_a_wheel_the_job_runs_and_the_kernel_is_built(tmp_path):
    python, outside = install(wheel, tmp_path)
    elsewhere = outside["cwd"]
    write_lines(elsewhere / "text.txt", toy_text())
    launch = [python, "-m", "accelerate.commands.launch", "-m", "mlm_collator.pretrain"]
    trained = run([*launch, "--train_file=text.txt", "--max_steps=3"], **outside)
    assert "after training" in trained.stdout
    audited = run([python.with_name("mlm-collator"), "mlm-output", "text.txt"], **outside)
    assert "stock collator" in audited.stdout

    if not shutil.which("cc"):
        missing("needs a C compiler to build the kernel")
    assert run([python, "-c", STATUS], **outside).stdout == "compiled\n"
