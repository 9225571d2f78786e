"""train.py's jobs, run in this process on a toy corpus."""

# ruff: noqa: F811

import json
import math
import re
from contextlib import redirect_stdout
from itertools import permutations
from pathlib import Path

import datasets
import pytest
import torch
from jobs import TEXT, batches, model_bytes, prepared, saved, train, workplace  # noqa: F401
from safetensors.torch import load_file
from support import (
    HUB_NAMES,
    contents,
    load_tokenizer,
    tiny_model,
    toy_text,
    toy_tokenizer,
    write_lines,
)
from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

from mlm_collator import MLMCollator
from mlm_collator.corpus import builtin
from mlm_collator.pretrain import main
from mlm_collator.pretrain.arguments import parse


@pytest.mark.draws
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
    tokenizer = toy_tokenizer()
    rows = list(prepared(f"{TEXT} --validation_split_percentage=0").corpus.train["input_ids"])
    assert {(row[0], row[-1]) for row in rows} == {(tokenizer.cls_token_id, tokenizer.sep_token_id)}
    assert {len(row) for row in rows[:-1]} == {24}
    text = tokenizer(" ".join(toy_text()), add_special_tokens=False, verbose=False)["input_ids"]
    assert [token for row in rows for token in row[1:-1]] == text


def test_run_mlms_flags_keep_their_meaning():
    lines = [
        f"{' '.join(words)} and more"
        for words in permutations(["red", "fox", "old", "owl", "big", "bear"], 4)
    ][:300]
    write_lines(Path("text.txt"), lines)
    setup = prepared(f"{TEXT} --line_by_line --max_seq_length=6 --validation_split_percentage=0")
    expected = toy_tokenizer()(lines, truncation=True, max_length=6)["input_ids"]
    assert list(setup.corpus.train["input_ids"]) == expected
    setup = prepared(f"{TEXT} --line_by_line --max_seq_length=50 --validation_split_percentage=10")
    assert len(setup.corpus.validation) == pytest.approx(30, abs=8)
    limits = "--max_train_samples=7 --max_eval_samples=3 --preprocessing_num_workers=2"
    padded = "--line_by_line --pad_to_max_length --max_seq_length=50"
    setup = prepared(f"{TEXT} --validation_file text.txt {padded} {limits}")
    assert (len(setup.corpus.train), len(setup.corpus.validation)) == (7, 3)
    assert setup.collator(setup.corpus.train[:2])["input_ids"].shape == (2, 50)


def test_the_same_text_gives_the_same_run_from_any_source():
    text = datasets.Dataset.from_dict({"TEXT": [None, *toy_text(), ""]})
    Path("parts").mkdir()
    text.select(range(100)).to_csv("parts/1.CSV", lineterminator="\r\n", encoding="utf-8-sig")
    text.select(range(100, 302)).to_json("parts/2.jsonl.gz", compression="gzip")
    text.to_parquet("hub-like/train.parquet")
    datasets.DatasetDict(train=text).save_to_disk("saved")
    before = contents(Path("saved"))
    sources = [TEXT, "--train_file parts", "--train_file parts/[12].*"]
    sources += ["--train_file saved", "--dataset_name saved", "--dataset_name hub-like"]
    for number, source in enumerate(sources):
        train(f"{source} --tokenizer_name=tokenizer", f"out{number}")
        assert model_bytes(f"out{number}") == model_bytes("out0"), source
    assert contents(Path("saved")) == before


@pytest.mark.parametrize("flags", ["", "--packing", "--streaming", "--streaming --packing"])
def test_tokenized_folders_train_as_they_are(flags):
    rows = datasets.Dataset.from_dict(dict(toy_tokenizer()(toy_text())))
    datasets.DatasetDict(train=rows, validation=rows.select(range(20))).save_to_disk("saved")
    results = train(f"--train_file saved --tokenizer_name=tokenizer {flags}")
    expected = MLMCollator(toy_tokenizer()).fixed()(rows[:20])["labels"]
    assert results["eval_targets"] == (expected != -100).sum()


