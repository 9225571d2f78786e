"""`evaluate_task`: its heads, its report, and what may not influence it."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from support import (
    HUB_NAMES,
    corpus_lines,
    load_tokenizer,
    tiny_model,
    toy_text,
    toy_tokenizer,
    weights,
    write_lines,
)
from transformers import AutoConfig, AutoModel, T5Config, T5ForConditionalGeneration

from mlm_collator import evaluate_task
from mlm_collator.evaluation.tasks import evaluate
from mlm_collator.evaluation.tasks.examples import Example
from mlm_collator.evaluation.tasks.fine_tune import trainable_copy
from mlm_collator.evaluation.tasks.rows import Row, encode

TEXTS = list(dict.fromkeys(toy_text(600)))
ROWS = [{"text": text, "label": "fox" if "fox" in text else "none"} for text in TEXTS]
TAGGED = [{"tokens": text.split(), "tags": [word[-1] for word in text.split()]} for text in TEXTS]
quickly = partial(evaluate_task, steps=40, learning_rates=[1e-2], seeds=2, progress=False)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def jsonl(rows, name="train.jsonl"):
    return write_lines(Path(name), map(json.dumps, rows))


def pair(family="bert", **settings):
    return tiny_model(family, **settings), toy_tokenizer()


def blind_pair():
    model, tokenizer = pair()
    model.bert.encoder.layer[-1].output.register_forward_hook(lambda _, __, states: states * 0)
    return model, tokenizer


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "t5"])
@pytest.mark.parametrize("rows", [ROWS, TAGGED], ids=["labels", "tags"])
@pytest.mark.slow
def test_any_encoder_learns_an_easy_task_and_is_not_changed(family, rows, caplog):
    sizes = {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0.0,
    }
    torch.manual_seed(0)
    model = (
        T5ForConditionalGeneration(T5Config(vocab_size=100, **sizes))
        if family == "t5"
        else tiny_model(family)
    )
    before, generator = weights(model), torch.get_rng_state()
    report = quickly({"model": (model, toy_tokenizer())}, jsonl(rows), steps=100)
    assert report["model"].accuracy.value > 0.95
    assert weights(model).equal(before)
    assert torch.get_rng_state().equal(generator)
    assert "fast_model" not in caplog.text


def test_a_folder_gives_what_its_model_does_and_a_worse_model_loses():
    blind = blind_pair()
    for part in pair():
        part.save_pretrained("saved")
    report = quickly({"pair": pair(), "folder": "saved", "blind": blind}, jsonl(TAGGED), seeds=3)
    assert report["folder"].accuracy == report["pair"].accuracy
    assert [each.winner for each in report.differences.values()] == [None, "pair"]
    assert "no clear difference between pair and folder" in report.verdict
    assert "blind is worse than pair" in str(report)


def test_a_sentence_longer_than_the_model_has_every_word_tagged():
    tokenizer, words = toy_tokenizer(), tuple(" ".join(TEXTS[:3]).split())
    rows = encode([Example(words, words, has_tags=True)], tokenizer, 8)
    assert max(len(row.ids) for row in rows) == 8
    firsts = [row.ids[start] for row in rows for start in row.word_starts]
    assert firsts == [tokenizer(word)["input_ids"][1] for word in words]


@pytest.mark.parametrize("family", ["bert", "roberta", "esm"])
def test_an_encoder_with_only_the_tasks_embeddings_computes_the_same(family):
    encoder, ids = tiny_model(family).base_model.eval(), torch.tensor([[2, 50, 1, 97, 3, 0]])
    twin = trainable_copy(encoder, [Row(ids.numpy())])
    assert len(twin.get_input_embeddings().weight) == 6
    assert twin(ids)[0].equal(encoder(ids)[0])


def test_only_the_second_text_of_a_pair_may_tell_the_label():
    rows = [{"text": "the big bear", "text_pair": x["text"], "label": x["label"]} for x in ROWS]
    report = quickly({"model": pair()}, jsonl(rows), steps=60)
    assert (report.metric, report["model"].accuracy.value > 0.95) == ("accuracy", True)
    assert str(report).startswith("The task: one of 2 classes for each pair of texts")


def test_numbers_are_judged_by_their_rank_correlation():
    rows = [{"text": text, "label": 1e3 + len(text) / 4} for text in TEXTS]
    report = quickly({"model": pair()}, jsonl(rows), steps=100)
    assert (report.metric, report.baseline) == ("spearman", {"spearman": 0, "pearson": 0})
    assert min(report["model"].spearman.value, report["model"].pearson.value) > 0.8


def test_a_model_that_finds_no_entity_scores_0_and_the_results_can_be_kept():
    def tags(words):
        return ["B-FOX" if word.startswith("fox") else "O" for word in words]

    rows = [row | {"tags": tags(row["tokens"])} for row in TAGGED]
    report = quickly({"blind": blind_pair(), "model": pair()}, jsonl(rows), steps=100)
    assert (report["blind"].entity_f1.value, report["blind"].accuracy.value > 0.9) == (0, True)
    assert "model is better than blind: its entity F1 is higher" in report.verdict
    kept = json.loads(report.to_json())
    assert kept["models"]["model"]["entity_f1"]["seeds"] == [1, 1]
    assert kept["models"]["model"]["learning_rate"] == 1e-2
    assert kept["commonest_label"]["accuracy"] == report["blind"].accuracy.value
    assert (kept["metric"], kept["test_examples"]) == ("entity_f1", report.test_examples)


def test_one_seed_gives_no_interval_and_no_verdict():
    report = quickly({"a": pair(), "b": pair()}, jsonl(ROWS), seeds=1, steps=2)
    assert "inf" not in str(report) + report.to_json().lower()
    assert "without an interval" in report.verdict


def test_weights_that_are_not_finite_are_refused():
    model, tokenizer = pair()
    model.bert.encoder.layer[1].output.dense.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="broken has weights that are not finite"):
        quickly({"broken": (model, tokenizer)}, jsonl(ROWS))


def test_texts_that_differ_only_where_the_model_stops_reading_are_copies():
    opening = "the red fox " * 200
    train = [*ROWS, {"text": opening + "owl", "label": "fox"}]
    test = [{"text": opening + "bear", "label": "fox"}, {"text": "a fox", "label": "fox"}]
    with pytest.warns(UserWarning, match="1 of the 2 test texts have the token ids"):
        quickly({"model": pair()}, jsonl(train), jsonl(test, "test.jsonl"), steps=1)


def test_a_report_opens_with_what_it_read_and_what_was_cut_or_left_out():
    lines = [f"{row['text']},{row['label']}" for row in ROWS[:50]]
    long = ["the red fox " * 99 + ",fox", "the old owl " * 42 + ",none"]  # the second just fits
    path = write_lines(Path("a.csv"), ["review,animal", *lines, *long, ",fox", "Total,53"])
    test = jsonl([ROWS[0], *ROWS[50:60]], "test.jsonl")
    tokenizer = toy_tokenizer()
    model = tiny_model(max_position_embeddings=len(tokenizer.encode("the old owl " * 42)))
    with pytest.warns(UserWarning, match="in the training file too"):
        report = quickly({"model": (model, tokenizer)}, path, test, steps=1)
    foxes = sum(row["label"] == "fox" for row in ROWS[:50]) + 1
    assert str(report).splitlines()[:6] == [
        "The task: one of 2 classes for each text, judged by accuracy.",
        "Read a.csv: 52 examples, with texts in 'review' and labels in 'animal'; 1 row(s) with no "
        "text left out; 1 row(s) of totals left out.",
        "Read test.jsonl: 11 examples, with texts in 'text' and labels in 'label'.",
        f"The training file's commonest labels: 'none' {52 - foxes}, 'fox' {foxes}.",
        "1 of the 11 test texts are in the training file too, so they are left out of the test.",
        "For model, 1 training and 0 test texts are cut at 128 tokens.",
    ]
    assert json.loads(report.to_json())["read"] == str(report).splitlines()[1:6]


def test_an_error_says_how_to_pass_its_remedy_in_python():
    path = write_lines(Path("a.tsv"), ["label\ttext", 'a\t"So" it is', "b\tSo it is not"])
    with pytest.raises(ValueError, match=r"add: quotes=False$"):
        quickly({"model": pair()}, path)


def test_the_rate_is_chosen_on_the_training_file_alone(monkeypatch):
    tested, predict = [], evaluate.predict
    monkeypatch.setattr(
        evaluate, "predict", lambda m, rows: tested.append(len(rows)) or predict(m, rows)
    )
    swapped = [row | {"label": "none" if row["label"] == "fox" else "fox"} for row in ROWS[100:]]
    files = jsonl(ROWS[:100]), jsonl(swapped, "test.jsonl")
    report = quickly({"model": pair()}, *files, learning_rates=[1e-9, 1e-2])
    assert report["model"].learning_rate == 1e-2  # though the other would do better on the test
    assert tested == [20, 20, len(swapped), len(swapped)]


def test_a_text_in_both_files_is_not_tested_and_an_unseen_label_is_an_error():
    copy = ROWS[0] | {"text": f" {TEXTS[0].upper()}"}
    files = (
        jsonl(ROWS[:100]),
        jsonl([copy, *ROWS[100:109], {"text": "hi", "label": "new"}], "t.jsonl"),
    )
    with pytest.warns(UserWarning, match="1 of the 11 test texts|lacks: .'new'") as warned:
        report = quickly({"model": pair()}, *files)
    assert len(warned) == 2
    assert report.test_examples == 10
    assert report["model"].accuracy.value == pytest.approx(0.9)


@pytest.mark.slow
def test_googles_tiny_bert_tags_better_than_an_untrained_one():
    tokenizer, name = load_tokenizer("tiny-bert"), HUB_NAMES["tiny-bert"]
    untrained = AutoModel.from_config(AutoConfig.from_pretrained(name))
    file = write_lines(Path("pos.jsonl"), corpus_lines("pos_train.jsonl", 250))
    report = quickly(
        {"untrained": (untrained, tokenizer), "google": name},
        file,
        learning_rates=[3e-3],
        steps=30,
        seeds=3,
    )
    assert report.differences["google"].winner == "google"
