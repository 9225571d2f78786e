"""The tokenizer and the rows: prepared once, from every source, in the shares asked for."""

import os
import time
import warnings
from collections import Counter
from itertools import islice, permutations
from pathlib import Path

import datasets
import pytest
from jobs import TEXT, arguments, model_bytes, prepared, saved, train, workplace  # noqa: F401
from support import contents, tiny_model, toy_text, toy_tokenizer, write_lines

from mlm_collator.corpus import cache, prepare
from mlm_collator.corpus.chunking import RowFormat
from mlm_collator.pretrain import main
from mlm_collator.pretrain.setup import tokenizer

GREEK = [f"η αλεπού τρέχει στο δάσος {n}" for n in range(100)]
STREAM_OR_NOT = pytest.mark.parametrize("flags", ["", "--streaming"])


@pytest.fixture
def work(monkeypatch):
    """How often each slow thing is done."""
    done = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: done.update([name]) or original(*args))

    count(tokenizer, "train")
    count(RowFormat, "tokenize")
    count(RowFormat, "pack")
    count(cache, "_content")
    return done


@pytest.fixture
def a_minute_later(monkeypatch):
    """A file that was written just now is always read again."""
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + 60 * 10**9)


@pytest.mark.usefixtures("a_minute_later")
def test_preparing_ahead_leaves_a_run_nothing_to_prepare(work, capsys):
    main(arguments(f"{TEXT} --packing --prepare_only --bf16 --fsdp full_shard"))
    assert capsys.readouterr().out.startswith("Prepared 14")
    assert work.keys() == {"train", "tokenize", "pack", "_content"}
    assert not Path("out").exists()
    work.clear()
    train(f"{TEXT} --packing")
    train(f"{TEXT} --packing --learning_rate=1e-3 --model_type=roberta --seed=1", "second")
    assert work.pop("pack") == 2  # the few rows to score, in each run
    assert not work
    train(f"{TEXT} --packing --model_name_or_path=out", "adapted")
    assert work == {"_content": 1, "pack": 1}  # the content of the model
    train(f"{TEXT} --packing --overwrite_cache", "again")
    assert work.keys() == {"train", "tokenize", "pack", "_content"}