def train_from_scratch(flags):
    """Thirty steps, after which an untrained model would be no better than the baseline."""
    results = train(f"{TEXT} --max_steps=30 --validation_file=text.txt {flags}")
    assert results["eval_loss"] < results["baseline_loss"] - 0.05
    assert len(pipeline("fill-mask", "out", device="cpu")("the red [MASK] runs")) == 5
    return results


def logged(key):
    return {e["step"]: e[key] for e in saved("trainer_state")["log_history"] if key in e}


def is_packed(batch):
    return (batch["input_ids"] == toy_tokenizer().cls_token_id).sum() > len(batch["input_ids"])


def test_bytes_whole_words_and_labels_padded_with_the_pad_id(batches):
    train_from_scratch("--tokenizer_type=bpe --vocab_size=280 --whole_word_mask --label_pad=pad")
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert (saved("tokenizer")["model"]["type"], len(tokenizer)) == ("BPE", 280)
    assert saved("mlm_collator")["options"]["unit"] == "word"
    assert {int(batch["labels"].min()) for batch in batches} == {tokenizer.pad_token_id}


def test_a_word_tokenizer_and_packed_spans(batches):
    train_from_scratch("--tokenizer_type=word --unit=span --min_span_length=2 --packing")
    assert saved("tokenizer")["model"]["type"] == "WordLevel"
    assert all(map(is_packed, batches))
    targets = torch.cat([batch["labels"].flatten() != -100 for batch in batches])
    assert (targets[1:] & targets[:-1]).sum() > 0.3 * targets.sum()  # 0.15 for single tokens


def test_a_size_a_warm_up_a_falling_rate_and_spared_tokens(batches):
    fox, owl = toy_tokenizer().convert_tokens_to_ids(["fox", "owl"])
    masking = f"--rate_schedule 0:0.4 1:0.1 --no_mask_tokens {fox} {owl} --strategy=labml"
    train_from_scratch(f"--tokenizer_name=tokenizer --model_size=mini --warmup_ratio=0.5 {masking}")
    assert (saved("config")["num_hidden_layers"], saved("config")["hidden_size"]) == (4, 256)
    assert saved("mlm_collator")["options"]["strategy"] == "labml"
    rates = logged("learning_rate")
    assert max(rates, key=rates.get) == 16
    labels = torch.stack([batch["labels"] for batch in batches if len(batch["labels"]) == 8])
    assert (labels[:5] != -100).sum() > 2 * (labels[-5:] != -100).sum()
    assert not {fox, owl} & set(labels.unique().tolist())


def test_roberta_packed_and_evaluated_along_the_way(batches):
    train_from_scratch("--model_type=roberta --packing --eval_strategy=steps --eval_steps=10")
    assert saved("config")["architectures"] == ["RobertaForMaskedLM"]
    assert all(map(is_packed, batches))
    assert list(logged("eval_loss")) == [10, 20, 30]


def test_modernbert_with_accumulation_and_smoothing(batches):
    flags = "--model_type=modernbert --gradient_accumulation_steps=2 --label_smoothing_factor=0.9"
    results = train(f"{TEXT} --max_steps=20 {flags}")
    assert saved("config")["architectures"] == ["ModernBertForMaskedLM"]
    assert len(batches) == 15 * 2 + 4 * 2  # an epoch's last step has one batch
    losses, uniform = list(logged("loss").values()), math.log(saved("config")["vocab_size"])
    assert 0.95 * uniform < losses[-1] < losses[0]
    assert results["eval_targets"] > 0


def test_no_fast_model_computes_every_logit_for_the_same_result(monkeypatch):
    def seen(flags, out):
        rows, linear = [], torch.nn.functional.linear

        def noting(states, weight, bias=None):
            rows.extend([states.shape[:-1]] * (len(weight) == len(toy_tokenizer())))
            return linear(states, weight, bias)

        with monkeypatch.context() as patch:  # a hook would turn the savings off
            patch.setattr(torch.nn.functional, "linear", noting)
            return train(f"{TEXT} --bf16=false {flags}", out)["eval_loss"], rows.count((8, 24))

    (fast, whole_batches), plain = seen("", "out"), seen("--no_fast_model", "plain")
    assert whole_batches == 0
    assert plain == (pytest.approx(fast, 1e-4), 3)


