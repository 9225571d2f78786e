"""Scored text is new to the model, however a copy of it was written, and the record is true."""

# ruff: noqa: F811

import json
import random
import sys
from pathlib import Path

import datasets
import pytest
import torch
from jobs import TEXT, TINY, arguments, batches, saved, train, workplace  # noqa: F401
from support import HUB_NAMES, environment, load_tokenizer, run, toy_text, write_lines
from transformers import AutoTokenizer

from mlm_collator import MLMTrainer
from mlm_collator.corpus.readers.reading import Reading
from mlm_collator.corpus.sources import from_paths
from mlm_collator.models.adapt import terms
from mlm_collator.pretrain.arguments import parse
from mlm_collator.pretrain.checkpoints.record import Record
from mlm_collator.pretrain.setup.build import set_up
from mlm_collator.pretrain.setup.tokenizer import train as train_tokenizer
from mlm_collator.pretrain.setup.tokenizer import wrap

WORDS = [f"w{number}" for number in range(300)]
TOKENIZER = wrap(train_tokenizer(WORDS, "word", 1000), 128)
JOB = f"--tokenizer_name=words {TINY} --max_seq_length=64"


def paragraphs(count, length=60, seed=0):
    choose = random.Random(seed).choices
    return [" ".join(choose(WORDS, k=length)) for _ in range(count)]


@pytest.fixture(autouse=True)
def words(workplace):
    TOKENIZER.save_pretrained("words")


def ten_grams(rows):
    rows = [[int(each) for each in row["input_ids"]] for row in rows]
    return {tuple(row[at : at + 10]) for row in rows for at in range(1, len(row) - 10)}


def corpus_of(flags):
    return set_up(parse(arguments(flags)), None).corpus


def share_trained_on(corpus):
    scored = ten_grams(corpus.validation)
    return len(scored & ten_grams(corpus.train)) / len(scored)


@pytest.mark.parametrize("layout", ["", "--line_by_line", "--packing", "--streaming"])
@pytest.mark.parametrize(
    ("length", "rewrite"), [(14, str.upper), (60, lambda text: text.replace(" ", "  "))]
)
def test_a_paragraph_inside_a_training_document_is_not_scored(layout, length, rewrite):
    texts, fresh = paragraphs(160, length), paragraphs(40, length, seed=1)
    articles = ["\n".join(texts[at : at + 4]) for at in range(0, 160, 4)]
    write_lines(Path("a.jsonl"), [json.dumps({"text": article}) for article in articles])
    write_lines(Path("valid.txt"), [*map(rewrite, texts[::-4]), *fresh])
    rows = "--max_seq_length=256" if "line" in layout else ""
    corpus = corpus_of(f"{JOB} --train_file a.jsonl --validation_file valid.txt {layout} {rows}")
    assert share_trained_on(corpus) == 0
    assert corpus.scored.left_out.repeated == 40
    assert len(ten_grams(corpus.validation)) > 30 * (length - 10)


def test_a_stream_skips_what_repeats_the_scored_rows_beyond_its_sample(monkeypatch):
    monkeypatch.setattr("mlm_collator.corpus.survey._TRAINING_SAMPLE", 2**18)
    texts = paragraphs(6000)
    write_lines(Path("text.txt"), texts)
    write_lines(Path("valid.txt"), [text.upper() for text in texts[::100]])
    corpus = corpus_of(f"{JOB} {TEXT} --validation_file valid.txt --streaming --line_by_line")
    assert len(corpus.validation) > 20
    assert share_trained_on(corpus) == 0
    assert len(list(corpus.train)) == 6000 - len(corpus.validation)


def test_token_ids_are_compared_with_token_ids_in_any_layout():
    texts = paragraphs(40)
    joined = [" ".join(texts[at : at + 2]) for at in range(0, 40, 2)]
    sides = {"train": joined, "validation": texts[:10] + paragraphs(10, seed=1)}
    tokenized = {k: datasets.Dataset.from_dict(dict(TOKENIZER(v))) for k, v in sides.items()}
    datasets.DatasetDict(tokenized).save_to_disk("saved")
    corpus = corpus_of(f"{JOB} --train_file saved --max_seq_length=128")
    assert (corpus.scored.left_out.repeated, len(corpus.validation)) == (10, 10)


def test_with_too_few_new_rows_the_run_has_no_score_and_cannot_stop_early(capsys):
    texts = paragraphs(200)
    write_lines(Path("text.txt"), texts)
    articles = (" ".join(texts[at : at + 4]) for at in range(0, 200, 4))
    write_lines(Path("a.jsonl"), [json.dumps({"text": article}) for article in articles])
    write_lines(Path("valid.txt"), map(str.upper, texts[:30]))
    job = f"{JOB} --train_file text.txt a.jsonl"
    assert "eval_loss" not in train(job)
    assert "no held-out score" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Too few held-out rows are new"):
        train(f"{job} --validation_file valid.txt --early_stopping_patience=1", "other")


