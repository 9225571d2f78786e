"""A stream is shared out, mixed and resumed without reading what is not needed."""

import gzip
import json
from collections import Counter
from dataclasses import replace
from itertools import islice

import datasets
import pytest
from support import write_lines
from torch.utils.data import DataLoader

from mlm_collator.corpus import sources, stream
from mlm_collator.corpus.chunking import RowFormat
from mlm_collator.corpus.readers.formats import Reading
from mlm_collator.corpus.selection import RowSelection
from mlm_collator.corpus.split import HashSplit
from mlm_collator.pretrain.setup.tokenizer import train, wrap

TOKENIZER = wrap(train(["a b 0 1 2 3 4 5 6 7 8 9"], "word", 20), 16)


def lines(letter, count):
    return [" ".join(f"{letter}{number:04}") for number in range(count)]


def text(row):
    return TOKENIZER.decode(row["input_ids"][1:-1], clean_up_tokenization_spaces=False)


@pytest.fixture(autouse=True)
def tokenized(monkeypatch):
    """Every text that gets tokenized."""
    seen, tokenize = [], RowFormat.tokenize
    monkeypatch.setattr(
        RowFormat, "tokenize", lambda self, ts: seen.extend(ts) or tokenize(self, ts)
    )
    return seen


def rows_of(*paths, kind="lines", **selection):
    """Pieces and windows are small parts of the whole, as in a large corpus."""
    found = sources.from_paths(paths, Reading()).train
    found = [replace(source, piece_sizes=(200, 200)) for source in found]
    layout = RowFormat(TOKENIZER, kind, 16)
    return stream.training_stream(found, layout, RowSelection(**selection), seed=0, window=500)


@pytest.fixture(params=["a.txt", "a.jsonl", "a.txt.gz", "a.parquet", "saved"])
def path(request, tmp_path):
    path, texts = tmp_path / request.param, lines("a", 1000)
    if path.name == "a.txt.gz":
        path.write_bytes(gzip.compress("\n".join(texts).encode()))
    elif path.name == "a.parquet":
        datasets.Dataset.from_dict({"text": texts}).to_parquet(path, batch_size=50)
    elif path.name == "saved":
        datasets.Dataset.from_dict({"text": texts}).save_to_disk(path)
    else:
        write_lines(
            path, texts if path.suffix == ".txt" else [json.dumps({"text": t}) for t in texts]
        )
    return path


def test_each_rank_tokenizes_only_its_share_and_every_text_is_in_one(path, tokenized):
    shares = [list(map(text, rows_of(path).shard(3, rank))) for rank in range(3)]
    assert sorted(tokenized) == sorted(t for share in shares for t in share) == lines("a", 1000)
    assert all(300 <= len(share) <= 370 for share in shares)


def test_workers_share_a_ranks_rows_even_those_of_a_named_dataset(tmp_path):
    (tmp_path / "named").mkdir()
    for letter in "ab":
        write_lines(tmp_path / "named" / f"train-{letter}.txt", lines(letter, 100))
    found = sources.from_hub(str(tmp_path / "named"), Reading(), needs_train=True, streaming=True)
    rows = stream.training_stream(found.train, RowFormat(TOKENIZER, "lines", 16), RowSelection(), 0)
    loader = DataLoader(rows, batch_size=None, num_workers=2, collate_fn=text)
    assert sorted(loader) == lines("a", 100) + lines("b", 100)


def test_each_epoch_has_the_same_rows_in_another_order(path):
    rows = rows_of(path, split=HashSplit(10))
    first = list(map(text, rows))
    rows.set_epoch(1)
    second = list(map(text, rows))
    assert 850 < len(first) < 950
    assert sorted(first) == sorted(second)
    assert sum(one == other for one, other in zip(first, second, strict=True)) < 50


@pytest.mark.parametrize("kind", ["lines", "blocks", "packed"])
@pytest.mark.slow
def test_a_resume_gives_the_same_rows_and_tokenizes_one_window_for_the_first(path, kind, tokenized):
    everything = list(rows_of(path, kind=kind))
    for taken in (0, 1, 56, 57, len(everything) - 1, len(everything)):
        rows, resumed = rows_of(path, kind=kind), rows_of(path, kind=kind)
        list(islice(rows, taken))
        resumed.load_state_dict(json.loads(json.dumps(rows.state_dict())))
        tokenized.clear()
        rest = iter(resumed)
        first = list(islice(rest, 1))
        assert len(tokenized) <= 2 * 56
        assert [*first, *rest] == everything[taken:]


def test_weights_set_each_sources_share_and_a_mix_resumes(tmp_path):
    paths = [write_lines(tmp_path / f"{c}.txt", lines(c, n)) for c, n in (("a", 3000), ("b", 1))]
    rows, resumed = (rows_of(*paths, weights=[1, 3]).shard(2, 1) for _ in range(2))
    going = iter(rows)
    first = list(map(text, islice(going, 1500)))
    assert Counter(t[0] for t in first)["b"] == pytest.approx(1125, abs=50)
    assert max(Counter(t for t in first if t[0] == "a").values()) == 1
    resumed.load_state_dict(rows.state_dict())
    assert list(islice(resumed, 700)) == list(islice(going, 700))
