"""A run in phases: budgets, overrides, each source's curve, and a record of what really ran."""

import json
import os
import re
import shlex
import signal
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import faults
import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from jobs import (  # noqa: F401
    TEXT,
    TINY,
    batches,
    finish,
    launch,
    model_bytes,
    saved,
    steps_saved,
    train,
    workplace,
)
from ranks import FORKS
from support import toy_text, write_lines
from transformers import AutoModelForMaskedLM, ModernBertConfig

from mlm_collator import MLMTrainer
from mlm_collator.pretrain import main
from mlm_collator.pretrain.arguments import parse

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

AUTO = "--resume_from_checkpoint auto"
JOB = f"{TEXT} {TINY} --tokenizer_name=tokenizer {AUTO}"
MODERN = f"{TEXT} --tokenizer_name=tokenizer --model_type=modernbert {AUTO}"
NESTED_THETA = "rope_parameters.full_attention.rope_theta"
THETA = NESTED_THETA if "rope_parameters" in ModernBertConfig().to_dict() else "global_rope_theta"
GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "phases.md"


def theta(config):
    for key in THETA.split("."):
        config = config[key]
    return config


def logs(name, out="out"):
    history = saved("trainer_state", out)["log_history"]
    return {entry["step"]: entry[name] for entry in history if name in entry}


def real_tokens(batches):  # noqa: F811
    return sum(int(batch["attention_mask"].sum()) for batch in batches)


def two_sources():
    write_lines(Path("other.txt"), [" ".join(line.split()[::-1]) for line in toy_text(seed=1)])
    return f"{JOB} --train_file text.txt other.txt"


def within_budget(flags, out="out"):
    """As `train`, whose own flags hold --max_steps."""
    small = "--use_cpu --max_seq_length=24 --per_device_train_batch_size=8 --cache_dir=cache"
    main(f"{small} --do_train --output_dir={out} {flags}".split())


@pytest.mark.parametrize("overwrite", ["", "--overwrite_output_dir"])
def test_more_steps_continue_a_finished_run(overwrite, batches):  # noqa: F811
    job = f"{JOB} --lr_scheduler_type=constant"
    train(f"{job} --max_steps=20", "unbroken")
    train(f"{job} --max_steps=10")
    batches.clear()
    train(f"{job} --max_steps=20 {overwrite}")
    assert len(batches) == 10
    assert steps_saved() == [10, 20]
    assert model_bytes() == model_bytes("unbroken")


def test_any_other_change_to_a_finished_run_loses_nothing_and_the_advice_works():
    train(JOB)
    model = model_bytes()
    for flags in ("--seed=1", "--seed=1 --overwrite_output_dir", "--max_steps=2"):
        with pytest.raises(SystemExit, match=r"raise --max_steps.*--overwrite_output_dir in place"):
            train(f"{JOB} {flags}")
        assert (model_bytes(), steps_saved()) == (model, [3])
    train(f"{JOB} --seed=1 --overwrite_output_dir".replace(AUTO, ""))
    assert model_bytes() != model


def test_the_finished_model_stays_until_the_next_is_whole():
    train(JOB)
    model = model_bytes()
    launch(f"{JOB} --max_steps=9", before=partial(faults.signal_in_step, signal.SIGTERM, 5, 0))
    assert (model_bytes(), steps_saved()) == (model, [3, 5])
    train(f"{JOB} --max_steps=9")
    assert saved("trainer_state")["global_step"] == 9


@pytest.mark.parametrize(("size", "layers"), [("mini", 3), ("tiny", 4)])
def test_a_modernberts_depth_can_change(size, layers):
    train(f"{MODERN} --model_size={size} --config_overrides=num_hidden_layers={layers} --do_train")
    assert len(AutoModelForMaskedLM.from_pretrained("out").model.layers) == layers


def test_overrides_reach_new_resumed_and_pretrained_models():
    train(f"{MODERN} --config_overrides=global_rope_theta=20000.0,global_attn_every_n_layers=1")
    assert theta(saved("config")) == 20000
    assert "sliding_attention" not in saved("config").get("layer_types", [])

    long = "--max_seq_length=600 --per_device_train_batch_size=1 --per_device_eval_batch_size=1"
    train(f"{MODERN} --max_steps=4 {long} --config_overrides={THETA}=40000")
    assert (theta(saved("config")), saved("config")["max_position_embeddings"]) == (40000, 600)
    train(f"{MODERN} --max_steps=5 --do_train")
    assert theta(saved("config")) == 40000

    further = f"{TEXT} --model_name_or_path=out --do_train --config_overrides="
    train(f"{further}{THETA}=80000", "further")
    assert theta(saved("config", "further")) == 80000
    with pytest.raises(SystemExit, match=r"resize .* trained weight"):
        train(f"{further}intermediate_size=8", "refused")
    with pytest.raises(SystemExit, match=r"names rope_teta, which this model lacks.*hidden_size"):
        train(f"{further}rope_teta=1", "refused")


