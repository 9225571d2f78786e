"""The real huggingface_hub client, in its own process, against a Hub on a loopback port."""

import re
import sys
from pathlib import Path

import huggingface_hub
import pytest
from loopback_hub import TOKEN, serve
from support import ROOT, fresh_environment, run, toy_collator

from mlm_collator.collators.saving import settings_of
from mlm_collator.hub.card import CardFacts, updated

pytestmark = pytest.mark.skipif(
    huggingface_hub.__version__ < "1", reason="this client checks cards against the real Hub"
)
PRELUDE = f"""
import pytest
from support import *
TOKEN = {TOKEN!r}
load = MLMCollator.from_pretrained
"""


@pytest.fixture
def hub():
    with serve() as server:
        yield server


def client(hub, tmp_path, code):
    run(
        [sys.executable, "-c", PRELUDE + code], env=hub.environment(tmp_path / "home"), cwd=tmp_path
    )


def test_the_other_objectives_are_published_as_their_own_class(hub, tmp_path):
    client(hub, tmp_path, """
from mlm_collator import DiffusionCollator
both = {"diffusion": toy_collator(cls=DiffusionCollator), "spans": toy_spans()}
for name, collator in both.items():
    collator.fixed().push_to_hub(name, token=TOKEN)
    loaded = type(collator).from_pretrained(f"user/{name}")
    assert same_batch(loaded(toy_rows(5)), collator.fixed()(toy_rows(5)))
""")  # fmt: skip
    card = hub.repos["user/spans"]["main"]["README.md"].decode()
    assert "collator = SpanCorruptionCollator.from_pretrained('user/spans')" in card


def test_the_card_of_a_collator_with_a_schedule_says_who_follows_it():
    collator = toy_collator(rate_schedule={0: 0.4, 1: 0.1})
    facts = CardFacts.of(collator, "MLMCollator")
    text = updated(None, settings_of(collator).options, facts, "a/b", "", include_code=True)
    assert "`MLMTrainer`, which alone follows its `rate_schedule`" in text
    assert "rates of evaluation" in text
    assert "40.0% at 0%, 10.0% at 100%" in text
    assert "hf download a/b --local-dir collator && pip install ./collator" in text


def test_push_then_load(hub, tmp_path):
    hub.repos["user/model"]["main"]["README.md"] = b"My model\r\n"
    client(hub, tmp_path, """
collator = MLMCollator(toy_tokenizer(), unit="word", mlm_probability=0.3)
rows = toy_tokenizer()(toy_text(5))
collator.push_to_hub("words", token=TOKEN)
assert same_batch(load("user/words").fixed()(rows), collator.fixed()(rows))
assert load("user/words", local_files_only=True, seed=4).seed == 4

collator.mlm_probability = 0.4
collator.push_to_hub("user/words", token=TOKEN, revision="more")
assert [load("user/words", revision=r).mlm_probability for r in ("main", "more")] == [0.3, 0.4]

collator.push_to_hub("user/model", token=TOKEN, subfolder="masking")
assert load("user/model", subfolder="masking").options == collator.options
with pytest.raises(FileNotFoundError, match="no mlm_collator.json"):
    load("user/model")

toy_collator().push_to_hub("user/secret", token=TOKEN, private=True, subfolder="```<b>")
assert load("user/secret", token=TOKEN, subfolder="```<b>").vocabulary.size == VOCAB
with pytest.raises(Exception, match="Repository Not Found"):
    load("user/secret")
""")  # fmt: skip

    main, more = (hub.repos["user/words"][name]["README.md"].decode() for name in ("main", "more"))
    assert "| mlm_probability | `0.3` |" in main
    assert "from_pretrained('user/words')" in main
    delivered = [float(re.search(r"interval\) +([\d.]+)%", card)[1]) for card in (main, more)]
    assert delivered == pytest.approx([30, 40], abs=0.05)
    assert more.count("## Settings") == 1
    assert hub.repos["user/model"]["main"]["README.md"] == b"My model\r\n"
    card = hub.repos["user/secret"]["main"]["README.md"].decode()
    assert [line[:5] for line in card.splitlines() if "<b>" in line] == ["    c"]


