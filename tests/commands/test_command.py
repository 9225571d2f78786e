"""train.py's jobs, run in this process on a toy corpus."""

import json
from contextlib import redirect_stdout
from pathlib import Path

import datasets
import pytest
from support import (
    HUB_NAMES,
    contents,
    load_tokenizer,
    tiny_model,
    toy_text,
    toy_tokenizer,
    write_lines,
)
from transformers import AutoTokenizer, pipeline

from mlm_collator import MLMCollator
from mlm_collator.commands.train import main
from mlm_collator.commands.train.arguments import parse
from mlm_collator.commands.train.assembly import set_up
from mlm_collator.corpus import builtin

SMALL = "--use_cpu --max_seq_length=24 --max_steps=3 --per_device_train_batch_size=8"
TEXT = "--train_file text.txt"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(Path("text.txt"), toy_text())
    toy_tokenizer().save_pretrained("tokenizer")


def train(flags, out="out"):
    main(f"{SMALL} --output_dir={out} {flags}".split())
    return json.loads(Path(out, "all_results.json").read_text())


def prepared(flags):
    return set_up(parse(f"{SMALL} --tokenizer_name=tokenizer {flags}".split()), None)


def model_bytes(out):
    return Path(out, "model.safetensors").read_bytes()


def test_it_learns_from_context_and_saves_a_model_that_fills_masks(capsys):
    results = train(f"{TEXT} --max_steps=200")
    assert results["eval_masked_loss"] < results["baseline_masked_loss"] - 1.5
    assert results["eval_targets"] == results["baseline_targets"]
    printed = capsys.readouterr().out
    assert "guessing by frequency" in printed
    assert printed.count("guesses:") == 4
    assert Path("out/loss.png").read_bytes().startswith(b"\x89PNG")
    guess = pipeline("fill-mask", "out", device="cpu")("The red [MASK] looks at a wet frog.")
    assert guess[0]["token_str"] == "fox"


def test_the_default_corpus_is_prose_from_python_itself():
    paragraphs = builtin.paragraphs()
    assert 1e6 < sum(map(len, paragraphs)) < 3e6
    assert len(set(paragraphs)) == len(paragraphs)


def test_blocks_are_well_formed_and_lose_no_token():
    tokenizer, corpus = toy_tokenizer(), prepared(TEXT).corpus
    rows = [*corpus.validation["input_ids"], *corpus.train["input_ids"]]
    assert {(row[0], row[-1]) for row in rows} == {(tokenizer.cls_token_id, tokenizer.sep_token_id)}
    assert {len(row) for row in rows[:-1]} == {24}
    text = tokenizer(" ".join(toy_text()), add_special_tokens=False, verbose=False)["input_ids"]
    assert [token for row in rows for token in row[1:-1]] == text


def test_run_mlms_flags_keep_their_meaning():
    setup = prepared(f"{TEXT} --line_by_line --max_seq_length=6 --validation_split_percentage=10")
    expected = toy_tokenizer()(toy_text(), truncation=True, max_length=6)["input_ids"]
    assert [list(part["input_ids"]) for part in setup.corpus] == [expected[30:], expected[:30]]
    limits = "--max_train_samples=7 --max_eval_samples=3 --preprocessing_num_workers=2"
    padded = "--line_by_line --pad_to_max_length --max_seq_length=50"
    setup = prepared(f"{TEXT} --validation_file text.txt {padded} {limits}")
    assert list(map(len, setup.corpus)) == [7, 3]
    assert setup.collator(setup.corpus.train[:2])["input_ids"].shape == (2, 50)


def test_the_same_text_gives_the_same_run_from_any_source():
    text = datasets.Dataset.from_dict({"TEXT": [None, *toy_text(), ""]})
    Path("parts").mkdir()
    text.select(range(100)).to_csv("parts/1.CSV", lineterminator="\r\n", encoding="utf-8-sig")
    text.select(range(100, 302)).to_json("parts/2.jsonl.gz", compression="gzip")
    text.to_parquet("hub-like/train.parquet")
    datasets.DatasetDict(train=text).save_to_disk("saved")
    before = contents(Path("saved"))
    sources = [TEXT, "--train_file parts", "--train_file parts/1.CSV parts/2.jsonl.gz"]
    sources += ["--train_file saved", "--dataset_name saved", "--dataset_name hub-like"]
    for number, source in enumerate(sources):
        train(f"{source} --tokenizer_name=tokenizer", f"out{number}")
        assert model_bytes(f"out{number}") == model_bytes("out0"), source
    assert contents(Path("saved")) == before


