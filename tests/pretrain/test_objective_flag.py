"""train.py --objective."""

import json
import re
import shutil
from pathlib import Path
from textwrap import dedent

import pytest
from jobs import TEXT, arguments, model_bytes, saved, train, workplace  # noqa: F401
from support import HUB_NAMES, load_tokenizer, write_lines
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from mlm_collator import DiffusionCollator, SpanCorruptionCollator
from mlm_collator.pretrain import main

DIFFUSION, SPANS = f"{TEXT} --objective=diffusion", f"{TEXT} --objective=span_corruption"
UL2 = f"""{SPANS} --denoisers=ul2 --mode_prefixes={{"R":"fox","S":"[S2S]"}}"""
BART = f"{SPANS} --denoisers=bart --model_type=bart"


def test_diffusion_beats_its_baseline_completes_text_and_trains_further(capsys):
    results = train(f"{DIFFUSION} --max_steps=60")
    assert results["eval_loss"] < results["baseline_loss"] - 0.4
    steps = [line for line in capsys.readouterr().out.splitlines() if line.startswith("    step")]
    assert [line.count("·") for line in steps[:3]] == [8, 4, 0]
    assert DiffusionCollator.from_pretrained("out").max_length == 24
    further = train(f"{DIFFUSION} --model_name_or_path=out --packing --lora_rank=2", "further")
    assert "change_loss_margin" in further


def test_span_corruption_beats_its_baseline_and_the_model_generates(capsys):
    results = train(f"{SPANS} --max_steps=120 --mean_span_length=2 --validation_file=text.txt")
    assert results["eval_masked_loss"] < results["baseline_masked_loss"] - 0.5
    assert "writes: <extra_id_0>" in capsys.readouterr().out
    model, tokenizer = (
        kind.from_pretrained("out") for kind in (AutoModelForSeq2SeqLM, AutoTokenizer)
    )
    written = model.generate(**tokenizer("the <extra_id_0> runs", return_tensors="pt"))[0]
    assert (tokenizer.decode(written[1]), written[-1]) == ("<extra_id_0>", tokenizer.sep_token_id)
    assert SpanCorruptionCollator.from_pretrained("out").mean_span_length == 2
    assert "objective: span_corruption" in Path("out/README.md").read_text()


def test_barts_noise_trains_a_bart():
    results = train(f"{BART} --max_steps=40")
    assert results["eval_loss"] < results["baseline_loss"] - 0.5
    assert (saved("config")["d_model"], saved("config")["decoder_layers"]) == (128, 2)
    assert "<extra_id_0>" not in AutoTokenizer.from_pretrained("out").get_vocab()


def test_denoisers_of_ones_own_come_from_a_file_of_arguments():
    denoisers = [{"rate": 0.5, "mode": "X"}, {"spans": "suffix"}]
    own = {"denoisers": denoisers, "mode_prefixes": {"X": "fox"}}
    Path("own.json").write_text(json.dumps(own))
    main(["own.json", *arguments(SPANS)])
    expected = SpanCorruptionCollator(AutoTokenizer.from_pretrained("out"), **own)
    loaded = SpanCorruptionCollator.from_pretrained("out")
    assert (loaded.denoisers, loaded.mode_prefixes) == (expected.denoisers, expected.mode_prefixes)


@pytest.mark.parametrize("flags", ["--line_by_line", "--streaming"])
def test_a_line_that_spells_a_sentinel_is_trained_on_as_text(flags, monkeypatch):
    lines = [f"the kettle in room {number} is broken again" for number in range(200)]
    lines[150] = "the manual says <extra_id_0> marks a gap"
    write_lines(Path("k.txt"), lines)
    seen, pad = [], SpanCorruptionCollator._padded
    monkeypatch.setattr(
        SpanCorruptionCollator, "_padded", lambda *given: seen.append(pad(*given)) or seen[-1]
    )
    flags += " --objective=span_corruption --max_steps=48 --validation_split_percentage=0"
    train(f"--train_file=k.txt --max_seq_length=32 {flags}")
    tokenizer = AutoTokenizer.from_pretrained("out")
    text = " ".join(tokenizer.decode(row) for batch in seen for row in batch["input_ids"])
    assert "says<extra_id_0>marks" in text.replace(" ", "")
    sentinel = tokenizer.convert_tokens_to_ids("<extra_id_0>")
    assert not any(sentinel in batch["input_ids"] for batch in seen)


@pytest.mark.parametrize(
    ("flags", "objective", "printed"),
    [
        (TEXT, "masked language modelling", "token_str"),
        (DIFFUSION, "masked diffusion", "['"),
        (UL2, "UL2's mixture", "[PAD]"),
        (BART, "BART's denoising", "[PAD]"),
        (f"{SPANS} --infilling", "text infilling", "[PAD]"),
    ],
)
def test_the_card_names_the_objective_and_its_call_runs(flags, objective, printed, capsys):
    train(flags)
    card, _ = Path("out/README.md").read_text(), capsys.readouterr()
    assert f"It was trained by {objective}" in card
    exec(dedent(re.search(r"## Use\n.*?\n(    .*?)\n## ", card, re.S)[1]).replace("FOLDER", "out"))
    assert printed in capsys.readouterr().out
    assert ("mlm_probability" in card) == (flags != DIFFUSION and "denoisers" not in flags)


def test_a_pretrained_t5_is_continued():
    load_tokenizer("t5")
    flags = f"--model_name_or_path={HUB_NAMES['t5']} --learning_rate=3e-4 --save_strategy=no"
    results = train(f"{SPANS} {flags} --max_eval_samples=8")
    assert results["eval_loss"] < results["before_loss"]


@pytest.mark.parametrize("flags", [DIFFUSION, SPANS, UL2])
def test_a_resume_keeps_the_objective_and_is_exact(flags):
    train(f"{flags} --max_steps=4 --save_steps=2")
    shutil.copytree("out/checkpoint-2", "again/checkpoint-2")
    train(f"{TEXT} --max_steps=4 --save_steps=2 --resume_from_checkpoint", "again")
    assert model_bytes("again") == model_bytes()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{DIFFUSION} --mlm_probability=0.3", "no meaning for --objective diffusion"),
        (f"{DIFFUSION} --rare_token_power=1", "no meaning"),
        (f"{TEXT} --infilling", "no meaning for --objective mlm"),
        (f"{SPANS} --model_type=bert", "unknown as an encoder-decoder"),
        (f"{TEXT} --denoisers=ul2", "or pass --objective span_corruption"),
        (f"{BART} --mlm_probability=0.15", "no effect beside --denoisers"),
        (f"{SPANS} --denoisers=[rate]", "no valid JSON"),
        (f"{SPANS} --packing", "Drop --packing"),
        (f"{SPANS} --max_seq_length=4096", "sentinels, and there are 100"),
    ],
)
def test_what_does_not_suit_the_objective_is_refused(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        train(flags)