def test_a_push_is_refused_before_any_change_and_leaves_nothing_stale(hub, tmp_path):
    model = {"config.json": b"{}", "README.md": b"My model"}
    hub.repos["user/model"]["main"] |= model
    hub.repos["user/coded"]["main"]["notes.txt"] = b"mine"
    client(hub, tmp_path, """
import huggingface_hub
collator = MLMCollator(toy_tokenizer())
with pytest.raises(ValueError, match="user/model exists and is public"):
    collator.push_to_hub("user/model", token=TOKEN, private=True, revision="new")
with pytest.raises(ValueError, match="Drop revision or create_pr"):
    collator.push_to_hub("user/model", token=TOKEN, revision="new", create_pr=True)
assert collator.push_to_hub("user/model", token=TOKEN, create_pr=True).pr_num == 1

collator.push_to_hub("user/coded", token=TOKEN, include_code=True)
upload = huggingface_hub.HfApi(token=TOKEN).upload_file
for name in ("added_tokens.json", "mlm_collator/dropped.py"):
    upload(path_or_fileobj=b"{}", path_in_repo=name, repo_id="user/coded")
collator.save_pretrained("local")
load(os.path.abspath("local")).push_to_hub("user/coded", token=TOKEN, include_code=True)

upload(path_or_fileobj=b"{}", path_in_repo="config.json", repo_id="user/coded")
with pytest.raises(ValueError, match="holds another tokenizer"):
    MLMCollator(toy_tokenizer(-30)).push_to_hub("user/coded", token=TOKEN, revision="new")
""")  # fmt: skip
    assert hub.repos["user/model"].keys() == {"main", "refs/pr/1"}
    assert hub.repos["user/model"]["main"] == model
    assert "mlm_collator.json" in hub.repos["user/model"]["refs/pr/1"]
    (files,) = hub.repos["user/coded"].values()
    assert files.keys() & {"added_tokens.json", "mlm_collator/dropped.py", "notes.txt"} == {
        "notes.txt"
    }
    assert not [name for name, content in files.items() if bytes(tmp_path) in content]


def test_the_repository_alone_is_enough_to_install_and_load(hub, tmp_path):
    client(hub, tmp_path, """
toy_collator(mlm_probability=0.25).push_to_hub("user/coded", token=TOKEN, include_code=True)
import huggingface_hub
huggingface_hub.snapshot_download("user/coded", local_dir="collator")
""")  # fmt: skip
    python, outside = fresh_environment(tmp_path / "venv"), {"cwd": tmp_path}
    outside["env"] = hub.environment(tmp_path / "home") | {"PYTHONPATH": "", "CC": "no-compiler"}
    run(
        [python, "-m", "pip", "install", "--ignore-installed", "--no-deps", "./collator"], **outside
    )
    code = """
import mlm_collator
collator = mlm_collator.MLMCollator.from_pretrained("user/coded")
collator.save_pretrained("again", include_code=True)
print(mlm_collator.__file__, int((collator([[9] * 100])["labels"] == 9).sum()))
"""
    where, targets = run([python, "-c", code], **outside).stdout.split()
    assert (where.startswith(str(tmp_path / "venv")), targets) == (True, "25")
    assert "Apache" in (tmp_path / "again" / "mlm_collator" / "LICENSE").read_text()

    again = tmp_path / "again"
    kernel_files = again.glob("mlm_collator/kernel/**/*.*")
    copied = {path.relative_to(again).as_posix() for path in kernel_files}
    assert copied == {name for name in hub.repos["user/coded"]["main"] if "/kernel/" in name}
    assert {Path(name).suffix for name in copied} == {".py", ".pyi", ".pyx", ".pxi"}
    # So it builds the kernel as we do, which tests/project/test_install.py compiles.
    ours, theirs = ((folder / "pyproject.toml").read_text() for folder in (ROOT, again))
    building = re.findall(r"^(?:requires|build-backend|cmdclass\S*|sources) = .*", ours, re.M)
    assert len(building) == 4
    assert all(line in theirs for line in building)