def test_a_named_configuration_with_overrides():
    tiny_model(hidden_size=64).config.save_pretrained("config")
    train_from_scratch("--config_name=config --config_overrides=hidden_act=relu")
    assert (saved("config")["hidden_size"], saved("config")["hidden_act"]) == (64, "relu")


def test_bfloat16_weights_an_opening_evaluation_and_counted_tokens(batches):
    flags = "--eval_on_start --include_num_input_tokens_seen=non_padding --dtype=bfloat16"
    train_from_scratch(flags)
    assert {w.dtype for w in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    assert list(logged("eval_loss")) == [0, 30]
    tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
    assert saved("trainer_state")["num_input_tokens_seen"] == tokens


def test_a_stream_through_a_worker(tmp_path):
    train_from_scratch("--streaming --dataloader_num_workers=1")
    assert not list(tmp_path.rglob("*.arrow"))


def test_a_stream_cut_short_repeats_its_rows(batches):
    train(f"{TEXT} --streaming --line_by_line --max_train_samples=16 --max_steps=8")
    rows = [b["input_ids"].where(b["labels"] == -100, b["labels"]).tolist() for b in batches]
    epochs = [sorted(rows[at] + rows[at + 1]) for at in range(0, 8, 2)]
    assert epochs == [epochs[0]] * 4
    assert len(set(map(tuple, epochs[0]))) > 12


def test_a_schedule_that_is_stable_and_then_decays():
    train(f"{TEXT} --max_steps=20 --lr_scheduler_type=warmup_stable_decay --learning_rate=2e-3")
    rates = list(logged("learning_rate").values())
    assert rates[1:19] == [2e-3] * 18
    assert rates[19] == pytest.approx(1e-3)


def test_esm_learns_an_added_residue():
    tokenizer = AutoTokenizer.from_pretrained(load_tokenizer("esm").name_or_path)
    tiny_model("esm", vocab_size=len(tokenizer), pad_token_id=1, mask_token_id=32).save_pretrained(
        "esm"
    )
    tokenizer.save_pretrained("esm")
    tokenizer.add_tokens(["J"])
    tokenizer.save_pretrained("extended")
    write_lines(Path("protein.txt"), ["MKJTAYJAKQRJ"] * 100)
    flags = "--train_file protein.txt --model_name_or_path=esm --tokenizer_name=extended"
    train(f"{flags} --line_by_line --learning_rate=1e-2")
    bias = AutoModelForMaskedLM.from_pretrained("out").lm_head.bias
    assert len(bias) == 34
    assert bias[33] != 0


def test_the_saved_tokenizer_truncates_nothing_and_names_a_class_that_any_version_has():
    train(f"{TEXT} --line_by_line --max_seq_length=8")
    for folder in ("out", "out/checkpoint-3"):
        assert saved("tokenizer", folder)["truncation"] is None
        assert saved("tokenizer_config", folder)["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_it_opens_with_what_it_will_do_and_labels_every_bar(capsys):
    train(f"{TEXT} --tokenizer_name=tokenizer --optim=adamw_torch --bf16=false")
    corpus = prepared(TEXT).corpus
    tokens = sum(map(len, corpus.train["input_ids"]))
    parameters = AutoModelForMaskedLM.from_pretrained("out").num_parameters()
    rows, held_out = len(corpus.train), len(corpus.validation)
    assert capsys.readouterr().out.splitlines()[:5] == [
        f"model     bert, {parameters:,} parameters",
        "read      300 texts",
        f"data      {rows} rows, {tokens:,} tokens; {held_out} rows to evaluate on",
        "training  3 steps of 8 rows, learning rate 0.002",
        "device    CPU, 1 thread(s), float32",
    ]
    train(f"{TEXT} --model_name_or_path=out --line_by_line --disable_tqdm=false", "adapted")
    labels = {line.split(":")[0] for line in re.split(r"[\r\n]|\x1b\[A", capsys.readouterr().err)}
    assert set(map(str.strip, labels)) == {
        "",
        "Loading out ...",
        "Tokenizing text.txt",
        "Training",
        "Evaluating",
    }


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
    write_lines(Path("greek.txt"), [f"η αλεπού τρέχει στο δάσος {n}" for n in range(200)])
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


def test_help_is_short_and_help_all_has_every_flag_with_its_default(capsys):
    texts = []
    for flag in ("--help", "--help_all", "--version"):
        with pytest.raises(SystemExit):
            main([flag])
        texts.append(capsys.readouterr().out)
    short, whole, version = texts
    assert len(short.splitlines()) < 100
    assert short.count("\n  --") == short.count("Default:") > 20
    assert all(flag in whole for flag in ("--span_p", "--adam_epsilon", "--streaming"))
    assert "The opposite of --fast_model." in " ".join(whole.split())
    assert " ".join(whole.split()).count("Compute nothing at padding") == 1
    assert version.startswith("mlm_collator 0.")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train_file nothing.txt", "nothing.txt does not exist"),
        ("--train_file blank.txt", "no text in blank.txt"),
        ("--train_file text.txt latin.txt", "latin.txt is not UTF-8.*--encoding"),
        ("--train_file short.txt --eval_strategy=epoch", "too few distinct texts"),
        (f"{TEXT} --validation_file text.txt short.txt", "none is left to train on"),
        (f"{TEXT} --report_to=swanlab", "--report_to swanlab is not installed"),
        (f"{TEXT} --optim=adamw_bnb_8bit", "needs a package.*bitsandbytes"),
        (f"{TEXT} --tokenizer_type=kmer", "1mer to 12mer, got 'kmer'"),
        (f"{TEXT} --encoding=klingon", "--encoding klingon is unknown"),
        (f"{TEXT} --mlm_probability=15", "from 0 to 1"),
        (f"{TEXT} --max_seq_lenght=3", "is unrecognized. Use --max_seq_length"),
        (f"{TEXT} --streaming --max_steps=-1", "Add --max_steps"),
        (f"{TEXT} --tokenizer_name=tokenizer --no_lowercase", "--lowercase has no effect"),
        (f"{TEXT} --config_overrides=relu", "name=value"),
        (f"{TEXT} --max_train_samples=7 --dataloader_drop_last", "7 training rows fill no batch"),
        (f"{TEXT} --dtype=bfloat16 --fp16", "cannot train weights in bfloat16. Drop --dtype"),
        (f"{TEXT} --dtype=float16", "float16 turn to NaN.*--fp16"),
        (f"{TEXT} --model_type=funnel", "funnel cannot be sized.*--config_name"),
        (f"{TEXT} --model_type=gpt2", "gpt2 is unknown as a masked language model"),
        (f"{TEXT} --model_type=xmod", "xmod model does not run"),
        (f"{TEXT} --lr_scheduler_type=cosine_with_min_lr", "min_lr.*--lr_scheduler_kwargs"),
        (f"{TEXT} --file_weights 1 2", "2 number.* for 1 --train_file"),
        (f"{TEXT} --file_weights -1", "at least 0"),
        (f"{TEXT} blank.txt --file_weights 1 1", "blank.txt has a weight but no training rows"),
        (f"{TEXT} --do_eval", "nothing to train or evaluate"),
        (
            f"{TEXT} --model_name_or_path=model --max_seq_length=131",
            "beyond the model's 130 positions",
        ),
        (f"{TEXT} --model_name_or_path=model --tokenizer_name=other", "does not fit model"),
        (f"{TEXT} --collator_name_or_path=other --tokenizer_name=tokenizer", "another tokenizer"),
        (f"{TEXT} --resume_from_checkpoint", "no complete checkpoint"),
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
