"""`audit`, `compare` and `score` read a whole file, and say what they read."""

import json
import re
from pathlib import Path

import pytest
from support import tiny_model, toy_text, toy_tokenizer, write_lines

from mlm_collator.cli.main import main

FOX, OWL = "the red fox runs from a red fox.", "the old owl sits by a old owl."


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = toy_tokenizer()
    for animal in ("fox", "owl"):  # a model that always guesses it
        model = tiny_model(vocab_size=len(tokenizer))
        model.get_output_embeddings().bias.data[tokenizer.convert_tokens_to_ids(animal)] = 5
        model.save_pretrained(animal)
        tokenizer.save_pretrained(animal)


def test_compare_judges_by_the_whole_file_and_counts_what_it_cuts(capsys):
    def distinct(text, count):
        return [f"{text} {other}" for other in toy_text(count)]

    lines = [*distinct(FOX, 1000), *distinct(OWL, 2000), *[OWL * 20] * 7]
    write_lines(Path("a.txt"), lines)
    main(["compare", "fox", "owl", "a.txt", "--seeds=1", "--batch_size=512"])
    printed = capsys.readouterr().out
    assert printed.startswith("Read 3,007 texts of a.txt.\n3,007 examples, 7 cut at 128 tokens, ")
    assert "owl is better than fox" in printed


def test_audit_reads_all_unless_a_limit_draws_from_all(capsys):
    write_lines(Path("a.csv"), ["id,tweet", *[f"1,{FOX}"] * 10_000, *[f"2,{OWL * 9}"] * 100, "3,"])
    main(["audit", "fox", "a.csv", "--max_length=32"])
    assert capsys.readouterr().out.splitlines()[:2] == [
        "Read 10,100 texts of a.csv, from the column(s) 'tweet'. 1 more row(s) have no text.",
        "10,100 examples, 100 cut at 32 tokens",
    ]
    main(["audit", "fox", "a.csv", "--max_length=32", "--lines=2000"])
    printed = capsys.readouterr().out
    assert printed.startswith("Read 2,000 texts, drawn at random from all 10,100, of a.csv")
    assert 10 < int(re.search(r"(\d+) cut at 32", printed)[1]) < 30


@pytest.mark.parametrize(
    ("name", "lines", "flags"),
    [
        ("a.csv", ["id,text", f"1,{FOX}", "2,", "", f"3,{OWL}"], []),
        ("a.csv", ["text", FOX, '""', OWL], []),
        ("a.csv", ["text", FOX, "", OWL], []),
        ("a.csv", ["before,text", f"a,{FOX}", ",", f"a,{OWL}"], ["--context_column=before"]),
        ("a.jsonl", map(json.dumps, [{"text": FOX}, {"id": 2}, {"text": OWL}]), []),
        ("a.jsonl", [json.dumps({"text": text}) for text in (FOX, None, OWL)], []),
        ("a.txt", [FOX, " ", OWL], []),
    ],
)
def test_score_gives_one_result_for_each_row(name, lines, flags, capsys):
    write_lines(Path(name), lines)
    main(["score", "fox", name, *flags])
    printed = capsys.readouterr()
    values, texts = zip(*(line.split("\t") for line in printed.out.splitlines()), strict=True)
    assert (texts, values[1]) == ((FOX, "", OWL), "")
    assert re.search(rf"Read 2 texts of {name}.* 1 more row", printed.err)
    main(["score", "fox", name, "--json", *flags])
    first, blank, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert blank["log_likelihood"] is None
    assert first["log_likelihood"] > last["log_likelihood"]
