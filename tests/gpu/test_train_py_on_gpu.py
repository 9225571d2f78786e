"""Each kind of `train.py` run trains, saves and resumes, in the precision that it picks."""

import shutil
from pathlib import Path

import pytest
from card import HALF, HAS_FLASH, needs_flash
from jobs import saved, workplace  # noqa: F401
from support import tiny_model, toy_text, toy_tokenizer, write_lines
from torch import bfloat16
from twins import needs_transformers_5

from mlm_collator import MLMTrainer
from mlm_collator.pretrain import main

pytestmark = pytest.mark.filterwarnings("ignore")

# Under fp16, the first steps overflow until the loss scale is found.
COMMON = "--train_file=text.txt --cache_dir=cache --max_seq_length=24 --max_steps=12 --save_steps=8"
COMMON += " --per_device_train_batch_size=8"
NEW = "--tokenizer_name=tokenizer --config_overrides=hidden_size=32,intermediate_size=64"
ADAPTED = "--model_name_or_path=model --learning_rate=3e-3"
FLASH = "--attn_implementation=flash_attention_2"


def thorough(flags, *marks):
    return pytest.param(flags, marks=[pytest.mark.thorough, *marks])


KINDS = [
    NEW,
    f"{NEW} --objective=diffusion",
    "--objective=span_corruption",
    pytest.param(f"{NEW} --packing {FLASH}", marks=[needs_flash, needs_transformers_5]),
    thorough("--objective=span_corruption --model_type=bart --denoisers=bart"),
    thorough(f"{NEW} --line_by_line --unit=word --label_pad=pad"),
    thorough(f"{NEW} --packing --gradient_accumulation_steps=2 --label_smoothing_factor=0.1"),
    thorough(f"{NEW} --streaming --rate_schedule 0:0.3 1:0.15"),
    thorough(f"{NEW} --model_type=modernbert --packing --gradient_checkpointing"),
    thorough(f"{NEW} --model_type=roberta --attn_implementation=eager --optim=adamw_torch_fused"),
    thorough(f"{NEW} --no_fast_model --packing --rare_token_power=0.5"),
    thorough(f"{NEW} --task_file=task.csv --task_options seeds=1 steps=4 learning_rates=1e-3"),
    thorough(ADAPTED),
    thorough(f"{ADAPTED} --lora_rank=2"),
    thorough(f"{ADAPTED} --add_tokens=terms.txt --extend_positions --max_seq_length=140"),
    thorough(f"{ADAPTED} --new_vocabulary --vocab_size=80"),
    thorough(f"{ADAPTED} --early_stopping_patience=3 --eval_steps=8"),
    thorough("--model_name_or_path=encoder"),
    thorough(f"{ADAPTED} --dtype=bfloat16", needs_flash),
    thorough(f"{ADAPTED} --line_by_line --lora_rank=2 {FLASH}", needs_flash, needs_transformers_5),
    thorough(f"{ADAPTED} --new_vocabulary {FLASH}", needs_flash, needs_transformers_5),
    thorough(f"--model_name_or_path=encoder {FLASH}", needs_flash, needs_transformers_5),
]


@pytest.fixture(autouse=True)
def _inputs(workplace):  # noqa: F811
    model = tiny_model(vocab_size=len(toy_tokenizer()))
    for folder, part in (("model", model), ("encoder", model.bert)):
        part.save_pretrained(folder)
        toy_tokenizer().save_pretrained(folder)
    write_lines(Path("terms.txt"), ["red fox"])
    texts = sorted(set(toy_text(60, seed=1)))
    write_lines(Path("task.csv"), ["text,label", *(f"{x} so,{'fox' in x}" for x in texts)])


@pytest.fixture
def attentions(monkeypatch):
    """That of the model in each training step."""
    seen, step = [], MLMTrainer.training_step

    def noted(trainer, *args, **kwargs):
        seen.append(trainer.model.config._attn_implementation)
        return step(trainer, *args, **kwargs)

    monkeypatch.setattr(MLMTrainer, "training_step", noted)
    return seen


@pytest.mark.parametrize("flags", KINDS)
def test_a_run_and_its_resume_end_at_the_same_loss(flags, capsys, attentions):
    main(f"{COMMON} {flags} --output_dir=whole".split())
    assert f", {'bf16' if bfloat16 == HALF else 'fp16'}\n" in capsys.readouterr().out
    shutil.copytree("whole/checkpoint-8", "resumed/checkpoint-8")
    main(f"{COMMON} {flags} --output_dir=resumed --resume_from_checkpoint".split())

    whole, resumed = (saved("all_results", folder)["eval_loss"] for folder in ("whole", "resumed"))
    assert resumed == pytest.approx(whole, abs=0.02)
    gradient_norms = [
        log.get("grad_norm") for log in saved("trainer_state", "whole")["log_history"]
    ]
    assert 0 < [*filter(None, gradient_norms)][-1] < 1e4
    if "attn_implementation" in flags:
        (used,) = set(attentions)
        assert f"--attn_implementation={used}" in flags


@needs_transformers_5
def test_a_model_is_only_evaluated_with_flash_attention_or_that_is_refused():
    flags = f"--model_name_or_path=model --validation_file=text.txt --do_eval {FLASH}".split()
    if not HAS_FLASH:
        with pytest.raises(SystemExit, match="Drop --attn_implementation"):
            main(flags)
        return
    with pytest.raises(SystemExit, match="Pass --bf16"):
        main([*flags, "--bf16=false"])
    main([*flags, "--bf16", "--output_dir=flash"])
    main([*flags[:-1], "--output_dir=sdpa"])
    flash, sdpa = (saved("eval_results", folder)["eval_loss"] for folder in ("flash", "sdpa"))
    assert flash == pytest.approx(sdpa, abs=0.01)