def test_learned_positions_cannot_grow_on_a_resume():
    train(JOB)
    with pytest.raises(SystemExit, match="beyond the model's 512 positions"):
        train(f"{JOB} --max_steps=4 --max_seq_length=600")


def test_a_configuration_that_cannot_be_saved_is_refused_before_the_first_step(batches):  # noqa: F811
    flags = f"{TEXT} --tokenizer_name=tokenizer --attn_implementation=sdpa"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.BertConfig.to_json_string", lambda *_, **__: 1 / 0)
        with pytest.raises(SystemExit, match="could not save its configuration"):
            train(flags)
    assert not batches


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("", 0.02),
        ("--line_by_line --gradient_accumulation_steps=3 --max_train_samples=100", 0.02),
        ("--packing", 0.02),
        ("--line_by_line --streaming", 0.05),
    ],
)
def test_a_budget_in_tokens_is_met_and_counted(flags, tolerance, batches):  # noqa: F811
    for budget in (12, 20):
        within_budget(f"{JOB} {flags} --max_tokens={budget}k")
        assert real_tokens(batches) == pytest.approx(1000 * budget, rel=tolerance)
        assert saved("mlm_run")["tokens"] == real_tokens(batches)
    assert 0.95 * real_tokens(batches) < max(logs("tokens").values()) <= real_tokens(batches)
    assert min(logs("tokens_per_second").values()) > 0


def test_the_budget_counts_every_rank():
    finish(f"{JOB} --max_steps=4 --do_train --logging_steps=1", ranks=2)
    assert logs("tokens") == {
        step: pytest.approx(step * 2 * 8 * 24, abs=24) for step in range(1, 5)
    }


@pytest.mark.parametrize(
    ("text", "tokens"), [("2B", 2e9), ("1.5m", 1.5e6), ("1e6", 1e6), ("70", 70)]
)
def test_a_budget_takes_units(text, tokens):
    assert parse(["--max_tokens", text]).adaptation.token_budget == tokens


@pytest.mark.parametrize(
    "flags", ["=0", "=many", "=1M --max_steps=3", "=1M --auto_find_batch_size"]
)
def test_an_unclear_budget_is_refused(flags):
    with pytest.raises(ValueError, match="--max_tokens"):
        parse(f"--max_tokens{flags}".split())


@pytest.mark.parametrize("objective", ["mlm", "diffusion"])
def test_each_source_has_a_loss_at_every_evaluation(objective):
    job = f"{two_sources()} --objective={objective} --max_steps=4"
    paths = [Path.cwd() / "text.txt", Path.cwd() / "other.txt"]
    results = train(
        f"{job} --eval_strategy=steps --eval_steps=2 --train_file {paths[0]} {paths[1]}"
    )
    for path in paths:
        curve, evaluated_alone = logs(f"eval_{path.name}_loss"), results[f"eval_{path}_loss"]
        assert list(curve) == [2, 4]
        assert curve[4] == pytest.approx(evaluated_alone, rel=1e-5)
    assert str(Path.cwd()) not in str(saved("trainer_state")["log_history"])
    assert logs("eval_text.txt_loss") != logs("eval_other.txt_loss")
    assert "source_" not in str(saved("trainer_state")["log_history"])


def test_the_card_has_each_phase_as_it_ran_and_jumps_are_announced():
    job = f"{two_sources()} --rate_schedule 0:0.3 1:0.1 --learning_rate=0.01 --do_train"
    train(f"{job} --max_steps=20 --file_weights 0.7 0.3 --warmup_steps=4")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(f"{job} --max_steps=40 --file_weights 0.5 0.5 --warmup_steps=4")
    told = " ".join(str(each.message) for each in caught)
    assert "masking rate jumps from 11.0% to 20.0% after step 20" in told
    assert "learning rate jumps from 0 to 0.00556 after step 20" in told
    first, second = Path("out/README.md").read_text().split("steps 1 to 20")[1].split("steps 21 to")
    assert all(x in first for x in ("[0.7, 0.3]", "4 steps of warm-up", "from 30.0% to 11.0%"))
    assert all(x in second for x in ("[0.5, 0.5]", "0 steps of warm-up and 19 of decay"))


def test_packed_sequences_are_described_and_short_ones_are_no_long_phase(capsys):
    train(f"{JOB} --packing --do_train")
    lengths = [len(line.split()) for line in toy_text()]
    (median,) = re.findall(r"sequences with a median of (\d+)", capsys.readouterr().out)
    assert np.median(lengths) <= int(median) <= np.median(lengths) + 4
    with pytest.warns(UserWarning, match=r"Only 0\.0% of the tokens .* more than 64"):
        train(f"{JOB} --packing --do_train --max_steps=4 --max_seq_length=128")