def test_an_edited_file_is_read_again():
    before = len(prepared(TEXT).corpus.train)
    write_lines(Path("text.txt"), toy_text(600))
    assert len(prepared(TEXT).corpus.train) > 1.9 * before


@pytest.mark.parametrize("flags", ["", "--packing", "--streaming", "--streaming --packing"])
def test_tokenized_folders_train_as_they_are(flags):
    rows = datasets.Dataset.from_dict(dict(toy_tokenizer()(toy_text())))
    datasets.DatasetDict(train=rows, validation=rows.select(range(20))).save_to_disk("saved")
    results = train(f"--train_file saved --tokenizer_name=tokenizer {flags}")
    expected = MLMCollator(toy_tokenizer()).fixed()(rows[:20])["labels"]
    assert results["eval_targets"] == (expected != -100).sum()


@pytest.mark.parametrize(
    "flags",
    [
        "--tokenizer_type=bpe --vocab_size=300 --whole_word_mask --label_pad=pad",
        "--tokenizer_type=word --unit=span --min_span_length=2 --strategy=labml --packing",
        "--model_size=mini --rate_schedule 0:0.3 1:0.15 --no_mask_tokens 7 8 --warmup_ratio=0.5",
        "--model_type=roberta --packing --eval_strategy=steps --eval_steps=2",
        "--model_type=modernbert --gradient_accumulation_steps=2 --label_smoothing_factor=0.1",
        "--config_name=config --config_overrides=hidden_act=relu",
        "--eval_on_start --include_num_input_tokens_seen=non_padding --dtype=bfloat16",
        "--streaming --dataloader_num_workers=1 --max_steps=30",
        "--streaming --line_by_line --max_train_samples=16",
    ],
)
def test_from_scratch_with_each_kind_of_option(flags):
    tiny_model().config.save_pretrained("config")
    results = train(f"{TEXT} {flags}")
    assert 0 < results["eval_loss"] < results["baseline_loss"] + 0.5
    assert len(pipeline("fill-mask", "out", device="cpu")("the red [MASK] runs")) == 5


def test_a_stream_from_a_named_dataset():
    datasets.Dataset.from_dict({"Text": toy_text(), "n": range(300)}).to_json("named/train.jsonl")
    assert train("--dataset_name=named --streaming")["eval_targets"] > 0


def test_a_new_tokenizer_reads_whole_proteins_after_it_is_saved():
    write_lines(Path("protein.txt"), ["MKTAYIAKQRQISFVKSHFSRQ" * n for n in range(6, 30)])
    train("--train_file protein.txt --vocab_size=40 --no_lowercase --packing")
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert "".join(tokenizer.tokenize("MKTAYIAKQR" * 20)).replace("#", "") == "MKTAYIAKQR" * 20


def test_a_new_byte_level_mask_token_stands_for_just_one_token():
    train(f"{TEXT} --tokenizer_type=bpe --vocab_size=400")
    tokenize = AutoTokenizer.from_pretrained("out").encode
    pairs = zip(tokenize("The red fox."), tokenize("The red [MASK]."), strict=True)
    assert sum(plain != masked for plain, masked in pairs) == 1


def test_adapting_scores_before_and_after_on_the_masks_of_evaluate_only():
    load_tokenizer("tiny-bert")
    name = HUB_NAMES["tiny-bert"]
    adapted = train(f"{TEXT} --model_name_or_path={name} --max_steps=20")
    history = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    assert max(entry.get("learning_rate", 0) for entry in history) == pytest.approx(5e-5)
    assert adapted["eval_loss"] < adapted["before_loss"]
    for model, key in ((name, "before_loss"), ("out", "eval_loss")):
        scored = train(f"{TEXT} --model_name_or_path={model} --do_eval", "scores")
        assert scored["eval_loss"] == pytest.approx(adapted[key], abs=1e-5)
    assert not Path("scores/model.safetensors").exists()


def test_a_terminal_that_lacks_the_script_gets_escapes():
    write_lines(Path("greek.txt"), ["η αλεπού τρέχει στο δάσος"] * 200)
    with open("printed.txt", "w", encoding="ascii") as terminal, redirect_stdout(terminal):
        assert train("--train_file greek.txt")["eval_targets"] > 0
    assert "\\u03b7" in Path("printed.txt").read_text()


def test_do_train_alone_does_not_evaluate():
    assert "eval_loss" not in train(f"{TEXT} --do_train")


