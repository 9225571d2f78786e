"""Random collators and examples, ordinary or hostile, and their outcome on either path.

Every choice comes from a `random.Random`, so that Hypothesis and the fuzzer share these.
"""

import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
from support import CLS, MASK, PAD, SEP, toy_collator, toy_spans

from mlm_collator import kernel, masking
from mlm_collator.batches.arrow import ArrowBatch, TableReader
from mlm_collator.collators.randomness import Step
from mlm_collator.ragged import Ragged

LENGTHS = (0, 1, 2, 3, 7, 16, 17, 40, 130, 600)
RATES = (0, 0.01, 0.15, 1 / 3, 0.5, 0.99, 1)
SPLITS = ((0.8, 0.1), (1, 0), (0, 1), (0, 0), (0.3, 0.7), (0.25, 0.25))
WEIGHTS = ({5: 3, 6: 0}, {4: 1e300, 5: 1e-300, (6, 7): 40}, {i: 0.5**i for i in range(100)})
INTEGERS = (pa.int8(), pa.uint8(), pa.int16(), pa.uint16(), pa.int32(), pa.uint32(), pa.int64())


class Id(int):
    pass


class Row(list):
    pass


ODD_VALUES = (
    *(-1, -100, 255, 256, 2**30, 2**31, 2**32 + 5, 2**63 - 1, 2**63, -(2**63), 2**64 + 5, 10**40),
    *(True, False, Id(5), np.int64(5), np.uint8(5), 5.0, 0.5, float("nan"), float("inf")),
    *(None, "5", b"5", [5], [], (5,), {}, 5j),
)
ODD_ROWS = (
    *(tuple, Row, np.array, str, len, lambda row: range(len(row)), lambda row: None),
    *(lambda row: [row], lambda row: row[1:], lambda row: [*row, 5], lambda row: []),
)


@contextmanager
def using_kernel(enabled):
    before, kernel.enabled = kernel.enabled, enabled
    try:
        yield
    finally:
        kernel.enabled = before


def outcome(work, *, compiled):
    """What `work` returns or raises, in a form in which equal means alike in every bit."""
    with using_kernel(compiled), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return [(name, _exactly(values)) for name, values in work().items()]
        except Exception as error:
            return type(error), str(error)


def _exactly(values):
    if not hasattr(values, "shape"):
        return repr(values)
    return type(values), values.dtype, values.shape, np.asarray(values).tobytes()


def assert_alike(work):
    """Returns the outcome that the two paths share."""
    expected = outcome(work, compiled=False)
    assert outcome(work, compiled=True) == expected
    return expected


def usual_call(rng):
    """A call that the kernel must serve from end to end."""
    collator, columns = _collator(rng), _columns(rng)
    return partial(collator, _in_some_form(rng, columns))


def hostile_call(rng):
    collator, columns = _collator(rng), _columns(rng)
    collator.max_length = rng.choice([collator.max_length, rng.choice(LENGTHS[1:])])
    for _ in range(rng.randint(0, 2)):
        _spoil(rng, columns)
    return partial(collator, _in_some_form(rng, columns))


def _collator(rng):
    mask_share, random_share = rng.choice(SPLITS)
    shortest_span = rng.choice([1, 1, 2, 3])
    collator = toy_collator(
        rng.choice([100, 70_000]),
        mlm_probability=rng.choice([*RATES, rng.random()]),
        mask_replace_prob=mask_share,
        random_replace_prob=random_share,
        strategy=rng.choice(["exact", "exact", "independent", "labml"]),
        unit=rng.choice(["token", "span", "word"]),
        min_predictions=rng.choice([None, 0, 3]),
        max_predictions=rng.choice([None, None, 3, 20]),
        min_span_length=shortest_span,
        max_span_length=shortest_span + rng.choice([0, 2, 9]),
        no_mask_tokens=rng.choice([(), (5, 6)]),
        random_tokens=rng.choice([None, None, [5], [5, 7], [5, 6, 7]]),
        label_pad=rng.choice([-100, "pad"]),
        pad_to_multiple_of=rng.choice([None, 8]),
        return_tensors=rng.choice(["pt", "np"]),
        rate_schedule=rng.choice([None, {0: 0.6, 1: 0}]),
        token_weights=rng.choice([None, None, *WEIGHTS]),
        **rng.choice([{}, {"padding": "max_length", "max_length": max(LENGTHS)}]),
    )
    # What a tokenizer would set.
    padding, sides = collator._padding, {"left": rng.random() < 0.5, "type_id": rng.choice([0, 3])}
    collator._padding = lambda: padding()._replace(**sides)
    return collator.at(Step(rng.getrandbits(64), None, rng.choice([None, rng.random()])))


