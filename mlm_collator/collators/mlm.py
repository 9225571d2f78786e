"""The Hugging Face face of the package: a stand-in for `DataCollatorForLanguageModeling`."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers.tokenization_utils_base import BatchEncoding

from .. import hub
from ..batches import padding as batching
from ..batches import reading as columns
from ..batches.reading import to_numpy
from ..checks import integer
from ..masking import Masked
from ..ragged import Array
from ..vocabulary import Spellings, Vocabulary, tokens_by_id
from ..vocabulary.conventions import spell
from .options import OPTION_NAMES, Options
from .plan import GUIDE_COLUMNS, Batch, Masker
from .randomness import Fixed, Fresh, PerEpoch, Randomness

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo
    from typing_extensions import Self

# The batch whose ids are with a subclass's `torch_mask_tokens`. That method's signature has no room
# for word ids or packed positions, so its call to `super()` finds them here.
_CURRENT_BATCH: ContextVar[Batch | None] = ContextVar("current_batch", default=None)


class MLMCollator:
    """Pads tokenized examples into a batch and masks it, at rates that hold in every sequence.

    The positional arguments are those of `DataCollatorForLanguageModeling`. Every argument is also
    an attribute, which may be changed between calls. `Options` describes each.

    >>> collator = MLMCollator.from_ids(
    ...     vocab_size=500, pad_token_id=2, mask_token_id=1, label_pad="pad", max_length=10,
    ...     padding="max_length", mlm_probability=1 / 3, mask_replace_prob=1, random_replace_prob=0,
    ... ).fixed(seed=2)
    >>> batch = collator([[22, 433, 190, 333, 355, 331]])
    >>> batch["input_ids"].tolist()
    [[22, 433, 1, 333, 1, 331, 2, 2, 2, 2]]
    >>> batch["labels"].tolist()
    [[2, 2, 190, 2, 355, 2, 2, 2, 2, 2]]
    """

    generator = None  # subclasses of the stock collator pass this to torch's samplers

    def __init__(
        self,
        tokenizer: Any,
        mlm: bool = True,
        whole_word_mask: bool = False,
        mlm_probability: float | None = 0.15,
        mask_replace_prob: float = 0.8,
        random_replace_prob: float = 0.1,
        pad_to_multiple_of: int | None = None,
        return_tensors: str = "pt",
        seed: int | None = None,
        *,
        strategy: str = "exact",
        label_pad: int | str = -100,
        unit: str = "token",
        min_predictions: int | None = None,
        max_predictions: int | None = None,
        max_length: int | None = None,
        padding: str = "longest",
        no_mask_tokens: Iterable[int] = (),
        random_tokens: Iterable[int] | None = None,
        span_p: float = 0.2,
        min_span_length: int = 1,
        max_span_length: int = 10,
        rate_schedule: Mapping[float, float] | Sequence[tuple[float, float]] | None = None,
        rate_schedule_type: str = "linear",
    ) -> None:
        if whole_word_mask:
            if unit not in ("token", "word"):
                raise ValueError(f'whole_word_mask=True means unit="word". Drop it or {unit=}.')
            unit = "word"
        arguments = locals()
        self.__dict__.update(asdict(Options(**{name: arguments[name] for name in OPTION_NAMES})))
        self.randomness: Randomness = Fresh()
        if isinstance(tokenizer, Vocabulary):
            self.tokenizer, self.vocabulary = None, tokenizer
        else:
            self.tokenizer = tokenizer
        self.masker  # noqa: B018 (build the tables now: errors come early, and workers inherit them)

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
        """A collator for ids that have no transformers tokenizer."""
        vocabulary = Vocabulary.from_ids(vocab_size, pad_token_id, mask_token_id, special_token_ids)
        return cls(vocabulary, **options)

    # Collating

    def __call__(self, features: Any, return_tensors: str | None = None) -> BatchEncoding:
        """A list of rows or a dict of columns -> input_ids, attention_mask, labels and the rest."""
        kind = return_tensors or self.options.return_tensors
        if kind not in ("pt", "np"):
            raise ValueError(f"return_tensors must be one of ('pt', 'np'), got {kind!r}.")
        return self.torch_call(features) if kind == "pt" else self.numpy_call(features)

    def torch_call(self, examples: Any) -> BatchEncoding:
        return self._label(self._pad(examples), "pt")

    def numpy_call(self, examples: Any) -> BatchEncoding:
        return self._label(self._pad(examples), "np")

    def pad(self, examples: Any) -> BatchEncoding:
        """The first half of a call: pad, and keep the columns that guide the masking."""
        return _export(self._pad(examples), self.options.return_tensors)

    def mask(self, batch: Mapping[str, Any]) -> BatchEncoding:
        """The second half of a call: mask a batch that `pad` returned."""
        arrays = {name: to_numpy(v) if torch.is_tensor(v) else v for name, v in batch.items()}
        return self._label(arrays, self.options.return_tensors)

    def torch_mask_tokens(
        self, inputs: Any, special_tokens_mask: Any = None, offset_mapping: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Padded ids -> new (inputs, labels) on the same device. Override this to mask your way."""
        device = torch.as_tensor(inputs).device
        masked, labels = self._mask_ids(inputs, special_tokens_mask)
        return torch.from_numpy(masked).to(device), torch.from_numpy(labels).to(device)

    def numpy_mask_tokens(
        self, inputs: Any, special_tokens_mask: Any = None, offset_mapping: Any = None
    ) -> tuple[Array, Array]:
        """`torch_mask_tokens` for NumPy."""
        return self._mask_ids(inputs, special_tokens_mask)

    def decide(self, batch: Batch) -> Masked:
        """Every decision that masking makes for a padded NumPy batch. `explain` shows these."""
        fresh = isinstance(self.randomness, Fresh)
        if fresh and self.options.rate_schedule:
            warnings.warn(
                "Only MLMTrainer follows rate_schedule. Masking at mlm_probability.", stacklevel=2
            )
        return self.masker.mask(batch, salt=self.randomness.salt(self.options.seed), numbered=fresh)

    def overrides(self, *methods: str) -> bool:
        """Whether a subclass or an assignment has replaced any of these methods."""
        return any(
            getattr(getattr(self, name), "__func__", None) is not getattr(MLMCollator, name)
            for name in methods
        )

    def _pad(self, examples: Any) -> dict[str, Any]:
        return batching.pad(
            columns.read(examples),
            self.vocabulary,
            self.options,
            left=self.tokenizer is not None and self.tokenizer.padding_side == "left",
            pad_type_id=0 if self.tokenizer is None else self.tokenizer.pad_token_type_id,
        )

    def _label(self, batch: dict[str, Any], kind: str) -> BatchEncoding:
        hook = "torch_mask_tokens" if kind == "pt" else "numpy_mask_tokens"
        if not self.options.mlm:
            inputs, labels = batch["input_ids"], self.masker.causal_labels(batch)
        elif self.overrides(hook):
            inputs, labels = self._call_override(hook, batch, kind)
        else:
            inputs, labels = self._mask_batch(batch)
        kept = {name: values for name, values in batch.items() if name not in GUIDE_COLUMNS}
        return _export(kept | {"input_ids": inputs, "labels": labels}, kind)

    def _mask_batch(self, batch: Batch) -> tuple[Array, Array]:
        ids, masked = batch["input_ids"], self.decide(batch)
        return masked.inputs(ids), masked.labels(ids.shape, self.masker.label_pad)

    def _mask_ids(self, inputs: Any, special_tokens_mask: Any) -> tuple[Array, Array]:
        ids = to_numpy(inputs)
        if ids.dtype.kind not in "iu" or not ids.ndim or not ids.size:
            raise ValueError(
                f"Expected a batch of token ids, got {ids.dtype} of shape {ids.shape}."
            )
        batching.check_length(ids.shape[-1])
        batch = {"input_ids": ids.astype(np.int64, copy=False)}
        self.vocabulary.check("inputs", batch["input_ids"])
        if special_tokens_mask is not None:
            batch["special_tokens_mask"] = to_numpy(special_tokens_mask)
        current = _CURRENT_BATCH.get()
        if current is not None and current["input_ids"].shape == ids.shape:
            layout = ("attention_mask", "position_ids", "word_ids")
            batch |= {name: current[name] for name in layout if name in current}
        return self._mask_batch(batch)

    def _call_override(self, hook: str, batch: Batch, kind: str) -> tuple[Any, Any]:
        arguments = {"inputs": batch["input_ids"].copy()}
        arguments["special_tokens_mask"] = ~self.masker.eligible(batch)
        if "offset_mapping" in batch:
            arguments["offset_mapping"] = batch["offset_mapping"]
        exported = dict(_export(arguments, kind))
        token = _CURRENT_BATCH.set(batch)
        try:
            return getattr(self, hook)(exported.pop("inputs"), **exported)
        finally:
            _CURRENT_BATCH.reset(token)

    # Randomness

    def fixed(self, seed: int = 0) -> Self:
        """A copy for evaluation, with which an example always gets the same mask."""
        return self._with(Fixed(integer("seed", seed)))

    def per_epoch(self, seed: int | None = None) -> Self:
        """A copy with which a mask depends only on the seed, the example and `set_epoch`."""
        seeds = (seed, self.options.seed, torch.initial_seed())
        seed = integer("seed", next(each for each in seeds if each is not None))
        other = self._with(PerEpoch(seed))
        other.seed = seed  # so that it is saved, and a Trainer keeps it
        return other

    def set_epoch(self, epoch: int) -> None:
        """Start an epoch, here and in the workers. Call it before iterating over the loader."""
        if not isinstance(self.randomness, PerEpoch):
            raise ValueError("set_epoch works on the copy that collator.per_epoch() returns.")
        self.randomness.set_epoch(epoch)

    def _with(self, randomness: Randomness) -> Self:
        other = copy.copy(self)
        other.randomness = randomness
        return other

    # Saving and sharing

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *, include_code: bool = False
    ) -> None:
        """Write the settings and the tokenizer. A model's files in the folder stay as they are."""
        hub.save(self, save_directory, include_code=include_code)

    def push_to_hub(self, repo_id: str, **arguments: Any) -> CommitInfo:
        """Publish the settings, the tokenizer and a card. `hub.push` lists the arguments."""
        return hub.push(self, repo_id, **arguments)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **arguments: Any
    ) -> Self:
        """Load from a folder or a Hub repository, running none of its code.

        Takes `revision`, `subfolder`, `token`, `cache_dir`, `local_files_only` and
        `force_download`. Any argument of the constructor overrides what was saved.
        """
        return hub.load(cls, pretrained_model_name_or_path, **arguments)

    # Settings. They are plain attributes, checked at the next use, so that two which depend on each
    # other can be changed one after the other.

    @cached_property
    def options(self) -> Options:
        return Options(**{name: getattr(self, name) for name in OPTION_NAMES})

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_tokenizer(self.tokenizer, self._tokens)

    @cached_property
    def masker(self) -> Masker:
        vocabulary = self.vocabulary
        spellings = None if self.options.unit == "token" else self.spellings
        self._forget("_tokens")  # read once for both tables, and too bulky to send to workers
        return Masker(self.options, vocabulary, spellings)

    @cached_property
    def spellings(self) -> Spellings | None:
        return None if self.tokenizer is None else spell(self.tokenizer, self._tokens)

    @cached_property
    def _tokens(self) -> list[str]:
        return tokens_by_id(self.tokenizer)

    @property
    def whole_word_mask(self) -> bool:
        return self.options.unit == "word"

    @whole_word_mask.setter
    def whole_word_mask(self, value: bool) -> None:
        if value != self.whole_word_mask:
            self.unit = "word" if value else "token"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in OPTION_NAMES:
            self._forget("options", "masker")
        elif name == "tokenizer" and value is not None:
            self._forget("_tokens", "vocabulary", "spellings", "masker")

    def _forget(self, *cached: str) -> None:
        for name in cached:
            self.__dict__.pop(name, None)

    if TYPE_CHECKING:

        def __getattr__(self, option: str) -> Any: ...

    def __repr__(self) -> str:
        defaults = asdict(Options())
        changed = {k: v for k, v in asdict(self.options).items() if v != defaults[k]}
        settings = "".join(f", {name}={value!r}" for name, value in changed.items())
        return f"{type(self).__name__}(vocab_size={self.vocabulary.size}{settings})"


def _export(batch: dict[str, Any], kind: str) -> BatchEncoding:
    if kind == "pt":
        batch = {k: torch.from_numpy(v) if type(v) is np.ndarray else v for k, v in batch.items()}
    return BatchEncoding(batch)
