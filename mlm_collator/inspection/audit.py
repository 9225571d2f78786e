"""Measures any collator from the outside, by the inputs and labels that it returns."""

from __future__ import annotations

import copy
import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from tqdm.auto import tqdm

from ..batches.reading import as_rows, to_numpy
from ..checks import integer
from ..columns import IGNORE_INDEX, Batch
from ..masking import GONE, Masked
from ..ragged import Array, Ragged
from ..stats import Share, describe_cut, listed
from ..vocabulary import Vocabulary
from .audit_report import Audit, Comparison, Delivered

_LISTED_WEIGHTS = 6


class _Outputs(NamedTuple):
    inputs: Array  # (positions,) every batch, flattened, end to end
    labels: Array
    rows: Ragged  # of positions
    seconds_per_batch: float
    decisions: list[Masked]  # for each batch, if the collator takes its targets out of the rows


@overload
def audit(collator: Mapping[str, Any], examples: Any, **arguments: Any) -> Comparison: ...
@overload
def audit(collator: Callable[..., Any], examples: Any, **arguments: Any) -> Audit: ...
def audit(collator: Any, examples: Any, **arguments: Any) -> Audit | Comparison:
    """Run a collator over `examples`, and report the rates that it really delivers.

    Args:
        collator: Takes a list of examples, and returns `input_ids` and `labels` in a dict or as a
            pair. labml's `MLM` works too, and so does a dict of collators by name.
        examples: Rows, lists of ids, a dataset, a dict of columns or, given a tokenizer, texts.
        arguments: `tokenizer` tells the special tokens, and is by default the collator's.
            `expected_rate` is what to hold the rate against: by default the collator's own, or
            0.15. `batch_size` (64) and `repeats` (1) set the calls and the passes.

    Returns:
        An `Audit`, or for a dict of collators a `Comparison`. Either prints and plots.

    >>> from mlm_collator import MLMCollator
    >>> collator = MLMCollator.from_ids(vocab_size=200, pad_token_id=0, mask_token_id=1)
    >>> print(audit(collator, [list(range(100, 200))] * 50).rate)
    15.00% ± 0.00
    """
    collators = collator.values() if isinstance(collator, Mapping) else [collator]
    if arguments.get("tokenizer") is None:
        tokenizers = (getattr(each, "tokenizer", None) for each in collators)
        arguments["tokenizer"] = next((each for each in tokenizers if each is not None), None)
    examples = listed(examples)
    rows = as_rows(examples, arguments["tokenizer"])
    if isinstance(collator, Mapping):
        return Comparison(
            {name: _audit(c, examples, rows, **arguments) for name, c in collator.items()}
        )
    return _audit(collator, examples, rows, **arguments)


def _audit(
    collator: Any,
    given: Any,
    rows: list[Any],
    *,
    tokenizer: Any,
    expected_rate: float | None = None,
    batch_size: int = 64,
    repeats: int = 1,
) -> Audit:
    if getattr(collator, "mlm", True) is False:
        raise ValueError("This collator has mlm=False, so there is no masking to audit.")
    collator = without_schedule(collator)
    batch_size, repeats = integer("batch_size", batch_size, 1), integer("repeats", repeats, 1)
    batches = [rows[at : at + batch_size] for at in range(0, len(rows), batch_size)] * repeats
    inputs, labels, positions, seconds, decisions = _collate(collator, batches)
    examples = [row if isinstance(row, Mapping) else {"input_ids": row} for row in rows]

    vocabulary = _vocabulary(collator, tokenizer)
    pad = getattr(collator, "padding_token", vocabulary.pad_id if vocabulary else None)
    target: Array = labels != _label_pad(labels, pad)
    originals = np.where(target, labels, inputs)
    changed = target & (inputs != labels)
    mask_id = _mask_id(collator, vocabulary, shown=inputs[changed])
    special = list(vocabulary.special_ids if vocabulary else _unnamed_specials(examples, originals))
    special += [token for token in (pad, mask_id) if token is not None]
    masked = changed & (inputs == mask_id)
    random = changed & ~masked

    # What the examples allow, or what is left of them if the collator truncates.
    spared = [*special, *getattr(collator, "no_mask_tokens", ())]
    allowed = [np.count_nonzero(_open(example, spared)) for example in examples] * repeats

    def per_row(flags: Array) -> Array:
        return positions.subset(np.flatnonzero(flags)).sizes

    eligible = np.minimum(allowed, per_row(~np.isin(originals, spared)))
    if decisions:  # whose positions, like those of the outputs, are the shuffled ones
        candidates, weights = np.concatenate([each.eligible for each in decisions]), None
    else:
        candidates, weights = _candidates(collator, batches, len(target))
    closing = candidates & np.isin(originals, special)  # which diffusion may choose
    eligible += per_row(closing)
    if expected_rate is None and hasattr(collator, "plan"):
        expected_rate = collator.plan.expected_rate(eligible)
    elif expected_rate is None:
        stated = getattr(collator, "mlm_probability", getattr(collator, "masking_prob", 0.15))
        expected_rate = float(stated)
    treated = np.stack([per_row(masked), per_row(random), per_row(target & ~changed)], axis=1)
    return Audit(
        name=getattr(collator, "__name__", type(collator).__name__),
        read=describe_cut(given, rows, tokenizer, getattr(collator, "max_length", None)),
        expected_rate=expected_rate,
        eligible=eligible,
        treated=treated,
        specials_chosen=int(np.isin(labels[target & ~closing], special).sum()),
        specials_inserted=int(np.isin(inputs[random], special).sum()),
        run_lengths=_run_lengths(target, positions),
        seconds_per_batch=seconds,
        by_weight={} if weights is None else _by_weight(weights, candidates, target, positions),
        by_denoiser=_by_denoiser(collator, decisions, treated.sum(1), eligible),
    )