def test_without_a_terminal_each_log_is_a_line(capsys):
    train(f"{TEXT} {TINY} --logging_steps=1")
    printed = capsys.readouterr()
    assert "\r" not in printed.out + printed.err
    pattern = r"^step (\d) of 3: loss=[\d.]+ tokens=\S+ tokens/s=\S+$"
    assert re.findall(pattern, printed.out, re.MULTILINE) == ["1", "2", "3"]
    assert all(work in printed.err for work in ("Learning a vocabulary", "Preparing", "Evaluating"))


@pytest.fixture
def precisions(monkeypatch):
    """Whether each loss was computed under autocast, in training and in evaluation."""
    seen, own = set(), MLMTrainer._mean_loss

    def noted(trainer, model, *args, **kwargs):
        seen.add((model.training, torch.is_autocast_enabled("cpu")))
        return own(trainer, model, *args, **kwargs)

    monkeypatch.setattr(MLMTrainer, "_mean_loss", noted)
    amd = SimpleNamespace(has_bfloat16=lambda: True, is_underused_by_mkl=lambda: True)
    monkeypatch.setattr("mlm_collator.pretrain.settle.processor", amd)
    return seen


@pytest.mark.parametrize(
    ("flags", "is_half"),
    [("", True), ("--bf16=false", False), (TINY, False), (f"{TINY} --bf16", True)],
)
def test_a_cpu_trains_in_bfloat16_where_it_gains_and_a_resume_keeps_that(
    flags, is_half, precisions, capsys
):
    job = f"{TEXT} --tokenizer_name=tokenizer {AUTO}"
    for command in (f"{job} {flags} --max_steps=1", f"{job} --max_steps=2"):
        train(command)
        assert precisions == {(True, is_half), (False, False)}
        assert ("bf16" if is_half else "float32") in capsys.readouterr().out


def _run_the_guide(folder, commands, before):
    os.setsid()  # so that the kill reaches nothing else
    os.chdir(folder)
    if before is not None:
        before(0)
    for command in commands:
        main(command)


def test_the_guides_commands_survive_a_kill_in_the_second_phase():
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    guide = GUIDE.read_text().replace("\\\n", "").replace(NESTED_THETA, THETA)
    shared = json.loads(re.search(r"```json(.*?)```", guide, re.DOTALL)[1])
    shared |= {"use_cpu": True, "vocab_size": 300, "save_steps": 2, "eval_steps": 4}
    shared |= {"warmup_steps": 2, "max_eval_samples": 4, "cache_dir": str(Path("cache").resolve())}
    commands = [
        shlex.split(re.sub(r"([\d.]+)M", lambda budget: f"{float(budget[1]) * 25}k", line))
        for line in re.findall(r"^python train.py (.*)", guide, re.MULTILINE)
    ]
    assert len(commands) == 3
    for folder in map(Path, ("unbroken", "killed")):
        folder.mkdir()
        (folder / "shared.json").write_text(json.dumps(shared))
        write_lines(folder / "english.txt", toy_text(3000))
        write_lines(folder / "arabic.txt", [line[::-1] for line in toy_text(3000, seed=1)])

    def exit_code(folder, before=None):
        process = FORKS.Process(
            target=_run_the_guide, args=(Path(folder).resolve(), commands, before)
        )
        process.start()
        process.join(600)
        return process.exitcode

    assert exit_code("unbroken") == 0
    phases = saved("mlm_run", "unbroken/modern")["phases"]
    _, second, third = (phase["after_step"] for phase in phases)
    assert exit_code("killed", partial(faults.signal_in_step, signal.SIGKILL, third, 0)) == -9
    assert second < max(steps_saved("killed/modern")) < third
    assert exit_code("killed") == 0
    assert model_bytes("killed/modern") == model_bytes("unbroken/modern")
    assert saved("mlm_run", "killed/modern")["phases"] == phases
    assert [phase["length"] for phase in phases] == [128, 1024, 1024]

    tags = set()
    for events in Path("unbroken/modern").rglob("events.*"):
        tags |= set(accumulator.EventAccumulator(str(events)).Reload().Tags()["scalars"])
    assert tags >= {"eval/english.txt_loss", "eval/arabic.txt_loss", "train/tokens"}


def test_a_further_phases_card_has_its_name_and_plot_and_the_first_ones_licence():
    train(JOB)
    Path("out/README.md").write_text("---\nlicense: mit\nlanguage: [en, ar]\ntags: [old]\n---\n")
    train(f"{TEXT} --model_name_or_path=out", "second-phase")
    card = ModelCard.load("second-phase/README.md")
    assert (card.data.license, card.data.language) == ("mit", ["en", "ar"])
    assert "old" not in card.data.tags
    assert "\n# second-phase\n" in card.text
    assert "](loss.png)" in card.text
