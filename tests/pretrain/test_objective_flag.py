"""train.py --objective."""

import shutil
from pathlib import Path

import pytest
from jobs import TEXT, model_bytes, saved, train, workplace  # noqa: F401
from support import HUB_NAMES, load_tokenizer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from mlm_collator import DiffusionCollator, SpanCorruptionCollator

DIFFUSION, SPANS = f"{TEXT} --objective=diffusion", f"{TEXT} --objective=span_corruption"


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


def test_infilling_trains_a_bart():
    results = train(f"{SPANS} --infilling --model_type=bart --max_steps=40")
    assert results["eval_loss"] < results["baseline_loss"] - 0.5
    assert (saved("config")["d_model"], saved("config")["decoder_layers"]) == (128, 2)


def test_a_pretrained_t5_is_continued():
    load_tokenizer("t5")
    flags = f"--model_name_or_path={HUB_NAMES['t5']} --learning_rate=3e-4 --save_strategy=no"
    results = train(f"{SPANS} {flags} --max_eval_samples=8")
    assert results["eval_loss"] < results["before_loss"]


@pytest.mark.parametrize("flags", [DIFFUSION, SPANS])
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
        (f"{SPANS} --packing", "Drop --packing"),
        (f"{SPANS} --max_seq_length=4096", "sentinels, and there are 100"),
    ],
)
def test_what_does_not_suit_the_objective_is_refused(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        train(flags)
