"""What every collator does: pad a batch, and have it masked for the step that it serves."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from transformers.tokenization_utils_base import BatchEncoding, PreTrainedTokenizerBase

from ..batches.padding import Padding, pad_examples
from ..batches.reading import to_numpy
from ..checks import integer
from ..columns import GUIDE_COLUMNS, IGNORE_INDEX, LOSS_WEIGHTS, PACKED, Batch
from ..masking import Masked
from ..ragged import Array
from ..vocabulary import Snapshot, Spellings, Vocabulary
from .options import Options
from .plan import Plan
from .randomness import Fixed, Fresh, PerEpoch, Randomness, Step, hashed
from .saving import Saving
from .stock import LikeStockDataclass, own_class

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(eq=False, repr=False)
class Collator(LikeStockDataclass, Saving):
    """A subclass inherits its options as fields, and implements `_masked_columns`."""

    __slots__ = ("__dict__", "__weakref__", "_step")  # a view shares all but its step: see `at`

    tokenizer: PreTrainedTokenizerBase = field(
        metadata={"help": "The tokenizer that made the ids. `from_ids` does without one."}
    )

    # A subclass's fields are some of these options. The others keep their defaults.
    options_type: ClassVar[type[Options]] = Options
    plan_type: ClassVar[type[Plan]] = Plan
    keeps_positions: ClassVar[bool] = True  # a label stands where its token stood
    _snapshot: ClassVar[Snapshot | None] = None
    _plan: ClassVar[Plan | None] = None
    _ids: ClassVar[Vocabulary]  # where there is no tokenizer

    @classmethod
    def from_ids(
        cls,
        *,
        vocab_size: int,
        pad_token_id: int | None,
        mask_token_id: int | None,
        special_token_ids: Iterable[int] = (),
        **options: Any,
    ) -> Self:
        """A collator for ids that have no transformers tokenizer.

        Args:
            vocab_size: The ids run from 0 to one less than this.
            pad_token_id: What pads the rows.
            mask_token_id: What hides a target.
            special_token_ids: More ids that are never targets or random replacements.
            options: Any other arguments of the constructor.
        """
        vocabulary = Vocabulary.from_ids(vocab_size, pad_token_id, mask_token_id, special_token_ids)
        return cls(vocabulary, **options)

    # A call: pad, then mask. `kind` is "pt" or "np".

    def __call__(self, features: Any, return_tensors: str | None = None) -> BatchEncoding:
        """Collate examples into a masked batch: `mask(pad(features))`.

        Args:
            features: A list of rows or a dict of columns. They are never changed.
            return_tensors: "pt" or "np", in place of the collator's own option.

        Returns:
            `input_ids`, `attention_mask`, `labels` and the examples' other columns.
        """
        kind = return_tensors or self.options.return_tensors
        if kind not in ("pt", "np"):
            raise ValueError(f"return_tensors must be one of ('pt', 'np'), got {kind!r}.")
        return self.torch_call(features) if kind == "pt" else self.numpy_call(features)

    def torch_call(self, examples: Any) -> BatchEncoding:
        return self._collate(examples, "pt")

    def numpy_call(self, examples: Any) -> BatchEncoding:
        return self._collate(examples, "np")

    def _collate(self, examples: Any, kind: str) -> BatchEncoding:
        if self.overrides("pad", "mask"):
            return self._collate_through_overrides(examples, kind)
        # Nobody sees the batch between the halves, so it stays in NumPy and is masked in place.
        plan = self.plan
        batch = self._padded(examples, plan.vocabulary)
        return finished(self._masked(batch, plan, kind), plan, kind)

    def _collate_through_overrides(self, examples: Any, kind: str) -> BatchEncoding:
        if kind == self.options.return_tensors:
            return self.mask(self.pad(examples))
        return finished(self.mask(exported(self.pad(examples), kind)), self.plan, kind)

    def pad(self, examples: Any) -> BatchEncoding:
        """The first half of a call. A subclass may override it.

        Args:
            examples: A list of rows or a dict of columns.

        Returns:
            The truncated and padded batch, still with the columns that guide the masking.
        """
        return exported(self._padded(examples, self.vocabulary), self.options.return_tensors)

    def mask(self, batch: Mapping[str, Any]) -> BatchEncoding:
        """The second half of a call. A subclass may override it.

        Args:
            batch: What `pad` returned. It is not changed.

        Returns:
            The batch with masked `input_ids` and with `labels`, less the columns that guided it.
        """
        plan, kind = self.plan, "pt" if torch.is_tensor(batch["input_ids"]) else "np"
        arrays = dict(exported(batch, "np"))
        arrays["input_ids"] = arrays["input_ids"].copy()
        plan.vocabulary.check("input_ids", arrays["input_ids"])
        masked = self._masked(dict(arrays), plan, kind)
        # A column that masking has left alone stays the caller's own tensor.
        for name in masked.keys() & batch.keys() - {"input_ids"}:
            if masked[name] is arrays[name]:
                masked[name] = batch[name]
        return finished(masked, plan, self.options.return_tensors)

    def _padded(self, examples: Any, vocabulary: Vocabulary) -> dict[str, Any]:
        batch = pad_examples(examples, vocabulary, self._padding())
        if self.options.packed is not None:
            _mark_packing(batch, self.options.packed)
        return batch

    def _masked(self, batch: dict[str, Any], plan: Plan, kind: str) -> dict[str, Any]:
        plan.refuse_masked_rows(batch)
        return without_guides(self._masked_columns(batch, plan, kind))

    def _masked_columns(self, batch: dict[str, Any], plan: Plan, kind: str) -> dict[str, Any]:
        """A padded batch -> a model's inputs. It may overwrite the dict and its `input_ids`."""
        raise NotImplementedError

    def decide(self, batch: Batch) -> Masked:
        """Every decision that masking makes for a padded NumPy batch. `explain` shows these."""
        plan = self.plan
        plan.vocabulary.check("input_ids", batch["input_ids"])
        return plan.decide(batch, self._next_step(batch))

    def _decisions(self, batch: Batch, plan: Plan) -> Masked:
        """`decide`, for ids that are checked already."""
        if self.overrides("decide"):
            return self.decide(batch)
        return plan.decide(batch, self._next_step(batch))

    def _padding(self) -> Padding:
        options, tokenizer = self.options, self.tokenizer
        shape = options.max_length, options.padding == "max_length", options.pad_to_multiple_of
        if tokenizer is None:
            return Padding(*shape)
        own_pad = None if type(tokenizer).pad is PreTrainedTokenizerBase.pad else tokenizer.pad
        is_left = tokenizer.padding_side == "left"
        return Padding(*shape, is_left, tokenizer.pad_token_type_id, own_pad)

    # The step that seeds a batch's masks: from `randomness`, or from a Trainer through `at`

    def fixed(self, seed: int = 0) -> Self:
        """A copy for evaluation, with which an example always gets the same mask.

        Args:
            seed: Picks one of the sets of fixed masks.
        """
        return self._with(Fixed(integer("seed", seed)))

    def per_epoch(self, seed: int | None = None) -> Self:
        """A copy with which a mask depends only on the seed, the example and `set_epoch`.

        Args:
            seed: By default the collator's own, or else torch's.
        """
        if seed is None:
            seed = torch.initial_seed() if self.options.seed is None else self.options.seed
        other = self._with(PerEpoch(integer("seed", seed)))
        other.seed = int(seed)  # so that it is saved, and a Trainer keeps it
        return other

    def set_epoch(self, epoch: int) -> None:
        """Start an epoch, here and in the workers. Call it before iterating over the loader.

        Args:
            epoch: Its number.
        """
        if not isinstance(self.randomness, PerEpoch):
            raise ValueError("set_epoch works on the copy that collator.per_epoch() returns.")
        self.randomness.set_epoch(epoch)

    def at(self, step: Step) -> Self:
        """This very collator, told which step it serves. The view shares every attribute."""
        view = object.__new__(type(self))
        view.__dict__, view._step = self.__dict__, step
        return view

    def _with(self, randomness: Randomness) -> Self:
        other = copy.copy(self)
        other.randomness = randomness
        if hasattr(other, "_step"):
            del other._step
        return other

    def _next_step(self, batch: Batch) -> Step:
        ids = batch["input_ids"]
        rows = ids.size // ids.shape[-1]
        step: Step | None = getattr(self, "_step", None)
        if step is None:
            if self.options.rate_schedule and not isinstance(self.randomness, Fixed):
                raise ValueError(
                    "Only MLMTrainer follows rate_schedule, with this collator as its "
                    "data_collator. Use it, drop the schedule, or take collator.fixed() to mask at "
                    "mlm_probability."
                )
            return self.randomness.step(self.options.seed, rows)
        if step.examples is not None and len(step.examples) != rows:  # a subclass made other rows
            return Step(hashed(step.salt, step.examples[0]), np.arange(rows), step.progress)
        return step

    # From the attributes to the plan. They are checked at the next use, so that two which depend on
    # each other can be changed one after the other.

    def __post_init__(self) -> None:
        if self.tokenizer is None and getattr(self, "_ids", None) is None:
            name = type(self).__name__
            raise TypeError(f"Expected a tokenizer, got None. {name}.from_ids does without.")
        self.randomness: Randomness = vars(self).get("randomness", Fresh())
        options = self.plan.options  # built now, so that errors come early and workers inherit it
        vars(self).update({name: getattr(options, name) for name in self.option_names()})

    @classmethod
    @cache
    def option_names(cls) -> tuple[str, ...]:
        own = getattr(own_class(cls), "__dataclass_fields__", ())
        return tuple(option.name for option in fields(cls.options_type) if option.name in own)

    @cached_property
    def options(self) -> Options:
        return self.options_type(**{name: getattr(self, name) for name in self.option_names()})

    @property
    def vocabulary(self) -> Vocabulary:
        return self._ids if self.tokenizer is None else self._read_tokenizer().vocabulary

    @property
    def spellings(self) -> Spellings | None:
        return None if self.tokenizer is None else self._read_tokenizer().spellings

    @property
    def plan(self) -> Plan:
        """The frozen options and tables. A new one is made whenever either has changed."""
        plan, options, vocabulary = self._plan, self.options, self.vocabulary
        if plan is None or plan.options is not options or plan.vocabulary is not vocabulary:
            plan = vars(self)["_plan"] = self._new_plan(options, vocabulary)
        return plan

    def _new_plan(self, options: Options, vocabulary: Vocabulary) -> Plan:
        spellings = None if options.unit == "token" else self.spellings
        return self.plan_type.of(options, vocabulary, spellings)

    def _read_tokenizer(self) -> Snapshot:
        snapshot = self._snapshot
        if snapshot is None or not snapshot.holds_for(self.tokenizer):
            snapshot = Snapshot(self.tokenizer, with_spellings=self.options.unit != "token")
            vars(self)["_snapshot"] = snapshot
        return snapshot

    def __repr__(self) -> str:
        defaults = asdict(self.options_type())
        changed = {k: v for k, v in asdict(self.options).items() if v != defaults[k]}
        settings = "".join(f", {name}={value!r}" for name, value in changed.items())
        return f"{type(self).__name__}(vocab_size={self.vocabulary.size}{settings})"


