"""A stream's token counts and its rows to score, from samples that are taken before training."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..vocabulary import Vocabulary
from .census import Census, Tally, check_unknown
from .chunking import RowFormat
from .copies.overlap import Guard, Search, Verdict
from .copies.scored import HeldOut
from .copies.sketch import Sketch
from .copies.windows import Windows, window_length
from .sampling import Reservoir
from .selection import Corpus, RowSelection, allotted
from .sources import CHARACTERS_PER_TOKEN, Source, Sources, characters, thinned
from .split import NO_SPLIT, Split
from .texts import Texts, ids_of

SCORED_ROWS = 2000
_TRAINING_SAMPLE = 2**22  # characters, in which tokens are counted and boilerplate is found
READ_AHEAD = 2**26  # characters from all over the sources, from which the samples are drawn


class Sample(NamedTuple):
    texts: Texts
    tally: Tally
    is_whole: bool


def survey(
    sources: Sources,
    layout: RowFormat,
    vocabulary: Vocabulary,
    selection: RowSelection,
    *,
    evaluates: bool,
) -> tuple[Corpus, Guard | None]:
    """The corpus less its training rows, and what keeps the scored texts out of those."""
    limit = selection.max_validation or SCORED_ROWS
    train, held_out = _samples(sources.train, layout, selection.split, selection.max_validation)
    if sources.validation:
        _, held_out = _samples(sources.validation, layout, None, selection.max_validation)
    names = [source.name for source in sources.validation or sources.train]
    candidates = HeldOut(names, [each.texts for each in held_out], layout, vocabulary)

    shown = list(zip(sources.train or sources.validation, train or held_out, strict=True))
    censuses = [Census.of([layout.finished(each.texts.rows)], vocabulary) for each in train]
    unknown = {}
    for source, sample in [*zip(sources.validation, held_out, strict=False), *shown]:
        sample.tally.check(source.name)
        counted = Census.of([sample.texts.rows], vocabulary).unknown(vocabulary)
        unknown[source.name] = {source.name: counted}
    check_unknown(unknown)

    tally = Tally.total(sample.tally for _, sample in shown)
    found, counts, guard, sketches = None, None, None, []
    if train:
        weights = selection.weights or [source.size for source in sources.train]
        means = [each.counts / max(each.rows, 1) for each in censuses]
        counts = np.dot(weights, means) / sum(weights) * sum(each.rows for each in censuses)
        length = window_length([each.counts for each in censuses], vocabulary, tally.width)
        sketches = [Sketch(length)]
        trained = [each.texts for each, weight in zip(train, weights, strict=True) if weight]
        hashed = partial(Windows.of, length=length, codes=layout.codes)
        training = hashed(ids_of(trained, vocabulary))
        search = Search(hashed(candidates.ids()))
        search.scan(training)
        found = Verdict.of(search.held_out, search.counts)
    new, left_out = candidates.new(found, selection)
    if train and selection.checks_overlap:  # even with no evaluation, as a resume may add one
        guard = Guard(hashed(new.limited(limit).ids()), training)

    scored = new.scored(limit, left_out, is_sample=not all(each.is_whole for each in held_out))
    split = selection.split if train else NO_SPLIT
    first_rows = {s.name: row for s, _ in shown if (row := _first_row(s, layout, split))}
    is_sampled = not all(sample.is_whole for _, sample in shown)
    corpus = Corpus(None, counts, censuses, first_rows, tally, sketches, is_sampled=is_sampled)
    return corpus._replace(scored=scored) if evaluates else corpus, guard


def _samples(
    sources: list[Source], layout: RowFormat, split: Split | None, limit: int | None
) -> tuple[list[Sample], list[Sample]]:
    """Of each source's training text, and of its held-out text, which with no split is all of it.

    There is held-out text for twice the rows to score, as some of it may be copies.
    """
    row_size = layout.length * CHARACTERS_PER_TOKEN
    sizes = [source.size for source in sources]
    parts = thinned(sources, None, max(READ_AHEAD, 20 * (limit or 0) * row_size))
    rows = limit or SCORED_ROWS
    rooms = zip(allotted(_TRAINING_SAMPLE, sizes), allotted(2 * rows, sizes), strict=True)
    train, held_out = [], []
    for source, part, (room, own_rows) in zip(sources, parts, rooms, strict=True):
        kept, held = Reservoir[Any](room), Reservoir[Any](own_rows * row_size)
        for item, unread in _items(part, layout):
            if split is not None and not split.holds_out(item):
                kept.add((item, unread), characters(item))
            else:
                is_row = layout.kind == "lines" or (source.is_tokenized and layout.kind != "packed")
                held.add((item, unread), row_size if is_row else characters(item))
        is_read = part.size >= source.size
        train.append(_tokenized(kept, layout, is_read=is_read))
        held_out.append(_tokenized(held, layout, is_read=is_read))
    return train, held_out


def _items(source: Source, layout: RowFormat) -> Iterator[tuple[Any, int]]:
    """Each piece of text or tokenized row, and the characters that were dropped from its end."""
    for record in source:
        if source.is_tokenized:
            yield record, 0
        else:
            yield from ((piece, layout.unread(record)) for piece in layout.pieces(record))


def _tokenized(sample: Reservoir[Any], layout: RowFormat, *, is_read: bool) -> Sample:
    pairs = sample.items
    items, is_whole = [item for item, _ in pairs], is_read and len(pairs) == sample.seen
    if not (items and isinstance(items[0], str)):
        return Sample(layout.texts(items), Tally(), is_whole)
    done = layout.tokenize(items)
    return Sample(done.texts, Tally.of(items, done, sum(unread for _, unread in pairs)), is_whole)


def _first_row(source: Source, layout: RowFormat, split: Split) -> list[int]:
    items = (item for item, _ in _items(source, layout) if not split.holds_out(item))
    rows = layout.texts(list(islice(items, 16))).rows
    return rows["input_ids"][0].as_py() if len(rows) else []
