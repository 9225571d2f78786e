"""`compare`: several models on the same fixed masks, and the report of their differences."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm
from xxhash import xxh3_64_intdigest

from ..batches.reading import as_rows
from ..checks import integer
from ..columns import IGNORE_INDEX, MAX_ROW_LENGTH
from ..fast.batch_layout import position_limit
from ..fast.install import unwrapped
from ..models.loading import load_masked_lm, own_tokenizer
from ..models.predict import check_ids_fit, predicting
from ..stats import Interval, describe_cut, listed, mean_per_token, table
from ..vocabulary import spelled
from .metrics import Ledger, Measurement, Sums
from .report import Report
from .score import score

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from transformers import PreTrainedTokenizerBase

    from ..collators.mlm import MLMCollator

_USE_SCORE = (
    "Losses per token cannot be compared across tokenizers. Use score with each model's own, and "
    "compare pseudo_perplexity_per_word."
)


def compare(
    models: Mapping[str, Any],
    collator: MLMCollator,
    examples: Any,
    *,
    seeds: int = 3,
    batch_size: int = 16,
    progress: bool = True,
) -> ModelComparison:
    """Measure models on the same masks, and say whether they differ by more than chance.

    Args:
        models: Two or more, by name. Each is a model, or a folder or Hub name to load when its turn
            comes. The first is the one that the others are held against.
        collator: An `MLMCollator` or `DiffusionCollator` with the tokenizer that they all share.
        examples: Rows, lists of ids, a dataset, a dict of columns, or texts, which are truncated.
        seeds: How many fixed masks each example gets.
        batch_size: The examples in a batch. It has no effect on the result.
        progress: Show a progress bar, if the work takes more than a moment.

    Returns:
        A report that prints and plots. `report[name]` has a model's `loss` and `accuracy`,
        `report.differences[name]` has them less the first model's, and `report.verdict` is a
        sentence.

    >>> from transformers import BertConfig, BertForMaskedLM
    >>> from mlm_collator import MLMCollator
    >>> model = BertForMaskedLM(BertConfig(vocab_size=50, hidden_size=12, num_hidden_layers=1))
    >>> collator = MLMCollator.from_ids(vocab_size=50, pad_token_id=0, mask_token_id=1)
    >>> rows = [list(range(start, start + 20)) for start in range(2, 12)]
    >>> compare({"a": model, "b": model}, collator, rows).verdict
    'There is no clear difference between a and b.'
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ValueError('compare takes two or more models by name: {"before": a, "after": b}.')
    if not (getattr(collator, "keeps_positions", False) and collator.options.mlm):
        raise TypeError("compare needs an MLMCollator that masks, or a DiffusionCollator.")
    seeds, batch_size = integer("seeds", seeds, 1), integer("batch_size", batch_size, 1)
    _check_tokenizers(models, collator)
    examples = listed(examples)
    rows = as_rows(examples, collator.tokenizer)
    read = describe_cut(examples, rows, collator.tokenizer, collator.max_length)

    measurements = {}
    for name, given in models.items():
        model = given if isinstance(given, nn.Module) else load_masked_lm(os.fspath(given))
        check_ids_fit(model, collator.vocabulary.size - 1, str(name))
        _check_length(model, rows, collator, str(name))
        batches = tqdm(
            _batches(collator, rows, seeds, batch_size),
            f"Measuring {name}",
            seeds * math.ceil(len(rows) / batch_size),
            disable=not progress,
            delay=1,
        )
        measurements[str(name)] = _measure(model, batches)
    return ModelComparison(measurements, read, seeds, partial(spelled, collator.tokenizer))


def _batches(
    collator: MLMCollator, rows: list[Any], seeds: int, size: int
) -> Iterator[dict[str, Any]]:
    for seed in range(seeds):
        fixed = collator.fixed(seed)
        fixed.label_pad, fixed.return_tensors = IGNORE_INDEX, "pt"
        for at in range(0, len(rows), size):
            batch = fixed(rows[at : at + size])
            if (batch["labels"] != IGNORE_INDEX).any():
                yield {name: values for name, values in batch.items() if torch.is_tensor(values)}


