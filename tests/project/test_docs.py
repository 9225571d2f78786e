"""The README and the docs: their examples run, their commands parse and their links resolve."""

import re
import shlex
import sys

import pytest
from loopback_hub import TOKEN, serve
from support import HUB_NAMES, ROOT, load_tokenizer, run

from mlm_collator.collators.options import OPTION_NAMES
from mlm_collator.commands.train.arguments import parse

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text(page), re.M | re.S))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") and p != "hub.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    code = blocks(page, "python")
    for nickname, name in HUB_NAMES.items():
        if name in code:
            load_tokenizer(nickname)
    monkeypatch.chdir(tmp_path)
    exec(code, {})


def test_the_hub_example_publishes_to_a_loopback_server(tmp_path):
    pytest.importorskip("huggingface_hub", "1", "older clients check cards against the real Hub")
    with serve() as hub:
        variables = hub.environment(tmp_path / "home") | {"HF_TOKEN": TOKEN}
        run([sys.executable, "-c", blocks("hub.md", "python")], env=variables, cwd=tmp_path)
    assert "mlm_collator.json" in hub.repos["user/my-collator"]["main"]


def test_the_training_commands_are_valid():
    script = "".join(blocks(page, "sh") for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"train\.py (--.*)", script)
    assert commands
    for flags in commands:
        job = parse(shlex.split(flags, comments=True))
        assert job.do_train or job.do_eval


def test_every_option_is_documented():
    assert [name for name in OPTION_NAMES if f"`{name}`" not in text("collator.md")] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text(page)):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", text(target.name), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
