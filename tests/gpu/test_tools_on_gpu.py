"""Each tool gives on a GPU what it gives on the CPU."""

import json
import re
from pathlib import Path

import pytest
import torch
from card import needs_flash
from jobs import workplace  # noqa: F401
from support import tiny_model, toy_text, toy_tokenizer, write_lines
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from twins import needs_transformers_5

from mlm_collator import (
    MLMCollator,
    replace_vocabulary,
    score,
    score_mutations,
    start_from_counts,
    unmask,
)
from mlm_collator.cli.main import main
from mlm_collator.models import loading

pytestmark = pytest.mark.filterwarnings("ignore")
NUMBER = r"-?\d+\.\d+"


def lively(attention=None, **settings):
    size = len(toy_tokenizer())
    return tiny_model(
        "bert", attention, **{"vocab_size": size, "initializer_range": 0.3} | settings
    )


@pytest.fixture(autouse=True)
def _models(workplace):  # noqa: F811
    for folder, spread in (("one", 0.3), ("other", 0.1)):
        lively(initializer_range=spread).save_pretrained(folder)
        toy_tokenizer().save_pretrained(folder)
    write_lines(Path("few.txt"), toy_text(12))


@pytest.mark.parametrize(
    "command",
    [
        "score one few.txt",
        "compare one other few.txt",
        "unmask one the_[MASK]_fox_[MASK]",
        "unmask one the_red --temperature=1 --max_new_tokens=5",
    ],
)
def test_a_command_prints_the_same(command, capsys, monkeypatch):
    def printed():
        main([word if "--" in word else word.replace("_", " ") for word in command.split()])
        text = capsys.readouterr().out
        return re.sub(NUMBER, "", text), [*map(float, re.findall(NUMBER, text))]

    assert loading.load_masked_lm("one").device.type == "cuda"
    words, numbers = printed()
    monkeypatch.setattr(loading, "_on_accelerator", lambda model: model)
    assert printed() == (words, pytest.approx(numbers, abs=0.011))


def test_mutations_get_the_same_scores():
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "mask", "cls", "sep", "unk")}
    tokens = [*special.values(), *"ACDEFGHIKLMNPQRSTVWY"]
    backend = Tokenizer(models.WordLevel({token: at for at, token in enumerate(tokens)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    on_cpu, on_gpu = (
        score_mutations(lively().to(device), tokenizer, "MKTAYIAK", ["K2R", "A4G:I6V"])
        for device in ("cpu", "cuda")
    )
    assert on_gpu.scores == pytest.approx(on_cpu.scores, abs=1e-3)


def test_a_task_is_learned():
    texts = sorted(set(toy_text(400)))
    write_lines(Path("task.csv"), ["text,label", *(f"{x},{'fox' in x}" for x in texts)])
    flags = "--train=task.csv --seeds=1 --steps=40 --learning_rates=1e-2 --json=task.json"
    main(["task", "other", *flags.split()])
    (result,) = json.loads(Path("task.json").read_text())["models"].values()
    assert result["accuracy"]["seeds"][0] > 0.9


def test_a_model_on_the_gpu_starts_from_counts_and_takes_a_new_vocabulary():
    tokenizer, outputs = toy_tokenizer(), []
    rows = [{"input_ids": ids} for ids in tokenizer(toy_text(50))["input_ids"]]
    for device in ("cpu", "cuda"):
        model = lively(hidden_size=64).to(device)
        start_from_counts(model, MLMCollator(tokenizer), rows)
        model = replace_vocabulary(model, tokenizer, toy_tokenizer(-10), toy_text(50))
        assert model.device.type == device
        outputs.append(model.get_output_embeddings().bias.cpu())
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=1e-3)


@needs_flash
@needs_transformers_5
def test_a_model_with_flash_attention_is_scored_in_float32_and_keeps_it():
    model, texts = lively("flash_attention_2").cuda(), toy_text(3)
    found, expected = (score(each, toy_tokenizer(), texts) for each in (model, lively()))
    assert found.log_likelihoods == pytest.approx(expected.log_likelihoods, rel=1e-4)
    assert unmask(model, toy_tokenizer(), "a [MASK]") == unmask(
        lively(), toy_tokenizer(), "a [MASK]"
    )
    assert model.config._attn_implementation == "flash_attention_2"
