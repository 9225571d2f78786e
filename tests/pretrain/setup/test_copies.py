"""One rule tells copies from new text: in any corpus, for any run, and for a model's past too."""

import shutil
from functools import partial
from pathlib import Path

import corpora
import numpy as np
import pytest
from corpora import queries
from jobs import TINY, arguments, finish, train, workplace  # noqa: F401
from support import HUB_NAMES, ROOT, corpus_lines, load_tokenizer, toy_text, write_lines

from mlm_collator.corpus import prepare
from mlm_collator.pretrain.arguments import parse
from mlm_collator.pretrain.setup.build import set_up

BERT, LETTERS = f"--tokenizer_name={HUB_NAMES['bert']}", "--tokenizer_type=character"
ROWS = "--line_by_line --max_seq_length=128"
NEW = f"{TINY} {ROWS} --vocab_size=2000 --save_strategy=no"
FURTHER = f"--model_name_or_path=out {ROWS}"

# Each corpus, its tokenizer, and the most of its held-out texts that may be taken for copies. With
# none, the run must have no score.
CORPORA = {
    "Wikipedia": (partial(corpora.wikipedia, 2000), BERT, 0.05),
    "Wikipedia, by its letters": (partial(corpora.wikipedia, 1000), LETTERS, 0.1),
    "Arabic, in English tokens": (partial(corpus_lines, "ar_valid.txt", 1000), BERT, 0.1),
    "proteins": (corpora.proteins, LETTERS, 0.1),
    "random DNA": (corpora.dna, LETTERS, 0),
    "banking queries": (lambda: queries()[:4000], BERT, 0.2),
    "short molecules": (corpora.molecules, "--tokenizer_type=smiles", 0.35),
    "a server's log": (corpora.server_log, BERT, 0.2),
    "queries with one footer": (corpora.with_footer, BERT, 0.2),
    "templated reports": (corpora.reports, BERT, 0.2),
    "product titles": (corpora.product_titles, BERT, 0.25),
    "queries retweeted twice": (partial(corpora.retweets, 2), BERT, None),
    "queries retweeted 3 times": (partial(corpora.retweets, 3), BERT, None),
    "queries retweeted 10 times": (partial(corpora.retweets, 10), BERT, None),
}


def corpus_of(flags):
    load_tokenizer("bert")
    return set_up(parse(arguments(flags, "other")), None).corpus


def file(name, lines):
    return write_lines(Path(name), lines)


@pytest.mark.parametrize("name", CORPORA)
@pytest.mark.parametrize("how", ["", "--streaming"])
def test_new_text_keeps_its_score_and_copies_lose_theirs(name, how):
    texts, tokenizer, most = CORPORA[name]
    path = file("a.txt", texts())
    corpus = corpus_of(f"--train_file {path} {tokenizer} {TINY} {ROWS} {how}")
    copies = corpus.scored.left_out.repeated
    if most is None:
        assert corpus.validation is None
    else:
        assert copies <= most * (copies + len(corpus.validation))


@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("how", ["", "--streaming"])
def test_paragraphs_of_training_articles_are_left_out_of_blocks_too(changed, how):
    lines = corpora.wikipedia(500)
    file("a.txt", [" ".join(lines[at : at + 5]) for at in range(0, 300, 5)])
    fresh, copied = corpus_lines("en_train.txt", 100), [line.split() for line in lines[:50]]
    for words in copied:
        words[10::25] = ["okapi"] * len(words[10::25]) if changed else words[10::25]
    pairs = zip(fresh[::2], fresh[1::2], map(" ".join, copied), strict=True)
    file("mixed.txt", [text for texts in pairs for text in texts])
    file("fresh.txt", fresh)
    job = f"--train_file a.txt {BERT} {TINY} --max_seq_length=128 {how} --validation_file"
    mixed, alone = corpus_of(f"{job} mixed.txt"), corpus_of(f"{job} fresh.txt")
    assert mixed.scored.left_out.repeated == 50
    assert mixed.validation[:] == alone.validation[:]


def test_early_stopping_is_refused_on_retweets_and_works_once_they_are_removed():
    job = f"--train_file a.txt {NEW} --save_strategy=steps --early_stopping_patience=1"
    file("a.txt", corpora.retweets(3))
    with pytest.raises(SystemExit, match="Remove the near-duplicates"):
        train(job)
    file("a.txt", corpora.retweets(1))
    assert "eval_loss" in train(job)