@pytest.mark.usefixtures("a_minute_later")
def test_an_edit_is_seen_even_if_it_keeps_the_size_and_the_time():
    before, path = prepared(TEXT).corpus.train[:], Path("text.txt")
    stat = path.stat()
    time.sleep(0.02)
    path.write_text(path.read_text().replace("fox", "owl"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepared(TEXT).corpus.train[:] != before


@pytest.mark.parametrize(
    "flags", ["--max_seq_length=20", "--line_by_line", "--packing", "--sample_by=document"]
)
def test_other_settings_get_rows_of_their_own(flags):
    write_lines(Path("text.txt"), toy_text(5000))
    first = prepared(TEXT).corpus.train[:]
    second = prepared(f"{TEXT} {flags} --preprocessing_num_workers=2").corpus.train[:]
    assert second != first
    alone = f"{TEXT} {flags} --cache_dir=empty --preprocessing_num_workers=1"
    assert second == prepared(alone).corpus.train[:]


def test_a_preparation_that_fails_leaves_nothing_to_mistake_for_rows(monkeypatch):
    write_lines(Path("text.txt"), toy_text(400))
    monkeypatch.setattr(prepare, "WINDOW", 100)
    with Path("text.txt").open("ab") as file:
        file.write(b"caf\xe9")
    with pytest.raises(ValueError, match="not UTF-8"):
        prepared(TEXT)
    assert not list(Path("cache").rglob("*.arrow"))


def test_nothing_is_written_in_a_tokenized_folder():
    datasets.Dataset.from_dict(dict(toy_tokenizer()(toy_text()))).save_to_disk("saved")
    before = contents(Path("saved")), Path("saved").stat().st_mtime_ns
    corpus = prepared("--train_file saved saved --packing --max_train_samples=50").corpus
    assert len(corpus.train) == 50
    assert (contents(Path("saved")), Path("saved").stat().st_mtime_ns) == before


@pytest.mark.parametrize("paths", ["corpus/a.txt corpus/b.txt", "corpus"])
@pytest.mark.parametrize("limit", ["", "--max_eval_samples=8"])
def test_every_file_gives_its_share_of_the_validation_rows(paths, limit):
    Path("corpus").mkdir()
    endings = [
        " ".join(words) for words in permutations(["red", "old", "big", "wet", "shy", "a"], 4)
    ]
    write_lines(Path("corpus/a.txt"), [f"the fox {ending}" for ending in endings[:300]])
    write_lines(Path("corpus/b.txt"), [f"the owl {ending}" for ending in endings[:100]])
    corpus = prepared(f"--train_file {paths} --line_by_line {limit}").corpus
    held_out = Counter(toy_tokenizer().decode(row[2]) for row in corpus.validation["input_ids"])
    expected = {"fox": 6, "owl": 2} if limit else {"fox": 15, "owl": 5}
    assert held_out == pytest.approx(expected, abs=1)
    assert len(corpus.train) == 380


@STREAM_OR_NOT
def test_a_small_source_after_a_large_one_is_learned_and_scored(flags, monkeypatch, capsys):
    monkeypatch.setattr(tokenizer, "SAMPLE_SIZE", 5000)
    write_lines(Path("greek.txt"), GREEK)
    results = train(f"{TEXT} greek.txt {flags}")
    assert "αλεπού" in saved("tokenizer")["model"]["vocab"]
    each = [
        (results[f"eval_{n}.txt_targets"], results[f"eval_{n}.txt_loss"]) for n in ("text", "greek")
    ]
    assert all(targets for targets, _ in each)
    assert sum(t * loss for t, loss in each) == pytest.approx(
        results["eval_targets"] * results["eval_loss"], 1e-5
    )
    assert "\n  greek.txt  " in capsys.readouterr().out


@STREAM_OR_NOT
def test_a_source_whose_tokens_are_mostly_unknown_is_refused(flags):
    write_lines(Path("greek.txt"), GREEK)
    with pytest.raises(ValueError, match=r"100% of the tokens in greek\.txt are unknown"):
        prepared(f"{TEXT} greek.txt {flags}")


def test_unknown_tokens_are_told_for_the_file_that_has_them():
    write_lines(Path("text.txt"), toy_text(3000))
    write_lines(Path("greek.txt"), GREEK)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in ("tokenized", "cached"):
            prepared("--train_file *.txt")
    told = [str(each.message) for each in caught if "unknown" in str(each.message)]
    assert len(told) == 2
    assert all(text.startswith("100% of the tokens") and "greek.txt" in text for text in told)


@STREAM_OR_NOT
@pytest.mark.parametrize(("weights", "share"), [("1 3", 0.75), ("0.9 0.1", 0.1), ("1 0", 0)])
def test_weights_set_each_sources_share_of_the_rows(flags, weights, share):
    write_lines(Path("a.txt"), [f"the fox{' runs' * (n % 20)}" for n in range(400)])
    Path("b").mkdir()
    write_lines(Path("b/c.txt"), [f"the owl{' sits' * n}" for n in range(20)])
    paths = "--train_file a.txt b --validation_file text.txt"
    corpus = prepared(f"{paths} --file_weights {weights} --line_by_line {flags}").corpus
    taken = [row["input_ids"] for row in islice(corpus.train, 4000)]
    owl = toy_tokenizer().convert_tokens_to_ids("owl")
    assert sum(row[2] == owl for row in taken) / len(taken) == pytest.approx(share, abs=0.02)
    assert corpus.counts[owl] / corpus.counts[taken[0][0]] == pytest.approx(share, abs=0.02)
    assert len(set(map(tuple, taken))) == (40 if share else 20)


def test_a_tiny_weight_for_a_large_source_costs_no_memory_and_the_run_resumes():
    write_lines(Path("a.txt"), [f"the fox{' runs' * (n % 20)}" for n in range(400)])
    write_lines(Path("b.txt"), [f"the owl{' sits' * (n % 20)}" for n in range(400)])
    tiny_model(vocab_size=len(toy_tokenizer())).save_pretrained("model")
    toy_tokenizer().save_pretrained("model")
    job = "--train_file a.txt b.txt text.txt --file_weights 1 3 1e-9 --line_by_line"
    job += " --model_name_or_path=model"
    corpus = prepared(job).corpus  # an epoch would have 10¹² rows
    owl = toy_tokenizer().convert_tokens_to_ids("owl")
    taken = [row["input_ids"] for row in islice(corpus.train, 2000)]
    assert sum(row[2] == owl for row in taken) / 2000 == pytest.approx(0.75, abs=0.03)
    assert corpus.counts[owl] / corpus.counts[taken[0][0]] == pytest.approx(0.75)
    with pytest.raises(ValueError, match="--max_steps"):
        prepared(f"{job} --max_steps=-1")
    train(f"{job} --packing --save_steps=2")
    train(f"{job} --packing --save_steps=2 --resume_from_checkpoint out/checkpoint-2", "on")
    assert model_bytes("on") == model_bytes()


def test_a_fasta_file_trains_on_its_sequences():
    records = [f">P{n}\n{'MKTAYIAKQR' * 6}\n{'QISFVK' * 5}" for n in range(30)]
    write_lines(Path("a.fasta"), records)
    epoch = "--num_train_epochs=1 --max_steps=-1 --per_device_train_batch_size=1"
    train(f"--train_file a.fasta --validation_file a.fasta --line_by_line {epoch}")
    assert saved("trainer_state")["global_step"] == 30
    assert ">" not in saved("tokenizer")["model"]["vocab"]
