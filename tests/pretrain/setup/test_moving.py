"""--new_vocabulary and --extend_positions, from the flag to the verdict."""

from pathlib import Path

import pytest
import torch
from jobs import TEXT, finish, model_bytes, saved, train, workplace  # noqa: F401
from support import load_tokenizer, tiny_model, toy_text, toy_tokenizer, write_lines
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer, T5Config

from mlm_collator import score

ADAPT = f"{TEXT} --model_name_or_path=base --validation_split_percentage=20"
MOVE = f"{ADAPT} --new_vocabulary --max_eval_samples=8"


def save_base(family="bert", name="bert", folder="base", text=None):
    """With a tokenizer that spells the toy text letter by letter."""
    letters = text or [
        "a b c d e f g h i j k l m n o p q r s t u v w x y z .",
        "abcdefghijklmnopqrstuvwxyz.",
    ]
    tokenizer = load_tokenizer(name).train_new_from_iterator(letters, 300, show_progress=False)
    tokenizer.save_pretrained(folder)
    if family == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        ids = {"decoder_start_token_id": tokenizer.pad_token_id, "vocab_size": len(tokenizer)}
        model = AutoModelForSeq2SeqLM.from_config(T5Config(**sizes, **ids))
    else:
        model = tiny_model(family, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id)
    model.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize(
    ("family", "name", "flags"),
    [
        ("bert", "bert", "--packing --add_tokens=terms.txt"),
        ("roberta", "roberta", "--streaming"),
        ("xlm-roberta", "xlm-r", ""),
        ("modernbert", "modernbert", ""),
        ("t5", "t5", "--objective=span_corruption"),
    ],
)
def test_a_tokenizer_of_the_models_own_kind_is_learned(family, name, flags, capsys):
    write_lines(Path("terms.txt"), ["foxowl"])
    _, old = save_base(family, name)
    results = train(f"{MOVE} --vocab_size=400 {flags}")
    new, line = AutoTokenizer.from_pretrained("out"), toy_text(1)[0]
    assert type(new.backend_tokenizer.model) is type(old.backend_tokenizer.model)
    assert len(new.tokenize(line)) < 0.8 * len(old.tokenize(line))
    assert new.decode(new.encode(line), skip_special_tokens=True) == line
    assert saved("config")["vocab_size"] == len(new) < 500
    assert "change_loss" not in results
    assert ("per_byte_change_loss" in results) == (family != "t5")
    assert ("no verdict" in capsys.readouterr().out) == (family == "t5")


def test_the_verdict_is_per_byte_against_the_model_as_it_was_and_outlasts_a_resume(capsys):
    model, old = save_base("roberta", "roberta")
    held = write_lines(Path("held.txt"), sorted(set(toy_text(8, seed=1)))).read_text().splitlines()
    flags = f"{MOVE} --tokenizer_name=tokenizer --validation_file=held.txt --max_steps=4"
    results = train(f"{flags} --save_steps=2")
    trained = AutoModelForMaskedLM.from_pretrained("out"), toy_tokenizer()
    for name, pair in {"per_byte_start_loss": (model, old), "per_byte_loss": trained}.items():
        total = score(*pair, held, within_word=True).log_likelihoods.sum()
        assert results[name] == pytest.approx(-total / len("".join(held)), rel=1e-4)
    for text in (capsys.readouterr().out, Path("out/README.md").read_text()):
        assert f"± {results['per_byte_change_loss_margin']:.2g} nats per byte." in text
    Path("base").rename("gone")
    again = train(f"{flags} --save_steps=2 --resume_from_checkpoint=out/checkpoint-2", "resumed")
    assert model_bytes("resumed") == model_bytes()
    assert again["per_byte_change_loss"] == results["per_byte_change_loss"]


def test_held_out_text_is_not_learned_and_text_that_was_unknown_gives_no_verdict(capsys):
    save_base(text=["xyz"])
    write_lines(Path("held.txt"), held := [f"the quagga {line}" for line in toy_text(9)])
    write_lines(Path("text.txt"), [*toy_text(), *held * 9])
    assert "per_byte_loss" not in train(f"{MOVE} --validation_file=held.txt")
    assert "no verdict" in capsys.readouterr().out
    assert "quagga" not in AutoTokenizer.from_pretrained("out").get_vocab()


def test_two_ranks_move_to_one_vocabulary():
    save_base()
    printed = finish(f"{MOVE} --extend_positions --max_seq_length=140", ranks=2)
    assert "per byte" in printed[0]
    Path("scores").mkdir()
    again = f"{ADAPT} --model_name_or_path=out --do_eval --max_eval_samples=8 --max_seq_length=140"
    assert train(again, "scores")["eval_loss"] == pytest.approx(saved("all_results")["eval_loss"])


@pytest.mark.parametrize(("family", "name"), [("bert", "bert"), ("roberta", "roberta")])
def test_extended_positions_are_saved_and_trained(family, name):
    model, _ = save_base(family, name)
    flags, old = f"{ADAPT} --max_seq_length=600", model.base_model.embeddings.position_embeddings
    with pytest.raises(SystemExit, match="--extend_positions"):
        train(flags)
    tables = []
    for rate in ("0", "1"):
        train(f"{flags} --extend_positions --max_steps=2 --learning_rate={rate}", rate)
        embeddings = AutoModelForMaskedLM.from_pretrained(rate).base_model.embeddings
        tables.append(embeddings.position_embeddings.weight)
    assert len(tables[0]) == 600 + 2 * (family == "roberta")
    assert tables[0][:130].equal(old.weight)
    assert not torch.allclose(tables[0][-1], tables[1][-1], atol=0.1)
    assert AutoTokenizer.from_pretrained("0").model_max_length == 600


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{TEXT} --new_vocabulary", "Add --model_name_or_path"),
        (f"{MOVE} --lora_rank=2", "without --lora_rank"),
        (f"{ADAPT} --extend_positions --lora_rank=2", "without --lora_rank"),
        (f"{MOVE} --do_eval", "Add --do_train"),
        (f"{MOVE} --tokenizer_type=bpe", "has no effect"),
        (f"{MOVE} --model_name_or_path=bare", "found no tokenizer"),
    ],
)
def test_what_cannot_work_is_refused(flags, cause):
    for folder in ("base", "bare"):
        tiny_model(vocab_size=len(toy_tokenizer())).save_pretrained(folder)
    toy_tokenizer().save_pretrained("base")
    with pytest.raises(SystemExit, match=cause):
        train(flags)
    assert not Path("out").exists()