def test_a_json_file_holds_the_arguments_and_flags_override_it():
    values = {"train_file": "text.txt", "line_by_line": True, "max_steps": 7, "learning_rate": 1e-3}
    values |= {
        "rate_schedule": {"0": 0.3, "1": 0.1},
        "lr_scheduler_kwargs": {"power": 2},
        "token": None,
    }
    Path("job.json").write_text(json.dumps(values), encoding="utf-8-sig")
    job = parse(["job.json", "--max_steps=9"])
    assert (job.data.train_file, job.data.line_by_line) == (["text.txt"], True)
    assert (job.training.max_steps, job.training.lr_scheduler_kwargs) == (9, {"power": 2})
    assert job.masking == {"rate_schedule": [(0, 0.3), (1, 0.1)]}


def test_help_opens_with_the_flags_that_matter(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    text = capsys.readouterr().out
    assert all(
        flag in text[:1500] for flag in ("--train_file", "--model_name_or_path", "--output_dir")
    )
    assert all(flag in text for flag in ("--span_p", "--adam_epsilon", "--streaming"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train_file nothing.txt", "nothing.txt does not exist"),
        ("--train_file blank.txt", "no text in blank.txt"),
        ("--train_file text.txt latin.txt", "latin.txt is not UTF-8.*--encoding"),
        ("--train_file short.txt", "too few to hold some out"),
        (f"{TEXT} --encoding=klingon", "--encoding klingon is unknown"),
        (f"{TEXT} --mlm_probability=15", "from 0 to 1"),
        (f"{TEXT} --max_seq_lenght=3", "unrecognized arguments: --max_seq_lenght"),
        (f"{TEXT} --streaming --max_steps=-1", "Add --max_steps"),
        (f"{TEXT} --tokenizer_name=tokenizer --no_lowercase", "--lowercase has no effect"),
        (f"{TEXT} --config_overrides=relu", "name=value"),
        (f"{TEXT} --max_train_samples=7 --dataloader_drop_last", "7 training rows fill no batch"),
        (f"{TEXT} --do_eval", "nothing to train or evaluate"),
        (
            f"{TEXT} --model_name_or_path=model --max_seq_length=131",
            "beyond the model's 130 positions",
        ),
        (f"{TEXT} --model_name_or_path=model --tokenizer_name=other", "does not fit model"),
        (f"{TEXT} --collator_name_or_path=other --tokenizer_name=tokenizer", "another tokenizer"),
        (f"{TEXT} --resume_from_checkpoint", "no whole checkpoint"),
        ("--train_file ids", "--tokenizer_name"),
        ("--train_file ids --tokenizer_name=tokenizer", "id 999, outside the vocabulary"),
    ],
)
def test_bad_input_ends_in_one_line_before_training(flags, message):
    Path("blank.txt").write_text("\n \n")
    Path("short.txt").write_text("the fox")
    Path("latin.txt").write_bytes("café".encode("cp1252"))
    tiny_model(vocab_size=len(toy_tokenizer())).save_pretrained("model")
    toy_tokenizer().save_pretrained("model")
    MLMCollator(toy_tokenizer(shift=-30)).save_pretrained("other")
    datasets.Dataset.from_dict({"input_ids": [[5, 999]] * 40}).save_to_disk("ids")
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as stop:
        train(flags)
    assert "\n" not in str(stop.value)
    assert not Path("out").exists()


def test_many_unknown_tokens_are_warned_of():
    write_lines(Path("mixed.txt"), [f"{line} привет мир" for line in toy_text()])
    with pytest.warns(UserWarning, match=r"\d+% of the tokens are unknown"):
        prepared("--train_file mixed.txt")


def test_earlier_work_is_replaced_only_when_asked():
    train(f"{TEXT} --max_steps=5")
    before = contents(Path("out"))
    for flags in ("", "--resume_from_checkpoint"):
        with pytest.raises(SystemExit, match="holds a finished model"):
            train(f"{TEXT} {flags}")
    assert contents(Path("out")) == before
    assert "eval_loss" not in train(f"{TEXT} --overwrite_output_dir --do_train")
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-3"]


@pytest.mark.parametrize("victim", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_resume_passes_over_a_half_written_checkpoint(victim):
    flags = f"{TEXT} --max_steps=6 --save_steps=2"
    train(flags)
    finished = model_bytes("out")
    for file in filter(Path.is_file, Path("out").iterdir()):
        file.unlink()
    (cut := Path("out/checkpoint-6", victim)).write_bytes(cut.read_bytes()[:-30])
    with pytest.raises(SystemExit, match="holds checkpoints"):
        train(flags)
    with pytest.warns(UserWarning, match="checkpoint-6 is incomplete"):
        train(f"{flags} --resume_from_checkpoint")
    assert model_bytes("out") == finished
