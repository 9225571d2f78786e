"""Base class of the collators. It holds the options, pads a batch and masks it.

A call is `mask(pad(examples))`, and takes one of these routes:

    fused        `MLMCollator` with no method overridden: pads and masks in NumPy, in one go.
    two halves   Any other collator, or a subclass: `pad`, then `mask`, which may be overridden.
    stock hook   A subclass that overrides `torch_mask_tokens`: `mask` hands it the padded ids.
    scheduled    Under a rate schedule the loader calls only `pad`, and `MLMTrainer` calls `mask`.

Each ends in `Plan.decide`, which depends only on the batch and a `Step`. The step comes from the
collator's `randomness`, or from a Trainer through `at`. Last, `guard` marks the tensors that a
plain model would misread.
"""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cache, cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

import numpy as np
import torch
from transformers.tokenization_utils_base import BatchEncoding, PreTrainedTokenizerBase

from .. import hub
from ..batches.padding import Padding, pad_examples
from ..batches.reading import to_numpy
from ..checks import integer
from ..columns import GUIDE_COLUMNS, PACKED, Batch
from ..masking import Masked
from ..ragged import Array
from ..vocabulary import Snapshot, Spellings, Vocabulary
from .guards import guard
from .options import Options
from .plan import Plan
from .randomness import Fixed, Fresh, PerEpoch, Randomness, Step, hashed

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo
    from typing_extensions import Self

_Class = TypeVar("_Class", bound=type)
_OWN_CLASSES: list[type] = []
_OWN_METHODS: set[object] = set()
_ROWS, _LENGTH = 2000, 128  # of the sample on which a card's rates are measured


def collator_class(cls: _Class) -> _Class:
    """Marks a collator of this package, and writes the `Args` of its docstring from its fields.

    Its methods are noted now, so that a later assignment to the class counts as an override too.
    """
    _OWN_CLASSES.append(cls)
    _OWN_METHODS.update(method for _, method in inspect.getmembers(cls, inspect.isfunction))
    described = [each for each in fields(cast(Any, cls)) if "help" in each.metadata]
    described.sort(key=lambda each: each.kw_only is True)  # as in the signature
    arguments = "".join(f"    {each.name}: {each.metadata['help']}\n" for each in described)
    cls.__doc__ = inspect.cleandoc(cls.__doc__ or "").replace(">>>", f"Args:\n{arguments}\n>>>", 1)
    return cls


def own_class(cls: type) -> type:
    """The collator of this package that `cls` is, or derives from."""
    return next((each for each in cls.__mro__ if each in _OWN_CLASSES), cls)


class Lineage:
    """A last field, which brings a collator's other state through `dataclasses.replace`.

    `replace` reads every field of the original, and passes it to the constructor.
    """

    def __get__(self, collator: Collator | None, owner: type) -> Any:
        if collator is None:
            return None  # the field's default
        state = {name: getattr(collator, name, None) for name in ("unit", "randomness", "_ids")}
        return SimpleNamespace(**state)

    def __set__(self, collator: Any, original: SimpleNamespace | None) -> None:
        # As for a copy, the calls of the two are counted together, so they never share a mask.
        collator.randomness = Fresh() if original is None else original.randomness
        if original is not None:
            vars(collator).setdefault("_ids", original._ids)


