"""Tensor subclasses that stop a plain model from misreading a batch.

Three kinds of batch mean something that transformers does not know. Each marks the tensors that
would be misread, and every other batch is made of plain tensors.

    labels padded with the pad id   PaddedLabels     models and Trainer read the pad id as -100
    labels with loss_weights        WeightedLabels   a loss that leaves the weights out is unusable
    packed rows                     PackedInput      a transformers model refuses the 2-D mask

A loop that handles such a batch by itself never meets a guard. `fast_model` and `MLMTrainer` take
the guards off with `unguarded`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import compat
from .columns import IGNORE_INDEX, LOSS_WEIGHTS, PACKED, packed_sequences

_LOSSES = ("cross_entropy", "nll_loss")
_READS = ("item", "tolist", "numpy", "__array__", "__float__", "__bool__", "__format__", "__repr__")
_MODEL_CODE = ("transformers.models.", "transformers_modules.")  # the second is the Hub's code
_MODEL_OR_TRAINER = ("transformers.", "mlm_collator.fast.")
_UNWEIGHTED = (
    f"This loss leaves out the batch's {LOSS_WEIGHTS}. Pass them to fast_model(model), use "
    'MLMTrainer, or multiply them with a loss that has reduction="none".'
)


class Guarded(Tensor):
    """Calls `apply` for each torch operation, and stays on results that hold the same values."""

    follows: ClassVar[frozenset[str]] = frozenset(
        """
        to cpu cuda pin_memory clone detach data contiguous long int type
        view view_as reshape reshape_as flatten ravel squeeze unsqueeze expand repeat
        t T mT transpose permute roll flip pad masked_fill
        __getitem__ narrow index_select masked_select gather chunk split unbind cat concat stack
        """.split()  # noqa: SIM905
    )

    @classmethod
    @compat.uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        if _caller() == compat.scatter_module():  # which makes plain tensors
            raise ValueError(
                "DataParallel cannot pass this batch on to fast_model. Start a process for each "
                "GPU with accelerate launch, or use MLMTrainer."
            )
        result = cls.apply(name, func, args, kwargs)
        source = next((each for each in _tensors(args[:1]) if isinstance(each, cls)), None)
        return source._passed_to(result) if source is not None and name in cls.follows else result

    @classmethod
    def apply(cls, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return Tensor.__torch_function__(func, (), args, kwargs)

    def _passed_to(self, result: Any) -> Any:
        if isinstance(result, tuple | list):
            return type(result)(map(self._passed_to, result))
        if type(result) is not Tensor or not result.ndim:
            return result
        guarded = result.as_subclass(type(self))
        vars(guarded).update(vars(self))
        return guarded

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


class PaddedLabels(Guarded):
    """Labels that hold `pad` in place of -100.

    Within a transformers model, a fast model or a Trainer, they give -100 to whatever looks for it.
    Anywhere else they are what they seem, and a loss must be told to ignore `pad`.
    """

    pad: int

    @classmethod
    def apply(cls, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if _looks_for_ignore_index(name, args, kwargs) and any(compat.frames(*_MODEL_OR_TRAINER)):
            args = tuple(map(_unguarded, args))
        elif name in _LOSSES and _counts_padding(args[1], **kwargs):
            raise ValueError(
                f"These labels are padded with the id {args[1].pad}, which this loss counts as a "
                f"target. Give it ignore_index={args[1].pad}, or use the loss of fast_model(model)."
            )
        elif compat.is_dispatching_batches():
            raise ValueError(
                "Labels padded with the pad id cannot be sent to fast_model on another rank. Set "
                'accelerator_config={"dispatch_batches": False}.'
            )
        return super().apply(name, func, args, kwargs)


def _looks_for_ignore_index(name: str, args: Any, kwargs: Any) -> bool:
    """Whether an operation tells targets by -100: a loss, `labels.ne(-100)` or `labels >= 0`."""
    if name in _LOSSES:
        return kwargs["ignore_index"] == IGNORE_INDEX
    if len(args) != 2 or type(args[1]) is not int:
        return False
    if name.strip("_") in ("eq", "ne"):
        return args[1] == IGNORE_INDEX
    return name.strip("_") in ("ge", "gt", "le", "lt") and args[1] <= 0


def _counts_padding(
    labels: Tensor, ignore_index: int, reduction: str, weight: Tensor | None = None, **_: object
) -> bool:
    if not isinstance(labels, PaddedLabels) or ignore_index == labels.pad or reduction == "none":
        return False
    return (weight is None or bool(weight[labels.pad])) and bool((labels == labels.pad).any())


class WeightedLabels(Guarded):
    """Labels whose losses must be multiplied by the batch's `loss_weights`."""

    @classmethod
    def apply(cls, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name == "eq" and _caller().startswith("transformers.trainer"):
            raise ValueError(
                f"Trainer's label smoothing leaves out the batch's {LOSS_WEIGHTS}, with fast_model "
                "too. Use MLMTrainer, or set label_smoothing_factor=0."
            )
        result = super().apply(name, func, args, kwargs)
        if name in _LOSSES and kwargs.get("reduction") != "none":
            return UnweightedLoss.of(result)
        return result


class UnweightedLoss(Tensor):
    """Raises when it is read or differentiated, and not before.

    A loop may give a model its labels, drop the model's loss and weigh the logits by itself.
    """

    @classmethod
    def of(cls, loss: Tensor) -> Tensor:
        def refuse(gradient: Tensor | None) -> None:
            if gradient is not None and gradient.any():  # DDP sends zeros to unused outputs
                raise ValueError(_UNWEIGHTED)

        if loss.requires_grad:
            loss.register_hook(refuse)
        return (loss + torch.nan).as_subclass(cls)  # NaN, should it ever lose its class

    @classmethod
    @compat.uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name.endswith("_") and not name.endswith("__")  # as Trainer scales its loss
        if name in _READS or in_place or _caller().startswith("torch.distributed."):
            raise ValueError(_UNWEIGHTED)
        return super().__torch_function__(func, (), args, kwargs)


class PackedInput(Guarded):
    """The `attention_mask` and the `position_ids` of packed rows.

    The mask is the one at fault. The positions are guarded for models that never read a mask.
    """

    follows = Guarded.follows | {"bool", "float", "half", "bfloat16", "type_as"}

    @classmethod
    def apply(cls, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tracing = any(compat.frames("torch._dynamo.convert_frame."))  # the real call is yet to come
        for frame in () if tracing else compat.frames(*_MODEL_CODE):
            arguments = {**frame.f_locals.get("kwargs", {}), **frame.f_locals}
            if isinstance(arguments.get("attention_mask"), cls):
                raise ValueError(
                    "These rows are packed, and a plain model lets their sequences attend to each "
                    "other. Use fast_model(model) or MLMTrainer. If the position_ids are your own, "
                    "pass packed=False to the collator."
                )
        return super().apply(name, func, args, kwargs)


torch.serialization.add_safe_globals([PaddedLabels, WeightedLabels, PackedInput])


def guard(batch: dict[str, Any], label_pad: int) -> None:
    """Put guards on those of a new batch's tensors that need them."""
    labels = batch.get("labels")
    if not isinstance(labels, Tensor):
        return
    if LOSS_WEIGHTS in batch:
        labels = _unguarded(labels)
        ignored = labels.masked_fill(labels == label_pad, IGNORE_INDEX)
        batch["labels"] = ignored.as_subclass(WeightedLabels)
    elif label_pad != IGNORE_INDEX:
        batch["labels"] = padded_with(labels, label_pad)
    if "position_ids" in batch and _is_packed(batch):
        for name in batch.keys() & {"attention_mask", "position_ids"}:
            batch[name] = batch[name].as_subclass(PackedInput)


def _is_packed(batch: dict[str, Any]) -> bool:
    names = ("input_ids", "attention_mask", "position_ids", PACKED)
    arrays = {name: batch[name].numpy(force=True) for name in names if name in batch}
    sequences = packed_sequences(arrays)
    # Trainer drops the `packed` column. Without it, only a restart tells these from ordinary rows.
    return sequences is not None and (PACKED in batch or len(sequences) > len(batch["input_ids"]))


def padded_with(labels: Tensor, pad: int) -> Tensor:
    """The labels, guarded unless `pad` is -100."""
    if pad == IGNORE_INDEX:
        return labels
    guarded = labels.as_subclass(PaddedLabels)
    guarded.pad = pad
    return guarded


def unguarded(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch as plain tensors, with -100 in place of any other padding in the labels."""
    return {name: _unguarded(values) for name, values in batch.items()}


def _unguarded(values: Any) -> Any:
    if not isinstance(values, Guarded):
        return values
    plain = values.as_subclass(Tensor)
    if isinstance(values, PaddedLabels):
        return plain.masked_fill(plain == values.pad, IGNORE_INDEX)
    return plain


def _tensors(values: Any) -> Iterator[Any]:
    for each in values:
        yield from each if isinstance(each, tuple | list) else [each]


def _caller() -> str:
    """The module whose code asked for the current torch operation."""
    plumbing = (__name__, compat.__name__, "torch._", "torch.overrides.")
    modules = map(compat.module_of, compat.frames(""))
    return next(name for name in modules if not name.startswith(plumbing))