def _columns(rng):
    values = np.random.default_rng(rng.getrandbits(32))
    sizes = [rng.choice(LENGTHS) for _ in range(rng.randint(0, 4))] + [rng.choice(LENGTHS[1:])]
    rng.shuffle(sizes)
    rare, distinct = rng.choice([0, 0.05, 0.5]), rng.choice([8, 100])

    def mostly(usual, *others):
        return lambda n: np.where(values.random(n) < rare, values.choice(others, n), usual(n))

    def restarting(n):
        places = np.arange(n)
        return places - np.maximum.accumulate(places * (values.random(n) < 0.1))

    per_token = {
        "input_ids": mostly(lambda n: values.integers(4, distinct, n), PAD, MASK, CLS, SEP),
        "word_ids": mostly(lambda n: np.cumsum(values.random(n) < 0.6), None),
        "attention_mask": mostly(partial(np.ones, dtype=int), 0),
        "special_tokens_mask": mostly(partial(np.zeros, dtype=int), 1),
        "token_type_ids": lambda n: np.arange(n) * 2 // max(n, 1),
        "labels": mostly(lambda n: np.full(n, MASK), -100),
        "position_ids": restarting,
        "scores": values.random,
        "mask_weights": mostly(lambda n: values.random(n) ** rng.choice([1, 30]), 0, 1e30),
    }
    per_row = {
        "example_number": lambda: int(values.integers(-5, 2**40)),
        "packed": lambda: bool(values.random() < 0.7),
        "weight": values.random,
        "text": lambda: "some text",
    }
    columns = {name: [make(n).tolist() for n in sizes] for name, make in per_token.items()}
    columns |= {name: [make() for _ in sizes] for name, make in per_row.items()}
    names = [name for name in columns if name in ("input_ids", "word_ids") or rng.random() < 0.4]
    rng.shuffle(names)
    return {name: columns[name] for name in names}


def _spoil(rng, columns):
    name = rng.choice(["input_ids", *columns])
    cells = columns.get(name)
    if not cells:
        return
    at, how = rng.randrange(len(cells)), rng.choice(["value", "value", "values", "row", "column"])
    if how == "column":
        other = rng.choice([None, "labels", "attention_mask", "entity_ids", "offset_mapping"])
        columns[other or name] = columns.pop(name)[other is None :]
    elif type(cells[at]) is not list or not cells[at]:
        cells[at] = rng.choice(ODD_VALUES)
    elif how == "row":
        cells[at] = rng.choice(ODD_ROWS)([5] * len(cells[at]))
    elif how == "values":
        cells[at] = [rng.choice(ODD_VALUES)] * len(cells[at])
    else:
        cells[at][rng.randrange(len(cells[at]))] = rng.choice(ODD_VALUES)


def _in_some_form(rng, columns):
    form = rng.choice(["rows", "columns", "arrow"])
    if form == "columns" or len(set(map(len, columns.values()))) != 1:
        return columns
    if form == "arrow":
        try:
            return _arrow_batch(rng, columns)
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            pass  # Arrow cannot hold these cells
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _arrow_batch(rng, columns):
    """In shuffled chunks that are slices of longer arrays, of any type that holds the values."""
    arrays, count = {}, len(next(iter(columns.values())))
    for name, cells in columns.items():
        array = pa.array(cells * 3)
        if pa.types.is_list(array.type):
            array = _retyped(rng, array)
        cut = rng.randint(0, count)
        arrays[name] = pa.chunked_array([array[count:][:cut], array[count + cut :][: count - cut]])
    rows = list(range(count))
    rng.shuffle(rows)
    return ArrowBatch(TableReader(pa.table(arrays)), np.array(rows, np.int64))


def _retyped(rng, array):
    floats, sizes = pa.types.is_floating(array.type.value_type), array.value_lengths().unique()
    lists = [pa.list_, pa.large_list]
    if len(sizes) == 1 and sizes[0].as_py():
        lists.append(partial(pa.list_, list_size=sizes[0].as_py()))
    values = rng.choice([pa.float32(), pa.float64()] if floats else [*INTEGERS, pa.uint64()])
    try:
        return array.cast(rng.choice(lists)(values))
    except pa.ArrowException:
        return array


def stage_call(rng):
    """`masking.decide` by itself, with a rate and a number for each sequence."""
    values, plan = np.random.default_rng(rng.getrandbits(32)), _collator(rng).plan
    sizes = np.array([rng.choice(LENGTHS) for _ in range(rng.randint(1, 6))])
    sequences = Ragged.of_sizes(sizes, values.integers(0, 100, sizes.sum()))
    eligible, begins = values.random((2, sizes.sum())) < [[rng.choice([0, 0.9, 1])], [0.6]]
    begins[sequences.starts[sizes > 0]] = True
    options = {
        "salt": rng.getrandbits(64),
        "numbers": values.integers(-(2**63), 2**63, len(sizes)),
        "rates": values.choice([*RATES, values.random()], len(sizes)),
        "word_begins": None if plan.options.unit == "token" else begins,
    }
    decide = partial(masking.decide, sequences, eligible, plan.recipe, plan.replacements, **options)
    return lambda: decide()._asdict()


def span_call(rng):
    """Span corruption, which may also run out of sentinels or meet a column that it refuses."""
    collator = toy_spans(
        mlm_probability=rng.choice([*RATES, rng.random()]),
        mean_span_length=rng.choice([1, 2, 3, 2.5, 1e9]),
        infilling=rng.random() < 0.3,
    )
    columns = {k: v for k, v in _columns(rng).items() if k != "mask_weights"}
    return partial(collator.at(Step(rng.getrandbits(64))), _in_some_form(rng, columns))