def without_schedule(collator: Any) -> Any:
    """A copy of the collator that masks at `mlm_probability`, if it has a rate schedule."""
    if getattr(collator, "rate_schedule", None):
        collator = copy.copy(collator)
        collator.rate_schedule = None
    return collator


def padded_arrays(collator: Any, examples: list[Any]) -> Batch:
    """The batch that a collator of ours masks."""
    columns = collator.pad(_copied(examples)).items()
    return {name: to_numpy(values) for name, values in columns if hasattr(values, "shape")}


def _copied(examples: list[Any]) -> list[Any]:
    """Some collators write into their examples. `deepcopy` would take most of an audit's time."""
    return pickle.loads(pickle.dumps(examples))


def _candidates(collator: Any, batches: list[list[Any]], size: int) -> tuple[Array, Array | None]:
    """For each of the `size` positions: whether our collator may choose it, and any weight.

    Another collator has no candidates, and nor has a subclass that makes other rows.
    """
    padded = [padded_arrays(collator, each) for each in batches if hasattr(collator, "plan")]
    if not padded or sum(batch["input_ids"].size for batch in padded) != size:
        return np.zeros(size, bool), None
    eligible = np.concatenate([collator.plan.eligible(batch).ravel() for batch in padded])
    weights = [collator.plan.weights(batch) for batch in padded]
    return eligible, None if any(each is None for each in weights) else np.concatenate(weights)


def _by_weight(weights: Array, allowed: Array, target: Array, rows: Ragged) -> dict[str, Share]:
    """The rate at each weight, or in each quarter if there are many."""
    tops = np.unique(weights[allowed])
    if len(tops) > _LISTED_WEIGHTS:
        tops = np.unique(np.quantile(weights[allowed], [0.25, 0.5, 0.75, 1], method="lower"))
    bands, rates = tops.searchsorted(weights), {}
    for band, top in enumerate(tops):
        members = allowed & (bands == band)
        low = weights[members].min()
        counts = (rows.subset(np.flatnonzero(each)).sizes for each in (members & target, members))
        name = f"{low:.3g} to {top:.3g}" if low < top else f"{low:.3g}"
        rates[name] = Share.of_ratio(*counts)
    return rates


def _by_denoiser(
    collator: Any, decisions: list[Masked], targets: Array, eligible: Array
) -> dict[str, Delivered]:
    if not (decisions and collator.denoisers):
        return {}
    drawn, inserted, spans = np.concatenate([_by_row(each) for each in decisions], axis=1)
    spans = spans + inserted - collator.plan.prefixes.sizes[drawn]
    names, delivered = np.array([*map(str, collator.options.mixture)]), {}
    for name in dict.fromkeys(names.tolist()):
        rows = names[drawn] == name
        rate = Share.of_ratio(targets[rows], eligible[rows])
        mean_span_length = targets[rows].sum() / max(spans[rows].sum(), 1)
        delivered[name] = Delivered(rows.mean(), rate, mean_span_length)
    return delivered


def _by_row(masked: Masked) -> list[Array]:
    """For each row: its denoiser, the tokens that were inserted, and the spans that hide some."""
    assert masked.denoisers is not None
    count = len(masked.denoisers)
    inserted = masked.targets[:0] if masked.inserted is None else masked.inserted.sequences
    spans = masked.targets[masked.shown != GONE] // (len(masked.eligible) // count)
    return [masked.denoisers, *(np.bincount(each, minlength=count) for each in (inserted, spans))]


