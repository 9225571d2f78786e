"""What train.py pushes, through the real client, to a Hub on a loopback port."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from loopback_hub import TOKEN, serve
from support import run, tiny_model, toy_text, toy_tokenizer, write_lines

pytestmark = [
    pytest.mark.skipif(
        huggingface_hub.__version__ < "1", reason="this client checks cards against the real Hub"
    ),
    pytest.mark.xdist_group("publishing"),
]

# The Hub's address is read at import, so one process of their own makes all the pushes.
PUSHES = f"""
import os, shutil, pytest, torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForMaskedLM
from mlm_collator.pretrain import main

here = os.getcwd()
def train(out, flags):
    common = "--use_cpu --max_steps=4 --save_steps=2 --max_seq_length=16 --learning_rate=0.02"
    corpus = f"--train_file {{here}}/full/en/train.txt {{here}}/full/ar/train.txt"
    main(f"{{common}} {{corpus}} --cache_dir=full/cache --output_dir={{out}} {{flags}}".split())

push = "--push_to_hub --hub_token={TOKEN} --hub_always_push --hub_model_id=user/"
train("full", f"{{push}}full --add_tokens={{here}}/terms.txt --hub_revision=new")
lora = f"--model_name_or_path={{here}}/base --lora_rank=4 --early_stopping_patience=9"
lora += " --unit=word"
train("lora", f"{{push}}lora {{lora}} --hub_strategy=checkpoint")
with pytest.raises(SystemExit, match="user/public exists and is public"):
    train("refused", f"{{push}}public --hub_private_repo=true --hub_revision=new")
assert not os.path.exists("refused")
with pytest.raises(SystemExit, match="token cannot write to user/theirs"):
    train("refused", f"{{push}}theirs")
assert not os.path.exists("refused")
train("plain", f"{{push}}reused --hub_strategy=end --collator_name_or_path=user/lora")

snapshot_download("user/lora", local_dir="download")
os.rename("base", "elsewhere")
ids = torch.tensor([[2, 7, 9, 3]])
names = ["lora", "user/lora", "download", "elsewhere"]
logits = {{name: AutoModelForMaskedLM.from_pretrained(name)(ids).logits for name in names}}
torch.save(logits, "logits.pt")
os.rename("elsewhere", "base")
train("resumed", f"{{lora}} --resume_from_checkpoint download/last-checkpoint")
"""
MODEL = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
RESULTS = {"all_results.json", "eval_results.json", "train_results.json", "trainer_state.json"}
FINISHED = {*MODEL, *RESULTS, "mlm_collator.json", "loss.png", "README.md"}
EARLIER = ["adapter_config.json", "vocab.txt", "training_args.bin", "adapter/adapter_config.json"]
POOLING = ["modules.json", "1_Pooling/config.json"]


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pushes")
    for seed, language in enumerate(["en", "ar"]):
        (folder / "full" / language).mkdir(parents=True)
        write_lines(folder / "full" / language / "train.txt", toy_text(seed=seed))
    write_lines(folder / "full" / "notes.txt", ["private"])
    write_lines(folder / "terms.txt", ["foxowl"])
    tiny_model(vocab_size=len(toy_tokenizer())).save_pretrained(folder / "base")
    toy_tokenizer().save_pretrained(folder / "base")
    (folder / "base" / "1_Pooling").mkdir()
    (folder / "base" / "1_Pooling" / "config.json").write_text("{}")
    (folder / "base" / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    with serve() as hub:
        hub.repos["user/public"]["main"]["notes.txt"] = b"mine"
        hub.repos["user/theirs"]["main"]["notes.txt"] = b"theirs"
        hub.read_only.add("user/theirs")
        names = [*EARLIER, *POOLING, "last-checkpoint/optimizer.pt", "README.md", "LICENSE"]
        hub.repos["user/reused"]["main"] |= dict.fromkeys(names, b"mine")
        run([sys.executable, "-c", PUSHES], env=hub.environment(folder / "home"), cwd=folder)
    return SimpleNamespace(folder=folder, repos=hub.repos, history=hub.history)


def test_only_the_models_files_are_pushed_and_to_a_new_branch(pushed):
    assert pushed.repos["user/full"]["main"] == {}
    assert pushed.repos["user/full"]["new"].keys() == FINISHED
    *on_the_way, _ = pushed.history["user/full"]
    assert [files.keys() for files in on_the_way] == [{*MODEL, "mlm_collator.json"}] * 2


def test_no_commit_holds_a_local_path_the_token_or_a_line_of_the_corpus(pushed):
    secrets = [pushed.folder.name, "full/", "lora/checkpoint", TOKEN, *toy_text(20)]
    files = [each for commits in pushed.history.values() for c in commits for each in c.items()]
    assert len(files) > 80
    assert not {(n, s) for n, content in files for s in secrets if s.encode() in content}


def test_sources_with_one_name_keep_their_scores_apart(pushed):
    public = json.loads(pushed.repos["user/full"]["new"]["all_results.json"])
    local = json.loads((pushed.folder / "full" / "all_results.json").read_text())
    for name, language in {"train.txt": "en", "train.txt-2": "ar"}.items():
        path = pushed.folder / "full" / language / "train.txt"
        assert public[f"eval_{name}_loss"] == local[f"eval_{path}_loss"]


def test_a_downloaded_lora_model_gives_the_logits_of_the_local_one(pushed):
    logits = torch.load(pushed.folder / "logits.pt")
    assert logits["user/lora"].equal(logits["lora"])
    assert logits["download"].equal(logits["lora"])
    assert not torch.allclose(logits["elsewhere"], logits["lora"], atol=1e-3)
    for files in pushed.history["user/lora"]:
        assert "adapter/adapter_config.json" in files
        assert "adapter_config.json" not in files


def test_a_sentence_encoders_modules_are_pushed(pushed):
    assert pushed.repos["user/lora"]["main"].keys() >= {*POOLING}


def test_a_pushed_checkpoint_resumes(pushed):
    resumed, unbroken = (pushed.folder / out / "model.safetensors" for out in ("resumed", "lora"))
    assert resumed.read_bytes() == unbroken.read_bytes()


def test_a_private_run_leaves_a_public_repository_as_it_was(pushed):
    assert pushed.repos["user/public"] == {"main": {"notes.txt": b"mine"}}


def test_a_push_deletes_an_earlier_models_files_and_keeps_the_users(pushed):
    files = pushed.repos["user/reused"]["main"]
    assert files.keys() == {*FINISHED, "LICENSE"}
    assert files["README.md"] == b"mine"


def test_a_published_collator_brings_its_options_and_its_tokenizer(pushed):
    published = json.loads(pushed.repos["user/lora"]["main"]["tokenizer.json"])
    used = json.loads(Path(pushed.folder, "plain", "tokenizer.json").read_text())
    assert used["model"] == published["model"]
    settings = json.loads(pushed.repos["user/reused"]["main"]["mlm_collator.json"])
    assert settings["options"]["unit"] == "word"