@dataclass(eq=False, repr=False)
class Collator:
    """A subclass inherits its options as fields, and turns a padded batch into a model's inputs."""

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

    # Collating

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
        return self._call(examples, "pt")

    def numpy_call(self, examples: Any) -> BatchEncoding:
        return self._call(examples, "np")

    def _call(self, examples: Any, kind: str) -> BatchEncoding:
        if kind == self.options.return_tensors:
            return self.mask(self.pad(examples))
        return self._guarded(exported(self.mask(exported(self.pad(examples), kind)), kind))

    def pad(self, examples: Any) -> BatchEncoding:
        """The first half of a call. A subclass may override it.

        Args:
            examples: A list of rows or a dict of columns.

        Returns:
            The truncated and padded batch, still with the columns that guide the masking.
        """
        return exported(self._padded(examples, self.vocabulary), self.options.return_tensors)

    def _padded(self, examples: Any, vocabulary: Vocabulary) -> dict[str, Any]:
        batch = pad_examples(examples, vocabulary, self._padding())
        if self.options.packed is not None:
            _mark_packing(batch, self.options.packed)
        return batch

    def mask(self, batch: Mapping[str, Any]) -> BatchEncoding:
        """The second half of a call. A subclass may override it.

        Args:
            batch: What `pad` returned. It is not changed.

        Returns:
            The batch with masked `input_ids` and with `labels`, less the columns that guided it.
        """
        kind = "pt" if torch.is_tensor(batch["input_ids"]) else "np"
        arrays = {name: to_numpy(v) if torch.is_tensor(v) else v for name, v in batch.items()}
        self.plan.refuse_masked_rows(arrays)
        columns = self._passed_on(batch) | self._masked_columns(arrays, kind)
        return self._guarded(exported(columns, self.options.return_tensors))

    def _guarded(self, batch: BatchEncoding) -> BatchEncoding:
        guard(batch.data, self.plan.label_pad)
        return batch

    def _passed_on(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {name: values for name, values in batch.items() if name not in GUIDE_COLUMNS}

    def _masked_columns(self, batch: Batch, kind: str) -> dict[str, Any]:
        raise NotImplementedError

    def overrides(self, *methods: str) -> bool:
        """Whether a subclass or an assignment has replaced any of these methods."""
        for name in methods:
            function = getattr(getattr(self, name, None), "__func__", None)
            if function not in _OWN_METHODS and hasattr(self, name):
                return True
        return False

    def decide(self, batch: Batch) -> Masked:
        """Every decision that masking makes for a padded NumPy batch. `explain` shows these."""
        return self._decide(self.plan, batch)

    def _decide(self, plan: Plan, batch: Batch) -> Masked:
        ids = batch["input_ids"]
        plan.vocabulary.check("input_ids", ids)
        return plan.decide(batch, self._next_step(ids.size // ids.shape[-1]))

    def _padding(self) -> Padding:
        options, tokenizer = self.options, self.tokenizer
        shape = options.max_length, options.padding == "max_length", options.pad_to_multiple_of
        if tokenizer is None:
            return Padding(*shape)
        own = None if type(tokenizer).pad is PreTrainedTokenizerBase.pad else tokenizer.pad
        return Padding(*shape, tokenizer.padding_side == "left", tokenizer.pad_token_type_id, own)

    # Steps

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
        seeds = (seed, self.options.seed, torch.initial_seed())
        seed = integer("seed", next(each for each in seeds if each is not None))
        other = self._with(PerEpoch(seed))
        other.seed = seed  # so that it is saved, and a Trainer keeps it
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

    def _next_step(self, rows: int) -> Step:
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

    # Settings. They are plain attributes, checked at the next use, so that two which depend on each
    # other can be changed one after the other.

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

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.option_names():
            vars(self).pop("options", None)
        elif name == "tokenizer" and isinstance(value, Vocabulary):
            vars(self)["_ids"], value = value, None
        elif name == "tokenizer" and value is None and self._snapshot is not None:
            vars(self)["_ids"] = self._snapshot.vocabulary
        super().__setattr__(name, value)

    # Saving, publishing and loading. `hub` does the work.

    def settings(self) -> hub.Settings:
        """What `mlm_collator.json` holds."""
        options = {name: getattr(self.options, name) for name in self.option_names()}
        if (weights := options.get("token_weights")) is not None:
            options["token_weights"] = [*weights.items()]  # as pairs: JSON's keys are all text
        return hub.Settings.of(
            self._class_names(),
            options,
            self.vocabulary if self.tokenizer is None else self.tokenizer,
            fixed_seed=self.randomness.seed if type(self.randomness) is Fixed else None,
        )

    @classmethod
    def _class_names(cls) -> list[str]:
        """From this class up to the one of this package that it derives from."""
        return [each.__name__ for each in cls.__mro__ if issubclass(each, own_class(cls))]

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *, include_code: bool = False
    ) -> None:
        """Write the settings and the tokenizer. A model's files in the folder stay as they are.

        Args:
            save_directory: The folder, which is made if need be.
            include_code: Also write this package's source, so that pip can install the folder.
        """
        hub.save(self.settings(), self.tokenizer, save_directory, include_code=include_code)

    def push_to_hub(self, repo_id: str, **arguments: Any) -> CommitInfo:
        """Publish the settings, the tokenizer and a card, in one commit.

        Args:
            repo_id: The repository, which is made if need be.
            arguments: `private`, `token`, `revision`, `subfolder`, `commit_message`, `create_pr`
                and `include_code`.
        """
        facts = hub.Facts(
            own_class(type(self)).__name__, self.vocabulary.size, self._delivered_rates()
        )
        return hub.push(self.settings(), self.tokenizer, facts, repo_id, **arguments)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **arguments: Any
    ) -> Self:
        """Load a collator, running none of the code that lies beside it.

        Args:
            pretrained_model_name_or_path: A folder or a Hub repository.
            arguments: `revision`, `subfolder`, `token`, `cache_dir`, `local_files_only` and
                `force_download`. Any argument of the constructor overrides what was saved.
        """
        where = {key: arguments.pop(key) for key in hub.LOCATION_ARGUMENTS if key in arguments}
        place = hub.Location.named(pretrained_model_name_or_path, **where)
        settings = hub.load_settings(place, cls.options_type, cls._class_names())
        tokenizer = arguments.pop("tokenizer", None)
        if tokenizer is None:
            tokenizer = settings.vocabulary or hub.load_tokenizer(place, settings)
        collator = cls(tokenizer, **cls._loaded_options(settings, tokenizer, arguments))
        return collator if settings.fixed_seed is None else collator.fixed(settings.fixed_seed)

    @classmethod
    def _loaded_options(
        cls, settings: hub.Settings, tokenizer: Any, overrides: dict[str, Any]
    ) -> dict[str, Any]:
        return settings.arguments(overrides)

    def _delivered_rates(self) -> tuple[str, str] | None:
        """How they were measured, and their table."""
        from ..inspection.audit import audit

        ordinary = np.setdiff1d(np.flatnonzero(self.plan.maskable), self.plan.marks)
        if not self.options.mlm or not len(ordinary):
            return None
        rows = np.random.default_rng(0).choice(ordinary, (_ROWS, _LENGTH)).tolist()
        places = list(range(_LENGTH))
        layout = {"word_ids": places} | ({"position_ids": places} if self.options.packed else {})
        method = f"Measured on {_ROWS:,} sequences of {_LENGTH} random tokens, each token a word."
        return method, str(audit(self.fixed(), [{"input_ids": row, **layout} for row in rows]))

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