def _check_length(model: nn.Module, rows: list[Any], collator: MLMCollator, name: str) -> None:
    plain = (row["input_ids"] if isinstance(row, dict) else row for row in rows if not _packed(row))
    longest = min(max(map(len, plain), default=0), collator.max_length or MAX_ROW_LENGTH)
    limit = position_limit(model)
    if limit and longest > limit:
        raise ValueError(
            f"{name} takes {limit:,} tokens, and an example has {longest:,}. Set max_length."
        )


def _packed(row: Any) -> bool:
    return isinstance(row, dict) and "position_ids" in row


def _measure(model: nn.Module, batches: Any) -> Measurement:
    ledger = Ledger()
    with predicting(model) as predictor:
        for batch in batches:
            ledger.add(Measurement.of_batch(batch, *predictor.scores(batch)))
    if not ledger.parts:
        raise ValueError("No example got a target, so there is nothing to compare.")
    return Measurement.joined(ledger.parts)


def _check_tokenizers(models: Mapping[str, Any], collator: MLMCollator) -> None:
    """Refuse models whose saved tokenizers differ, or failing those, whose vocabulary sizes do."""
    size, tokenizer = collator.vocabulary.size, collator.tokenizer
    vocabulary = None if tokenizer is None else tokenizer.get_vocab()
    ids, unverified = {}, False
    for name, given in models.items():
        is_loaded = isinstance(given, nn.Module)
        config = getattr(unwrapped(given), "config", None) if is_loaded else None
        source = getattr(config, "name_or_path", "") if is_loaded else os.fspath(given)
        own = own_tokenizer(source) if source and vocabulary else None
        if known := getattr(config, "vocab_size", None):
            ids[name] = known
        if own is None or vocabulary is None:
            fits = ids.get(name, size) >= size
            unverified = True
        else:  # tokens may have been added since it was loaded
            fits = own.get_vocab().items() <= vocabulary.items() and ids.get(name, len(own)) >= size
        if not fits:
            raise ValueError(f"{name} has another tokenizer than the collator. {_USE_SCORE}")
    if unverified and len(set(ids.values())) > 1:
        sizes = ", ".join(f"{name} {count:,}" for name, count in ids.items())
        raise ValueError(f"The models' vocabularies differ in size ({sizes}). {_USE_SCORE}")


def measure_per_byte(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, texts: list[str], *, progress: bool
) -> Measurement:
    """A loss that pairs across tokenizers: the pseudo-log-likelihood of whole words, per byte."""
    scores = score(model, tokenizer, texts, within_word=True, progress=progress)
    keys = np.array([text_key(text) for text in texts])
    sizes = np.array([len(text.encode()) for text in texts])
    by_text = Sums.by_key(keys, sizes, -scores.log_likelihoods, np.zeros(len(texts)))
    return Measurement(by_text, Sums(*np.zeros((4, 0))))


def text_key(text: str) -> int:
    return xxh3_64_intdigest(text.encode()) >> 1


_PRIOR_TARGETS = 10  # tokens rank as if each had this many more targets that did not change


class TokenChange(NamedTuple):
    token: str
    loss: float  # the mean change at its targets
    targets: int


