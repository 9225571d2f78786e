"""The plan of span corruption: the denoisers' noise, written in sentinels or masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from .. import masking
from ..collators.plan import Plan, maskable_ids
from ..collators.randomness import Step
from ..columns import MASK_WEIGHTS, Batch, packed_sequences
from ..masking import GONE, Insertions, Masked, Treatment
from ..ragged import Array, Ragged
from ..vocabulary import Vocabulary
from .denoisers import SpanOptions
from .noise import add_noise, span_counts
from .sentences import FullStops
from .sentinels import SENTINEL, also_text, sentinels_of


@dataclass(frozen=True, eq=False, kw_only=True)
class SpanPlan(Plan):
    options: SpanOptions = field(kw_only=False)
    sentinels: Array  # empty for infilling
    free_sentinels: int  # how many of them are left for a row, whatever ordinary text it has
    closing_id: int | None
    prefixes: Ragged  # of ids, for each denoiser
    full_stops: FullStops | None  # None if no denoiser shuffles

    @classmethod
    def of_tokens(
        cls, options: SpanOptions, vocabulary: Vocabulary, tokenizer: PreTrainedTokenizerBase | None
    ) -> SpanPlan:
        if vocabulary.pad_id is None:
            raise ValueError(f"Span corruption needs a padding token. {vocabulary.lack('pad')}")
        if options.infills and vocabulary.mask_id is None:
            raise ValueError(f"Infilling needs a mask token. {vocabulary.lack('mask')}")
        sentinels, closing = ((), None) if options.infills else _marks(options, tokenizer)
        closings = () if closing is None else (closing,)
        vocabulary.check("sentinel_ids or closing_token_id", sentinels + closings)
        if vocabulary.pad_id in sentinels:
            raise ValueError(f"sentinel_ids holds the padding id, {vocabulary.pad_id}. Drop it.")
        return cls(
            options,
            vocabulary,
            maskable=maskable_ids(vocabulary, options.no_mask_tokens + closings),
            sentinels=np.array(sentinels, np.int64),
            free_sentinels=len({*sentinels} - {*also_text(tokenizer)}),
            closing_id=closing,
            prefixes=_prefixes(options, vocabulary, tokenizer, sentinels),
            full_stops=_full_stops(options, vocabulary, tokenizer),
        )

    @property
    def marks(self) -> list[int]:
        return [] if self.closing_id is None else [*self.sentinels.tolist(), self.closing_id]

    @property
    def longest_prefix(self) -> int:
        return int(self.prefixes.sizes.max())

    def expected_rate(self, sizes: Array) -> float:
        rates, weights = zip(*((d.rate, d.weight) for d in self.options.mixture), strict=True)
        return float(np.average(rates, weights=weights))

    def decide(self, batch: Batch, step: Step) -> Masked:
        """A span's first token is shown as its sentinel, and the others are `GONE`."""
        if packed_sequences(batch) is not None or MASK_WEIGHTS in batch:
            raise ValueError(
                f"Span corruption takes neither packed rows nor {MASK_WEIGHTS}. Join the texts "
                "into plain blocks."
            )
        rows, eligible = Ragged.of_array(batch["input_ids"]), self.eligible(batch).ravel()
        numbers = self.numbers(batch, rows, eligible, step)
        movable = stops = None
        if self.full_stops is not None:
            movable = masking.eligible(batch, ~self.vocabulary.is_delimiter).ravel()
            stops = self.full_stops.find(batch["input_ids"])
        drawn, order, hidden, empty = add_noise(
            rows,
            eligible,
            self.options.mixture,
            salt=step.salt,
            numbers=numbers,
            movable=movable,
            full_stops=stops,
        )
        targets = sources = hidden.values
        if order is not None:
            eligible, sources = eligible.take(order), order.take(targets)

        opens = np.empty(len(targets) + 1, bool)
        opens[1:-1] = targets[1:] - targets[:-1] > 1
        opens[hidden.bounds] = True
        spans = hidden.subset(opens[:-1].nonzero()[0])
        shown = np.full(len(targets), GONE)
        infills = self.options.infills
        shown[spans.values] = self.vocabulary.mask_id if infills else self._sentinels(spans, rows)
        return Masked(
            eligible,
            targets,
            np.full(len(targets), Treatment.MASKED, np.int8),
            rows.values.take(sources),
            shown,
            denoisers=drawn,
            order=order,
            inserted=self._insertions(batch, drawn, empty, room=hidden.sizes - spans.sizes),
        )

    def _sentinels(self, spans: Ragged, rows: Ragged) -> Array:
        """One for each span. A row skips those that its text holds, or its labels would mislead."""
        held = rows.subset(self._is_sentinel.take(rows.values).nonzero()[0])
        if not len(held.values):
            self.check_sentinels(spans.sizes.max(), len(self.sentinels))
            return self.sentinels[spans.ranks]
        numbers, in_text = np.arange(len(rows)), np.zeros((len(rows), len(self.sentinels)), bool)
        ascending = self.sentinels.argsort()
        places = self.sentinels.searchsorted(rows.values[held.values], sorter=ascending)
        in_text[held.spread(numbers), ascending[places]] = True
        free = len(self.sentinels) - in_text.sum(1)
        tightest = (spans.sizes - free).argmax()
        self.check_sentinels(spans.sizes[tightest], free[tightest])
        free_first = in_text.argsort(1, kind="stable")
        return self.sentinels[free_first[spans.spread(numbers), spans.ranks]]

    def _insertions(
        self, batch: Batch, drawn: Array, empty: Ragged, room: Array
    ) -> Insertions | None:
        """The prefixes, and a mask for each empty span while its row is no longer than it was."""
        if not (len(self.prefixes.values) or len(empty.values)):
            return None
        ids, real = batch["input_ids"], batch["attention_mask"] != 0
        rows, prefixes = np.arange(len(ids)), Ragged.of_sizes(self.prefixes.sizes[drawn])

        # A prefix follows the token that opens a row, such as BOS.
        first = real.argmax(1)
        first_ids = ids[rows, first]
        has_opening = self.vocabulary.is_delimiter[first_ids] & ~self._is_sentinel[first_ids]
        has_opening &= real.sum(1) > 1
        text_starts = rows * ids.shape[1] + np.where(has_opening, first + 1, first)
        prefix_ids = self.prefixes.values[prefixes.ranges(self.prefixes.starts[drawn])]

        fits = empty.ranks < empty.spread(room)
        masks = np.full(np.count_nonzero(fits), self.vocabulary.mask_id or 0)

        sequences = np.concatenate([prefixes.spread(rows), empty.spread(rows)[fits]])
        positions = np.concatenate([prefixes.spread(text_starts), empty.values[fits]])
        inserted = np.concatenate([prefix_ids, masks])
        order = sequences.argsort(kind="stable")
        return Insertions(sequences[order], positions[order], inserted[order])

    def longest(self, tokens: Array) -> tuple[Array, Array]:
        """The longest inputs that so many eligible tokens can give, and the most spans in them."""
        inputs, spans = [], []
        for denoiser, prefix in zip(self.options.mixture, self.prefixes.sizes, strict=True):
            due = denoiser.rate * tokens
            for hidden in np.stack([np.floor(due + 1e-9), np.ceil(due - 1e-9)]).astype(np.int64):
                spans.append(span_counts(tokens, hidden, denoiser.tokens_per_span))
                inputs.append(prefix + tokens - hidden + spans[-1])
        return np.max(inputs, axis=0), np.max(spans, axis=0)

    def check_sentinels(self, spans: int, free: int) -> None:
        if spans > free and not self.options.infills:
            which = " that are not part of its text" if free < len(self.sentinels) else ""
            raise ValueError(
                f"A row needs {spans:,} sentinels, and there are {free:,}{which}. Use shorter "
                "rows, a lower rate or a larger mean_span_length."
            )

    @cached_property
    def _is_sentinel(self) -> Array:
        return self.vocabulary.table(self.sentinels)