@pytest.mark.parametrize("texts", [corpora.server_log, corpora.molecules, corpora.product_titles])
def test_a_stream_beyond_its_sample_skips_few_texts_and_counts_them(texts, monkeypatch):
    monkeypatch.setattr("mlm_collator.corpus.survey._TRAINING_SAMPLE", 2**16)
    lines = texts()
    corpus = corpus_of(f"--train_file {file('a.txt', lines)} {NEW} --streaming")
    corpus.train.sieve.tally.zero_()  # as a run does, whose first weights come from the stream
    kept = len(list(corpus.train))
    skipped, read = corpus.train.sieve.tally.sum(0).tolist()
    assert read - skipped == kept > 0.91 * len(lines)
    assert skipped < 0.03 * read


def test_a_run_says_what_the_workers_of_all_ranks_skipped_and_stores_what_they_read():
    texts = corpora.wikipedia(60)
    file("a.txt", [*queries()[:400], *(f"{text} So I read." for text in texts[:3])])
    file("valid.txt", texts)
    job = f"--train_file a.txt --validation_file valid.txt {NEW} --streaming"
    printed = finish(f"{job} --dataloader_num_workers=1", ranks=2, before=_with_a_tiny_sample)
    assert "1 held-out text(s) left out" in printed[0]  # as the sample has its copy
    assert "skipped 2 of the 403 texts" in printed[0]
    file("seen.txt", queries()[:400])
    file("half.txt", queries()[:100] + queries()[-300:])
    assert corpus_of(f"{FURTHER} --train_file seen.txt").validation is None
    left_out = corpus_of(f"{FURTHER} --do_eval --validation_file half.txt").scored.left_out
    assert 100 <= left_out.earlier < 115


def _with_a_tiny_sample(rank):
    from mlm_collator.corpus import survey

    survey._TRAINING_SAMPLE = 1000


@pytest.mark.parametrize("first", ["", "--streaming"])
def test_a_model_of_ours_is_not_scored_on_short_texts_that_it_was_trained_on(first):
    train(f"--train_file {file('a.txt', queries()[:2000])} {NEW} --no_lowercase {first}")
    seen, new = queries()[100:800], queries()[-700:]
    file("valid.txt", seen)
    for texts in (seen, [text.lower() for text in seen]):
        corpus = corpus_of(f"{FURTHER} --train_file {file('b.txt', texts)}")
        holds_out = [] if corpus.validation is None else corpus.validation
        if texts is seen:  # the first run has held these out
            assert len(holds_out) > 20
            assert corpus.scored.left_out.earlier < 5
        else:
            assert corpus.validation is None
    with pytest.raises(ValueError, match="was trained on their text before"):
        corpus_of(f"{FURTHER} --do_eval --validation_file valid.txt")
    assert len(corpus_of(f"{FURTHER} --train_file {file('b.txt', new)}").validation) > 20


def test_its_past_is_known_through_another_corpus_and_another_tokenizer():
    file("valid.txt", queries()[-50:])
    job = "--validation_file valid.txt --train_file"
    train(f"{job} {file('a.txt', queries()[:700])} {NEW}", "first")
    moved = f"--model_name_or_path=first --new_vocabulary --vocab_size=900 {ROWS}"
    train(f"{job} {file('b.txt', queries()[700:1400])} {moved} --max_eval_samples=2")
    for name in ("a.txt", "b.txt"):
        assert corpus_of(f"{FURTHER} --train_file {name}").validation is None
    new = file("c.txt", queries()[1400:2100])
    assert len(corpus_of(f"{FURTHER} --train_file {new}").validation) > 20


def test_a_slice_of_a_corpus_that_outgrew_the_sketch_gets_no_score(monkeypatch):
    monkeypatch.setattr("mlm_collator.corpus.copies.sketch.SLOTS", 2**12)  # for 200,000 tokens
    lines = corpora.wikipedia(2000)
    file("valid.txt", queries()[:20])
    train(f"--train_file {file('a.txt', lines)} --validation_file valid.txt {NEW}")
    for at in range(0, 2000, 400):
        path = file("b.txt", lines[at : at + 200])
        assert corpus_of(f"{FURTHER} --train_file {path}").validation is None
    new = file("b.txt", corpus_lines("en_train.txt", 600))
    assert len(corpus_of(f"{FURTHER} --train_file {new}").validation) > 25