@dataclass(frozen=True, eq=False)
class Difference:
    """The second model minus the first, on the same targets. A negative loss is a gain."""

    names: tuple[str, str]
    first: Measurement
    second: Measurement
    spell: Callable[[int], str] = str
    unit: str = "nats"

    def __post_init__(self) -> None:
        if not self.first.pairs_with(self.second):
            raise ValueError("The two were not measured on the same examples and masks.")

    @cached_property
    def loss(self) -> Interval:
        first, second = self.first.examples, self.second.examples
        return mean_per_token(second.losses - first.losses, first.targets)

    @cached_property
    def accuracy(self) -> Interval:
        first, second = self.first.examples, self.second.examples
        return mean_per_token(second.correct - first.correct, first.targets)

    @property
    def winner(self) -> str | None:
        """The name of the model with the lower loss, if the difference is clear."""
        first, second = self.names
        if not self.loss.is_clear:
            return None
        return second if self.loss.value < 0 else first

    @property
    def verdict(self) -> str:
        first, second = self.names
        if self.winner is None:
            return f"There is no clear difference between {first} and {second}."
        word, direction = ("better", "lower") if self.loss.value < 0 else ("worse", "higher")
        amount = f"{abs(self.loss.value):.3g} ± {self.loss.margin:.2g}"
        return f"{second} is {word} than {first}: its loss is {direction} by {amount} {self.unit}."

    def gained(self, count: int = 8) -> list[TokenChange]:
        """The tokens whose loss fell most. One that was seldom a target must fall further."""
        return self._changes(-1, count)

    def lost(self, count: int = 8) -> list[TokenChange]:
        return self._changes(1, count)

    def _changes(self, sign: int, count: int) -> list[TokenChange]:
        ids, targets = self.first.tokens.keys, self.first.tokens.targets
        changes = self.second.tokens.losses - self.first.tokens.losses
        ranked = np.argsort(-sign * changes / (targets + _PRIOR_TARGETS), kind="stable")[:count]
        return [
            TokenChange(
                self.spell(int(ids[at])), float(changes[at] / targets[at]), int(targets[at])
            )
            for at in ranked
            if sign * changes[at] > 0
        ]

    def token_table(self, count: int = 8) -> str:
        rows = []
        by_title = {"gained most": self.gained(count), "lost most": self.lost(count)}
        for title, changes in by_title.items():
            if changes:
                rows.append([title, "loss", "targets"])
            rows += [[f"  {c.token}", f"{c.loss:+.3f}", f"{c.targets:,}"] for c in changes]
        return table(rows)


@dataclass(frozen=True, repr=False, eq=False)
class ModelComparison(Report[Measurement, Difference]):
    """Each model's `loss` and `accuracy` by its name. It prints as tables."""

    read: str  # how many examples there were, and how many were cut
    seeds: int
    spell: Callable[[int], str] = str

    def difference(self, first: str, second: str) -> Difference:
        return Difference((first, second), self[first], self[second], self.spell)

    def plot(self) -> Figure:
        return plot_differences(list(self.differences.values()))

    def __repr__(self) -> str:
        first = next(iter(self))
        rows = [["(± 95% interval)", "loss", "accuracy"]]
        rows += [[name, f"{m.loss:.3f}", f"{m.accuracy:.1%}"] for name, m in self.items()]
        pairs = {f"{name} - {first}": pair for name, pair in self.differences.items()}
        rows += [[name, f"{d.loss:+.3f}", f"{d.accuracy:+.1%}"] for name, d in pairs.items()]
        targets = f"{self[first].examples.targets.sum():,.0f} targets"
        method = f"{self.read}, {self.seeds} mask seed(s), {targets}"
        tokens = [f"{name}\n{text}" for name, d in pairs.items() if (text := d.token_table())]
        return "\n\n".join([f"{method}\n{table(rows)}", *tokens, self.verdict])


def plot_differences(differences: Sequence[Difference]) -> Figure:
    """A row for each pair: the change in loss with its interval, and the tokens that moved most."""
    import matplotlib.pyplot as plt  # only now, as it takes a second

    figure, rows = plt.subplots(
        len(differences), 2, figsize=(9, 4 * len(differences)), squeeze=False, layout="constrained"
    )
    plt.close(figure)
    for (overall, tokens), difference in zip(rows, differences, strict=True):
        (first, second), loss = difference.names, difference.loss
        margin = loss.margin if np.isfinite(loss.margin) else None
        overall.errorbar(0, loss.value, margin, fmt="o", capsize=8)
        overall.axhline(0, color="grey", linewidth=0.8)
        overall.set(xticks=[], ylabel="change in loss (nats), with its 95% interval")
        overall.set_title(f"{second} less {first}: {loss:+.3f}", parse_math=False, wrap=True)

        changes = [*difference.gained(), *reversed(difference.lost())]
        colours = ["C0" if change.loss < 0 else "C3" for change in changes]
        tokens.barh(range(len(changes)), [change.loss for change in changes], color=colours)
        tokens.set_yticks(range(len(changes)), [c.token for c in changes], parse_math=False)
        tokens.invert_yaxis()
        tokens.set(xlabel="change in loss (nats)", title="Tokens that gained and lost most")
        for axes in (overall, tokens):
            axes.spines[["top", "right"]].set_visible(False)
    return figure