@pytest.mark.parametrize("first", ["", "--streaming"])
@pytest.mark.parametrize("second", ["", "--streaming"])
def test_a_model_of_ours_keeps_what_it_held_out_when_its_corpus_grows(first, second):
    write_lines(Path("text.txt"), paragraphs(400))
    trained = ten_grams(corpus_of(f"{JOB} {TEXT} --line_by_line {first}").train)
    train(f"{JOB} {TEXT} --line_by_line --save_strategy=no {first}")
    write_lines(Path("text.txt"), paragraphs(40, seed=1) + paragraphs(400))
    further = f"{TEXT} --model_name_or_path=out --max_seq_length=64 --line_by_line {second}"
    scored = ten_grams(corpus_of(further).validation)
    assert len(scored) > 500
    assert not scored & trained


def test_text_that_a_model_of_ours_was_trained_on_gets_no_score_and_other_text_does():
    write_lines(Path("text.txt"), paragraphs(400))
    write_lines(Path("other.txt"), paragraphs(400, seed=1))
    write_lines(Path("valid.txt"), paragraphs(20, seed=2))
    train(f"{JOB} {TEXT} --validation_file valid.txt")
    further = "--model_name_or_path=out --max_seq_length=64 --train_file"
    assert corpus_of(f"{further} text.txt").validation is None
    assert len(corpus_of(f"{further} other.txt").validation) == 20


def test_the_card_and_the_tokenizer_tell_what_each_part_of_a_run_did():
    train(f"{TEXT} {TINY} --model_type=modernbert --max_steps=4")
    assert AutoTokenizer.from_pretrained("out").model_max_length == 24
    longer = "--max_seq_length=48 --per_device_train_batch_size=2"
    with pytest.warns(UserWarning, match="used from here on"):
        train(f"{TEXT} {longer} --max_steps=6 --resume_from_checkpoint out/checkpoint-4", "resumed")
    card = Path("resumed/README.md").read_text()
    assert "steps 1 to 4: 8 rows a step of up to 24 tokens" in card
    assert "steps 5 to 6: 2 rows a step of up to 48 tokens" in card
    train(f"{TEXT} {longer} --model_name_or_path=out", "further")
    for folder in ("resumed", "further"):
        assert AutoTokenizer.from_pretrained(folder).model_max_length == 48


def test_the_record_has_the_batch_size_that_a_search_settled_on(monkeypatch, capsys):
    step = MLMTrainer.training_step

    def within_memory(trainer, model, inputs, *rest):
        if len(inputs["input_ids"]) > 5:
            raise RuntimeError("CUDA out of memory.")
        return step(trainer, model, inputs, *rest)

    monkeypatch.setattr(MLMTrainer, "training_step", within_memory)
    train(f"{TEXT} {TINY} --auto_find_batch_size")
    (phase,) = Record.read(Path("out")).phases
    assert phase["rows"] in (4, 5)
    assert f"3 steps of {phase['rows']} rows" in capsys.readouterr().out
    assert f"steps 1 to 3: {phase['rows']} rows a step" in Path("out/README.md").read_text()


def test_an_esm_from_scratch_starts_at_the_frequencies():
    setup = set_up(parse(arguments(f"{TEXT} {TINY} --model_type=esm")), None)
    torch.testing.assert_close(setup.model.lm_head.bias.detach(), setup.log_frequencies.float())


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_korean_term_gets_its_token_where_it_opens_a_word_and_a_miss_is_told():
    load_tokenizer("xlm-r")
    tokenizer, term = AutoTokenizer.from_pretrained(HUB_NAMES["xlm-r"]), "기상관측소"
    lines = [f"{term}는 산에 있다", f"우리는 {term}에 갔다", f"서울{term} 앞"]
    known, sources = (
        len(tokenizer),
        from_paths([write_lines(Path("a.txt"), lines)], Reading()).train,
    )
    terms.add_tokens(tokenizer, [term])
    assert all(max(tokenizer.encode(line)) >= known for line in lines)
    terms.check_use(tokenizer, known, [term], sources)

    tokenizer = AutoTokenizer.from_pretrained("words")
    terms.add_tokens(tokenizer, ["red fox", "fox runs"])  # which overlap
    sources = from_paths([write_lines(Path("a.txt"), toy_text())], Reading()).train
    with pytest.warns(UserWarning, match="1 added term.* still splits 'fox runs'"):
        terms.check_use(tokenizer, len(TOKENIZER), ["red fox", "fox runs"], sources)


@pytest.mark.parametrize(
    ("variables", "spins"),
    [({}, "2000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")],
)
def test_threads_spin_briefly_only_in_a_run_and_only_if_the_user_has_not_chosen(variables, spins):
    script = """
import os, sys
import mlm_collator.pretrain as pretrain
print("GOMP_SPINCOUNT" in os.environ)

class Stop:
    def find_spec(self, name, *_):
        if name == "torch":
            print(os.environ.get("GOMP_SPINCOUNT"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Stop())
pretrain.main([])
"""
    inherited = {k: v for k, v in environment().items() if k != "GOMP_SPINCOUNT"}
    printed = run([sys.executable, "-c", script], env=inherited | variables).stdout
    assert printed.split() == [str("GOMP_SPINCOUNT" in variables), spins]
