"""The split of a corpus whose keys do not fit in one chunk."""

from support import write_lines

from mlm_collator.corpus.cache import Cache
from mlm_collator.corpus.chunking import Passages
from mlm_collator.corpus.readers.reading import Reading
from mlm_collator.corpus.sources import from_paths
from mlm_collator.corpus.split import by_stretches


def test_copies_count_once_however_far_apart_they_stand(tmp_path):
    distinct = [f"line {number}" for number in range(70_000)]
    write_lines(tmp_path / "text.txt", distinct * 2)
    sources = from_paths([tmp_path / "text.txt"], Reading()).train

    split = by_stretches(sources, Passages.for_rows("lines", 16), 5, Cache(tmp_path / "cache"))

    assert sum(map(split.holds_out, distinct)) == 3500
