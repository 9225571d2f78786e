"""The README and the docs: their examples run, their commands parse and their links resolve."""

import re
import runpy
import shlex
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
from loopback_hub import TOKEN, serve
from support import HUB_NAMES, ROOT, load_tokenizer, run

from mlm_collator.pretrain.arguments import parse

PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md"))]}


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text(page), re.M | re.S))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") and p != "hub.md"])
@pytest.mark.slow
def test_the_examples_run(page, tmp_path, monkeypatch):
    code = blocks(page, "python")
    for nickname, name in HUB_NAMES.items():
        if name in code:
            load_tokenizer(nickname)
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.slow
def test_the_hub_example_publishes_to_a_loopback_server(tmp_path):
    pytest.importorskip("huggingface_hub", "1", "older clients check cards against the real Hub")
    with serve() as hub:
        variables = hub.environment(tmp_path / "home") | {"HF_TOKEN": TOKEN}
        run([sys.executable, "-c", blocks("hub.md", "python")], env=variables, cwd=tmp_path)
    assert "mlm_collator.json" in hub.repos["user/my-collator"]["main"]


def test_every_value_in_a_training_command_reaches_the_job():
    script = "".join(blocks(page, "sh") for page in PAGES).replace("\\\n", " ")
    checked = 0
    for command in re.findall(r"train\.py (--.*)", script):
        words = shlex.split(command, comments=True)
        job = parse(words)
        values = vars(job.training) | vars(job.data) | vars(job.model) | job.masking
        values["optim"] = job.given.get("optim")  # Trainer does not know muon
        for flag, word in pairwise(words):
            if flag[:2] == "--" != word[:2] and flag[2:] in values:
                value = values[flag[2:]]
                value = value[0] if isinstance(value, list) else getattr(value, "value", value)
                wanted = map(float, word.split(":")) if isinstance(value, tuple) else word
                assert value == type(value)(wanted), flag
                checked += 1
    assert checked > 20


@pytest.fixture(scope="module")
def reference():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "write_reference.py")))


def test_the_reference_is_what_the_docstrings_say(reference):
    assert text("reference.md") == reference.page(), "Run python docs/write_reference.py"


def test_every_public_name_has_its_arguments_described_and_an_example(reference):
    for name, function in reference.entries():
        arguments = [each.name for each in reference.parameters(function)]
        assert list(reference.described_arguments(function)) == arguments, name
        assert "." in name or ">>>" in function.__doc__, name


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text(page)):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", text(target.name), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
