"""Runs on molecules, genomes, treebanks and token ids, and what a run shows of its rows."""

import json
import random
import shutil
from pathlib import Path

import datasets
import pytest
from jobs import (  # noqa: F401
    TEXT,
    TINY,
    arguments,
    batches,
    model_bytes,
    prepared,
    train,
    workplace,
)
from support import ROOT, toy_text, toy_tokenizer, write_lines
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertTokenizer, PreTrainedTokenizerFast

from mlm_collator.pretrain import main
from mlm_collator.pretrain.arguments import parse
from mlm_collator.pretrain.setup.build import set_up
from mlm_collator.pretrain.setup.tokenizer import train as train_tokenizer
from mlm_collator.pretrain.setup.tokenizer import wrap

READS = ["".join(random.Random(n).choices("ACGT", k=60)) for n in range(100)]
MOLECULES = ["c1ccccc1", "C1CCCCC1", "CCO", "ClCCBr"]


def rows_of(flags):
    """The tokenizer, and the tokens of every row."""
    setup = set_up(parse(arguments(f"--line_by_line --max_seq_length=64 {flags}")), None)
    parts = setup.corpus.train, setup.corpus.validation
    rows = [row["input_ids"] for part in parts for row in part or ()]
    tokenizer = setup.collator.tokenizer
    return tokenizer, [tokenizer.convert_ids_to_tokens(row[1:-1]) for row in rows]


@pytest.mark.parametrize("name", ["a.fa", "a.txt"])
@pytest.mark.parametrize(
    ("flags", "k"), [("", 1), ("--streaming", 1), ("--tokenizer_type=6mer", 6)]
)
def test_sequences_get_bases_or_k_mers(name, flags, k):
    write_lines(Path(name), [f">r\n{read}" for read in READS] if name == "a.fa" else READS)
    _, rows = rows_of(f"--train_file {name} {flags}")
    assert sorted(rows) == sorted([r[at : at + k] for at in range(0, 60, k)] for r in READS)


def test_texts_of_one_token_each_are_told():
    write_lines(Path("a.txt"), READS)
    with pytest.warns(UserWarning, match="have one token each.*--tokenizer_type character"):
        rows_of("--train_file a.txt --tokenizer_type=wordpiece --prepare_only")


@pytest.mark.filterwarnings("ignore:Most texts of")
@pytest.mark.parametrize(
    "flags", ["m.smi", "m.csv", "m.smi --tokenizer_type=bpe", "text.txt m.smi"]
)
def test_molecules_keep_their_case_and_lose_their_names(flags):
    write_lines(Path("m.smi"), [f"{molecule} zz" for molecule in MOLECULES] * 25)
    write_lines(Path("m.csv"), ["smiles", *MOLECULES * 25])
    tokenizer, rows = rows_of(f"--train_file {flags}")
    assert tokenizer.encode("c1ccccc1") != tokenizer.encode("C1CCCCC1")
    assert "zz" not in tokenizer.get_vocab()
    assert " " in flags or (len(rows), rows[3]) == (100, ["Cl", "C", "C", "Br"])


def test_a_named_tokenizer_that_would_merge_molecules_is_told():
    write_lines(Path("m.smi"), ["CCO", "c1ccccc1"])
    wrap(train_tokenizer(MOLECULES, "smiles", 99), 64).save_pretrained("uncased")
    with pytest.warns(UserWarning, match="benzene.*--no_lowercase"):
        rows_of("--train_file m.smi --tokenizer_name=uncased")


@pytest.mark.filterwarnings("ignore:Most texts of")
def test_a_named_format_leaves_other_files_their_endings():
    write_lines(Path("a.csv"), ["old", "fox"])
    write_lines(Path("a.dat"), ["text", "red"])
    write_lines(Path("b.jsonl"), ['{"text": "owl"}'])
    assert rows_of("--train_file a.csv --format=text --prepare_only")[1] == [["old"], ["fox"]]
    assert rows_of("--train_file a.dat b.jsonl --format=csv --prepare_only")[1] == [
        ["red"],
        ["owl"],
    ]


def test_a_block_of_molecules_has_a_line_break_between_them():
    write_lines(Path("m.smi"), MOLECULES * 25)
    setup = set_up(parse(arguments("--train_file m.smi")), None)
    text = setup.collator.tokenizer.decode(setup.corpus.train[0]["input_ids"][1:-1])
    assert text == "c1ccccc1\nC1CCCCC1\nCCO\n"


def test_the_corpus_decides_what_a_capital_i_folds_to():
    write_lines(Path("a.txt"), ["İki kedi geldi", "bahçede iki kedi var", "Işık yandı", "bu ışık"])
    tokenizer, _ = rows_of("--train_file a.txt")
    assert tokenizer.tokenize("İki Işık") == ["iki", "ışık"]
    assert rows_of(TEXT)[0].tokenize("BIG") == ["big"]