def exported(batch: Mapping[str, Any], kind: str) -> BatchEncoding:
    """The batch with its arrays as tensors ("pt"), or its tensors as arrays ("np")."""
    encoding = BatchEncoding()
    columns = encoding.data  # the constructor would copy a dict through several layers of Python
    for name, values in batch.items():
        if kind == "pt":
            columns[name] = torch.from_numpy(values) if type(values) is np.ndarray else values
        else:
            columns[name] = to_numpy(values) if torch.is_tensor(values) else values
    return encoding


def without_guides(batch: dict[str, Any]) -> dict[str, Any]:
    """Drop the columns that only guide the masking, such as `word_ids`."""
    for name in GUIDE_COLUMNS:
        batch.pop(name, None)
    return batch


def finished(batch: Mapping[str, Any], plan: Plan, kind: str) -> BatchEncoding:
    encoding = exported(batch, kind)
    if plan.label_pad != IGNORE_INDEX or LOSS_WEIGHTS in batch or "position_ids" in batch:
        from .guards import guard  # an ordinary batch needs none

        guard(encoding.data, plan.label_pad)
    return encoding


def _mark_packing(batch: dict[str, Array], packed: bool) -> None:
    if "position_ids" not in batch:
        if packed:
            raise ValueError("packed=True needs the position_ids that pack_dataset writes.")
    elif packed or PACKED not in batch or not batch[PACKED].any():
        batch[PACKED] = np.full(len(batch["input_ids"]), packed, np.int64)
    else:
        raise ValueError(
            "pack_dataset packed these rows, so with packed=False their sequences would attend to "
            "each other. Drop packed=False, or use the dataset without packing."
        )