def _collate(collator: Any, batches: list[list[Any]]) -> _Outputs:
    pairs, seconds, decisions = [], [], []
    # labml's layout is (length, batch), on which exact counts depend.
    is_batch_first = getattr(collator, "batch_first", True)
    for batch in tqdm(batches, "Auditing", unit=" batches", delay=2, leave=False):
        given: Any = _copied(batch)
        start = time.perf_counter()
        if hasattr(collator, "padding_token"):  # labml's class, which takes a padded tensor
            ids = [torch.tensor(r["input_ids"] if isinstance(r, Mapping) else r) for r in given]
            given = torch.nn.utils.rnn.pad_sequence(ids, is_batch_first, collator.padding_token)
        output = collator(given)
        seconds.append(time.perf_counter() - start)
        if not getattr(collator, "keeps_positions", True):
            *output, masked = _in_place(collator, batch)
            decisions.append(masked)
        elif isinstance(output, Mapping):
            output = [output[name] for name in ("input_ids", "labels") if name in output]
        pair = [to_numpy(part) for part in output] if isinstance(output, list | tuple) else []
        pair = pair if is_batch_first else [part.T for part in pair]
        shapes = [part.shape for part in pair]
        if len(pair) != 2 or shapes[0] != shapes[1] or shapes[0][:-1] != (len(batch),):
            raise ValueError(
                "The collator must return input_ids and labels, in a dict or as a pair, both of "
                f"shape ({len(batch)}, length); got the shapes {shapes}."
            )
        pairs.append(pair)
    inputs, labels = (np.concatenate(parts, axis=None) for parts in zip(*pairs, strict=True))
    widths = np.array([len(row) for ids, _ in pairs for row in ids])
    return _Outputs(inputs, labels, Ragged.of_sizes(widths), float(np.median(seconds)), decisions)


def _in_place(collator: Any, examples: list[Any]) -> tuple[Array, Array, Masked]:
    """Inputs and labels that line up, for a collator that takes its targets out of the row."""
    if collator.overrides("__call__", "torch_call", "numpy_call", "mask"):
        raise TypeError(f"audit cannot line up the labels that {type(collator).__name__} makes.")
    batch = padded_arrays(collator, examples)
    ids, masked = batch["input_ids"], collator.decide(batch)
    labels = masked.labels(ids.shape, IGNORE_INDEX)
    return np.where(labels == IGNORE_INDEX, masked.shuffled(ids), GONE), labels, masked


def _vocabulary(collator: Any, tokenizer: Any) -> Vocabulary | None:
    if isinstance(getattr(collator, "vocabulary", None), Vocabulary):
        return collator.vocabulary
    if tokenizer is None:
        return None
    return Vocabulary.from_tokenizer(tokenizer)


def _mask_id(collator: Any, vocabulary: Vocabulary | None, shown: Array) -> int | None:
    """The one that the collator states, or else what it most often shows at a target."""
    if not getattr(collator, "keeps_positions", True):
        return GONE
    stated = getattr(collator, "mask_token", vocabulary.mask_id if vocabulary else None)
    return _commonest(shown) if stated is None else stated


def _label_pad(labels: Array, pad: int | None) -> int | None:
    if labels.min() < 0:
        return int(labels.min())
    return _commonest(labels) if pad is None else pad


def _commonest(values: Array) -> int | None:
    return int(np.bincount(values).argmax()) if len(values) else None


def _unnamed_specials(examples: list[Any], seen: Array) -> Iterable[int]:
    """Padding, which the collator adds, and any id that frames every example and is not inside."""
    rows = [to_numpy(row["input_ids"])[_open(row, [])] for row in examples]
    given = np.concatenate([row["input_ids"] for row in examples])
    yield from np.setdiff1d(seen, given)
    inside = np.concatenate([row[1:-1] for row in rows])
    for end in (0, -1):
        ends = {row[end] for row in rows if len(row)}
        if len(rows) > 1 and len(ends) == 1:
            yield from np.setdiff1d(list(ends), inside)


def _open(example: Mapping[str, Any], spared: list[int]) -> Array:
    """Which positions the example's own columns allow as targets."""
    allowed = ~np.isin(example["input_ids"], spared)
    for name, barred in (
        ("attention_mask", 0),
        ("special_tokens_mask", 1),
        ("labels", IGNORE_INDEX),
    ):
        if np.shape(example.get(name, 0)) == allowed.shape:
            allowed &= np.not_equal(example[name], barred)
    return allowed


def _run_lengths(target: Array, rows: Ragged) -> dict[int, int]:
    apart = np.insert(target, rows.bounds, False)
    edges = np.flatnonzero(np.diff(apart))
    lengths, counts = np.unique(edges[1::2] - edges[::2], return_counts=True)
    return dict(zip(lengths.tolist(), counts.tolist(), strict=True))