def _marks(
    options: SpanOptions, tokenizer: PreTrainedTokenizerBase | None
) -> tuple[tuple[int, ...], int]:
    """The sentinels and the closing token: those that were given, or else the tokenizer's."""
    sentinels, closing = options.sentinel_ids, options.closing_token_id
    if tokenizer is not None:
        sentinels = sentinels_of(tokenizer) if sentinels is None else sentinels
        ends = (closing, tokenizer.eos_token_id, tokenizer.sep_token_id)
        closing = next((each for each in ends if each is not None), None)
    if not sentinels:
        raise ValueError(
            f"There are no sentinels, such as T5's {SENTINEL.format(0)}. Add them to the "
            "tokenizer, name them in sentinel_ids, or set infilling=True for BART's format."
        )
    if closing is None or closing in sentinels:
        raise ValueError("The labels need a closing token of their own. Set closing_token_id.")
    return tuple(sentinels), closing


def _prefixes(
    options: SpanOptions,
    vocabulary: Vocabulary,
    tokenizer: PreTrainedTokenizerBase | None,
    sentinels: Sequence[int],
) -> Ragged:
    by_mode: dict[str | None, Sequence[int]] = {}
    for mode, prefix in dict(options.mode_prefixes or ()).items():
        if not isinstance(prefix, str):
            by_mode[mode] = prefix
        elif tokenizer is None:
            raise ValueError(f"With no tokenizer, give the prefix {prefix!r} as a list of ids.")
        else:
            by_mode[mode] = tokenizer(prefix, add_special_tokens=False)["input_ids"]
        vocabulary.check("mode_prefixes", by_mode[mode])
        if {vocabulary.unknown_id, *sentinels} & {*by_mode[mode]}:
            raise ValueError(
                f"The prefix {prefix!r} holds a sentinel or a token that the tokenizer does not "
                "know. Choose another, or add it to the tokenizer."
            )
    prefixes = [np.array(by_mode.get(each.mode, ()), np.int64) for each in options.mixture]
    return Ragged.of_sizes(np.array([*map(len, prefixes)]), np.concatenate(prefixes))


def _full_stops(
    options: SpanOptions, vocabulary: Vocabulary, tokenizer: PreTrainedTokenizerBase | None
) -> FullStops | None:
    if not any(each.shuffle_sentences for each in options.mixture):
        return None
    if options.full_stop_ids is not None:
        vocabulary.check("full_stop_ids", options.full_stop_ids)
        return FullStops(*map(vocabulary.table, (options.full_stop_ids, (), ())))
    if tokenizer is None:
        raise ValueError(
            "With no tokenizer, shuffling needs the full_stop_ids that end a sentence."
        )
    return FullStops.of(tokenizer)
