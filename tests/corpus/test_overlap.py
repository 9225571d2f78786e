"""The rule for copies, against a plain search for sublists."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toy_collator

from mlm_collator.corpus.copies.overlap import Guard, Search, Verdict
from mlm_collator.corpus.copies.sketch import Sketch
from mlm_collator.corpus.copies.windows import Windows, window_length
from mlm_collator.corpus.sampling import Reservoir
from mlm_collator.ragged import Ragged

LENGTH = 6
TOKENIZER = SimpleNamespace(get_vocab=lambda: {f"w{number}": number for number in range(1000)})


def ragged(texts):
    ids = np.array([token for text in texts for token in text], np.int64)
    return Ragged.of_sizes(np.array([len(text) for text in texts], np.int64), ids)


def windows_of(texts):
    return Windows.of(ragged(texts), LENGTH)


def plain_windows(text):
    length = min(len(text), LENGTH)
    return [(at, tuple(text[at : at + length])) for at in range(len(text) - length + 1) if text]


def plainly_a_copy(text, training):
    owned = [{window for _, window in plain_windows(each)} for each in training]
    found, boilerplate, counts = set(), set(), []
    for at, window in plain_windows(text):
        counts.append(sum(window in own for own in owned))
        found.update(range(at, at + len(window)) if counts[-1] else ())
        boilerplate.update(range(at, at + len(window)) if counts[-1] > 10 else ())
    return len(found - boilerplate) > len(text) - len(found) or bool(counts and all(counts))


def texts_with_footers(rng):
    def text(longest):
        return rng.integers(4, 40, rng.integers(longest)).tolist()

    footer = rng.integers(4, 40, 12).tolist()
    training = [text(20) + footer * rng.integers(3) for _ in range(rng.integers(10, 25))]
    held_out = [text(8) + each[rng.integers(3) : rng.integers(40)] for each in training]
    return training, [*held_out, *training[:3], [], footer, text(9) + footer]


@given(st.integers(0, 2**16))
def test_the_search_gives_the_rules_verdict_however_training_is_divided(seed):
    training, held_out = texts_with_footers(np.random.default_rng(seed))
    search = Search(windows_of(held_out))
    for part in (training[:4], [], training[4:]):
        search.scan(windows_of(part))
    verdict = Verdict.of(search.held_out, search.counts)
    assert verdict.is_copy.tolist() == [plainly_a_copy(text, training) for text in held_out]
    assert (verdict.is_new == ~verdict.is_copy).all()


@pytest.mark.parametrize("seed", range(5))
def test_so_does_a_sketch_that_has_room_for_every_window(seed):
    training, held_out = texts_with_footers(np.random.default_rng(seed))
    sketch = Sketch(LENGTH)
    for part in (training[:4], training[4:]):
        sketch.add(windows_of(part))
    copies = sketch.verdict(ragged(held_out), TOKENIZER).is_copy
    assert copies.tolist() == [plainly_a_copy(text, training) for text in held_out]


def test_a_full_sketch_tests_fewer_texts_and_errs_on_none():
    ids = np.random.default_rng(0).integers(4, 1000, (101_000, 40))
    sketch = Sketch(LENGTH)
    sketch.add(Windows.of(Ragged.of_array(ids[:100_000]), LENGTH))
    trained, new = (
        sketch.verdict(ragged(own[:, :7]), TOKENIZER) for own in (ids[:1000], ids[-1000:])
    )
    assert (trained.is_new.sum(), new.is_copy.sum()) == (0, 0)
    assert 0.4 < trained.is_copy.mean() < 0.6
    assert 0.4 < new.is_new.mean() < 0.6


def test_a_guard_tells_copies_of_either_size_from_texts_that_share_a_phrase_or_a_footer():
    text, footer, other = list(range(10, 40)), list(range(50, 90)), list(range(100, 200))
    guard = Guard(windows_of([text + footer, [9, 8]]), windows_of([footer]))
    cases = [
        (text, True),
        (other + text + other, True),  # an article that has it as a paragraph
        (text[5:14], True),  # a sentence of it
        ([9, 8], True),
        (other + footer, False),
        (other[:20] + text[5:14], False),
        (other + text[5:14] * 4, False),
        ([9, 8, 7], False),
        ([], False),
    ]
    texts, expected = zip(*cases, strict=True)
    assert tuple(guard.is_copy(windows_of(texts))) == expected
    assert guard.is_copy(windows_of([other])).tolist() == [False]


def test_a_window_is_long_enough_for_the_source_with_the_fewest_kinds_of_token():
    vocabulary = toy_collator(2000).vocabulary
    dna, prose = np.zeros((2, 2000), np.int64)
    dna[:8], prose[10:1034] = 5000, 100  # the first four are special
    lengths = [window_length(each, vocabulary, 5) for each in ([dna], [prose], [prose, dna])]
    assert lengths == [28, 6, 28]
    assert [window_length([prose], vocabulary, width) for width in (3, 1, None)] == [9, 12, 6]


def test_a_reservoir_fills_its_room_from_all_over_whatever_the_period_of_the_items():
    sample = Reservoir(4000)
    for number in range(100_000):
        sample.add(number, size=2)
    items = np.array(sample.items)
    assert len(items) == 2000
    assert (np.diff(items) > 0).all()
    for parts in (items // 25_000, items % 4):
        assert np.bincount(parts) == pytest.approx([500] * 4, abs=70)