@pytest.mark.parametrize("flags", ["", "--streaming"])
def test_a_tokenizer_that_wants_spaces_between_residues_gets_them(flags):
    Path("spaced").mkdir()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    write_lines(Path("spaced/vocab.txt"), [*special, *"ACDEFGHIKLMNPQRSTVWY"])
    BertTokenizer.from_pretrained("spaced", do_lower_case=False).save_pretrained("spaced")
    write_lines(Path("p.fasta"), [">p\nMKTAYIAKQR"] * 40)
    assert (
        rows_of(f"--train_file p.fasta --tokenizer_name=spaced {flags}")[1]
        == [[*"MKTAYIAKQR"]] * 40
    )


@pytest.fixture
def genes():
    """Token ids, and their tokenizer, which has no unknown token."""
    ids = {"<pad>": 0, "<mask>": 1} | {f"G{n}": n + 2 for n in range(200)}
    backend = Tokenizer(models.WordLevel(ids))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "mask_token": "<mask>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained("genes")
    rows = [[2 + (7 * n + at) % 200 for at in range(20)] for n in range(80)]
    return datasets.Dataset.from_dict({"input_ids": rows, "length": [20] * 80})


@pytest.mark.parametrize("flags", ["", "--streaming --packing"])
def test_token_ids_give_one_run_from_a_folder_or_a_file(genes, flags):
    genes.save_to_disk("saved")
    genes.to_parquet("a.parquet")
    genes.to_json("a.jsonl")
    for name in ("saved", "a.parquet", "a.jsonl"):
        train(f"--train_file {name} --tokenizer_name=genes {TINY} {flags}", f"from-{name}")
        assert model_bytes(f"from-{name}") == model_bytes("from-saved")


def test_a_tokenizer_with_no_unknown_token_takes_text_or_names_the_word(genes):
    write_lines(Path("a.txt"), ["G1 G2 G3"])
    flags = "--train_file a.txt --tokenizer_name=genes"
    assert prepared(flags).corpus.train[0]["input_ids"] == [3, 4, 5]
    write_lines(Path("a.txt"), ["G1 BRCA G3"])
    with pytest.raises(ValueError, match="lacks 'BRCA'"):
        prepared(flags)


@pytest.mark.parametrize("flags", ["", "--streaming"])
def test_the_opening_lines_show_the_first_row_and_what_is_cut_off(flags, capsys):
    sizes = [len(toy_tokenizer().tokenize(text)) for text in toy_text()]
    train(
        f"{TEXT} {TINY} --tokenizer_name=tokenizer --line_by_line --max_seq_length=8 --do_train "
        f"--validation_split_percentage=0 {flags}"
    )
    rows, first, tokens = capsys.readouterr().out.splitlines()[5:8]
    words = toy_text()[0].split()[:6]
    count = f"{sum(sizes) - 6 * 300:,} of {sum(sizes):,} tokens"
    assert rows.endswith(f"; {count} (33%) cut off, which --packing would keep")
    assert ("up to 8" if flags else "8.0") + " tokens a row" in rows
    assert first == f"first row [CLS] {' '.join(words)} [SEP]"
    assert tokens.strip() == " | ".join(["[CLS]", *words, "[SEP]"])


@pytest.mark.parametrize(("flags", "read"), [("", "300 "), ("--streaming", "a sample of ")])
def test_the_opening_lines_name_the_column(flags, read, capsys, monkeypatch):
    monkeypatch.setattr("mlm_collator.corpus.survey._TRAINING_SAMPLE", 1000)
    write_lines(Path("a.csv"), ["review,sentiment", *(f"{text},pos" for text in toy_text())])
    train(f"--train_file a.csv {TINY} --do_train {flags}")
    line = capsys.readouterr().out.splitlines()[1]
    assert line.startswith(f"read      {read}")
    assert line.endswith(" texts, from the column(s) 'review'")


def test_the_end_of_a_long_text_counts_as_cut_off_and_control_characters_are_escaped(capsys):
    write_lines(Path("a.fa"), [">a", "\x1b" + "ACGT" * 24_999 + "ACG"])
    train(f"--train_file a.fa {TINY} --line_by_line --do_train")
    printed = capsys.readouterr().out
    assert "about 99,978 of 100,000 tokens (100%) cut off" in printed
    assert "first row [CLS]\\x1bACGT" in printed
    assert "\x1b" not in printed


@pytest.mark.filterwarnings("ignore:The (corpus differs|checkpoint's format)")
def test_a_checkpoint_of_format_2_keeps_its_rows_if_told_that_its_files_are_text(batches):  # noqa: F811
    stored = ROOT / "tests" / "released" / "version_2"
    shutil.copy(stored / "a.txt", "a.fastq")
    shutil.copy(stored / "b.txt", "b.fastq")
    shutil.copytree(stored / "classic" / "checkpoint-4", "out/checkpoint-4")
    run = json.loads((stored / "classic" / "run.json").read_text())
    flags = run["flags"].removesuffix(" --recipe=classic")
    flags = flags.replace(".txt", ".fastq")
    command = f"{flags} --cache_dir=cache --output_dir=out --resume_from_checkpoint".split()
    with pytest.raises(SystemExit, match=r"no whole FASTQ record.*--format text"):
        main(command)
    with pytest.warns(UserWarning, match="--format is text"):
        main([*command, "--format=text"])
    assert [batch["input_ids"].tolist() for batch in batches] == run["batches"]