@pytest.mark.parametrize("how", ["", "--streaming"])
def test_a_source_that_is_new_to_a_model_gets_a_score_beside_the_old_one(how):
    old, new = file("old.txt", corpora.wikipedia(400)), file("new.txt", queries()[:400])
    train(f"--train_file {old} {NEW}")
    before = corpus_of(f"{FURTHER} --train_file {old}").validation
    flags = f"--learning_rate=2e-3 --max_steps=20 {how}"
    results = train(f"{FURTHER} --train_file {old} {new} {flags}", "further")
    changes, targets = (
        [results[f"eval_{name}.txt_{key}"] for name in ("old", "new")]
        for key in ("loss_change", "targets")
    )
    assert changes[1] < 0
    assert np.average(changes, weights=targets) == pytest.approx(results["change_loss"], abs=1e-5)
    corpus = corpus_of(f"{FURTHER} --train_file {old} {new} {how}")
    assert corpus.validation.select(corpus.scored.by_source["old.txt"])[:] == before[:]
    both = file("both.txt", [*corpora.wikipedia(400), *queries()[:800]])
    assert len(corpus_of(f"{FURTHER} --train_file {both} {how}").validation) > len(before) + 25


@pytest.mark.parametrize("release", ["version_3", "version_4"])
def test_text_that_an_old_record_cannot_test_is_not_taken_for_new(release):
    shutil.copytree(ROOT / "tests" / "released" / release / "model", "out")
    file("valid.txt", [text.replace(" a ", " the ") for text in toy_text(50)])
    job = "--model_name_or_path=out --max_seq_length=16 --do_eval --validation_file valid.txt"
    with pytest.raises(ValueError, match=r"tells too little.* without mlm_run\.json"):
        corpus_of(job)
    Path("out/mlm_run.json").unlink()
    assert len(corpus_of(job).validation) > 20


def test_a_long_text_is_tested_against_the_record_of_format_4():
    release = ROOT / "tests" / "released" / "version_4"
    shutil.copytree(release / "model", "out")
    job = "--model_name_or_path=out --max_seq_length=16"
    setup = set_up(parse(arguments(f"{job} --train_file {release}/a.txt {release}/b.txt")), None)
    rows = setup.corpus.train[:60]["input_ids"]
    seen = setup.collator.tokenizer.batch_decode(rows, skip_special_tokens=True)
    new = toy_text(400, seed=5)
    texts = [" ".join(own[at : at + 6]) for own in (seen, new) for at in range(0, len(own), 6)]
    corpus = corpus_of(f"{job} --do_eval --validation_file {file('valid.txt', texts)}")
    assert corpus.scored.left_out == (0, 10, 0)


@pytest.mark.parametrize("layout", ["", "--line_by_line", "--packing"])
@pytest.mark.parametrize("how", ["", "--streaming"])
def test_a_limit_takes_its_rows_from_all_over_a_validation_file(layout, how):
    file("valid.txt", [f"{word} {n}" for word in ("fox", "owl") for n in range(3000)])
    job = f"--train_file text.txt --validation_file valid.txt {BERT} {TINY} {layout} {how}"
    rows = corpus_of(f"{job} --max_eval_samples=40").validation
    ids = load_tokenizer("bert").convert_tokens_to_ids(["fox", "owl"])
    assert 37 <= len(rows) <= 40
    foxes, owls = (sum(row.count(each) for row in rows["input_ids"]) for each in ids)
    assert owls / (foxes + owls) == pytest.approx(0.5, abs=0.2)


def test_a_large_default_split_scores_a_sample_from_all_over(monkeypatch):
    monkeypatch.setattr(prepare, "_SCORED_TOKENS", 1000)
    monkeypatch.setattr(prepare, "_SCORED_ROWS", 10)
    monkeypatch.setattr(prepare, "_RUN_TOKENS", 50)
    file("a.txt", [f"{word} {n}" for word in ("fox", "owl") for n in range(10_000)])
    corpus = corpus_of(f"--train_file a.txt {BERT} {TINY} {ROWS}")
    rows = corpus.validation["input_ids"]
    owl = load_tokenizer("bert").convert_tokens_to_ids("owl")
    assert (len(corpus.train), corpus.scored.is_sample) == (19_000, True)
    assert sum(map(len, rows)) == pytest.approx(1000, rel=0.1)
    assert sum(owl in row for row in rows) / len(rows) == pytest.approx(0.5, abs=0.05)
