"""Tensor subclasses that stop a plain model from misreading a batch.

Three kinds of batch mean something that transformers does not know. Each marks the tensors that
would be misread, and every other batch is made of plain tensors.

    labels padded with the pad id   PaddedLabels     a look for -100 finds their padding too
    labels with loss_weights        WeightedLabels   a loss that leaves the weights out is unusable
    packed rows                     PackedInput      a transformers model refuses the batch's mask

`fast_model` and `MLMTrainer` take the guards off with `unguarded`.

This is the only file that reads the call stack. A guard does so only to refuse a caller that would
misread it, so no tensor's value depends on who asks.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..columns import IGNORE_INDEX, LOSS_WEIGHTS, PACKED, packed_sequences
from ..ragged import Ragged
from . import marked_tensor
from .marked_tensor import Mark, MarkedTensor, Operation, plain

_EQUALITIES = ("eq", "ne", "not_equal")
_ORDERINGS = ("ge", "gt", "le", "lt", "greater", "greater_equal", "less", "less_equal")
_READS = ("item", "tolist", "numpy", "array", "float", "bool", "format", "repr")
_MODEL_CODE = ("transformers.models.", "transformers_modules.")  # the second is the Hub's code
UNWEIGHTED = (
    f"This loss leaves out the batch's {LOSS_WEIGHTS}. Pass them to fast_model(model) or to "
    'MLMTrainer\'s own compute_loss, or multiply them with a loss that has reduction="none".'
)


class PaddedLabels(MarkedTensor):
    """Labels that hold the pad id in place of -100.

    Any loss or comparison that looks for -100, or for the pad id, finds their padding.
    """

    @classmethod
    def apply(cls, operation: Operation) -> Any:
        _refuse_data_parallel()
        if _is_dispatching_batches():
            raise ValueError(
                "Labels padded with the pad id cannot be sent to fast_model on another rank. Set "
                'accelerator_config={"dispatch_batches": False}.'
            )
        sought = _sought_value(operation)
        if sought is None or operation.is_in_place:
            return operation.run()
        return operation.with_arguments(lambda each: _showing(each, sought)).run()


def _sought_value(operation: Operation) -> Tensor | float | None:
    """What a loss or a comparison looks for in the labels. None for any other operation."""
    if "ignore_index" in operation.kwargs:
        ignored = operation.kwargs["ignore_index"]
        return IGNORE_INDEX if ignored is None else ignored
    if operation.name not in (*_EQUALITIES, *_ORDERINGS, "isin"):
        return None

    operands = [*operation.args, *operation.kwargs.values()][:2]
    others = [plain(each) for each in operands if not PaddedLabels.is_on(each)]
    if len(others) != 1 or not isinstance(others[0], Real | Tensor):
        return None
    (other,) = others
    finds_ignore_index = torch.as_tensor(other) == IGNORE_INDEX
    if operation.name in _EQUALITIES:
        (pad,) = (each.mark.pad for each in operands if PaddedLabels.is_on(each))
        return torch.where(finds_ignore_index, IGNORE_INDEX, pad)
    if operation.name == "isin":
        return IGNORE_INDEX if finds_ignore_index.any() else None
    tells_by_sign = finds_ignore_index.ndim == 0 and other <= 0  # as in `labels >= 0`
    return IGNORE_INDEX if tells_by_sign else None


def _showing(labels: Any, value: Tensor | float) -> Any:
    """Pad-index labels as a plain tensor with `value` at their padding."""
    if not PaddedLabels.is_on(labels):
        return labels
    values = plain(labels)
    is_padding = (values == labels.mark.pad) | (values == IGNORE_INDEX)
    return torch.where(is_padding, value, values)


class WeightedLabels(MarkedTensor):
    """Labels whose losses must be multiplied by the batch's `loss_weights`."""

    @classmethod
    def apply(cls, operation: Operation) -> Any:
        _refuse_data_parallel()
        if operation.name == "eq" and _caller().startswith("transformers.trainer"):
            raise ValueError(
                f"Trainer's label smoothing leaves out the batch's {LOSS_WEIGHTS}, with fast_model "
                "too. Use MLMTrainer, or set label_smoothing_factor=0."
            )
        is_loss = "ignore_index" in operation.kwargs
        if is_loss and operation.kwargs.get("reduction") != "none":
            return UnweightedLoss.of(operation.run())
        return operation.run()


class UnweightedLoss(Tensor):
    """Raises when it is read or differentiated, and not before.

    A loop may give a model its labels, drop the model's loss and weigh the logits by itself.
    """

    @classmethod
    def of(cls, loss: Tensor) -> Tensor:
        def refuse(gradient: Tensor | None) -> None:
            if gradient is not None and gradient.any():  # DDP sends zeros to unused outputs
                raise ValueError(UNWEIGHTED)

        if loss.requires_grad:
            loss.register_hook(refuse)
        return (loss + torch.nan).as_subclass(cls)  # NaN, should it ever lose its class

    @classmethod
    @compat.uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operation = Operation(func, args, kwargs or {})
        is_cast = operation.full_name == "float"  # unlike `__float__`
        is_read = operation.name in _READS and not is_cast
        is_sent = _caller().startswith("torch.distributed.")
        if is_read or is_sent or operation.is_in_place:  # Trainer scales its loss in place
            raise ValueError(UNWEIGHTED)
        return super().__torch_function__(func, (), args, kwargs)


class PackedInput(MarkedTensor):
    """The `attention_mask` and the `position_ids` of packed rows.

    The mask is the one at fault. The positions are guarded for models that never read a mask.
    """

    @classmethod
    def follows(cls, operation: Operation, mark: Mark) -> bool:
        """Once a mask has a row for each query, any write may keep the sequences apart."""
        operands = [each for each in operation.args if isinstance(each, Tensor)]
        has_queries = any(plain(each).ndim > 2 for each in operands)
        if has_queries and not operation.only_moves:
            return False
        return super().follows(operation, mark)

    @classmethod
    def are_blanks(cls, values: list[Any], mark: Mark) -> bool:
        return True  # whatever is written into a 2-D mask, it cannot keep the sequences apart

    @classmethod
    def can_mark(cls, result: Tensor) -> bool:
        return result.ndim > 0

    @classmethod
    def apply(cls, operation: Operation) -> Any:
        _refuse_data_parallel()
        if _is_mask_of_a_running_model():
            raise ValueError(
                "These rows are packed, and a plain model lets their sequences attend to each "
                "other. Use fast_model(model) or MLMTrainer. If the position_ids are your own, "
                "pass packed=False to the collator."
            )
        return operation.run()


class CollatedPositions(MarkedTensor):
    """Positions from 0 that a collator took for those of a packed dataset with no `packed` column.

    It refuses nothing. It only tells `fast_model` that the caller did not make them by hand.
    """


torch.serialization.add_safe_globals(
    [Mark, PaddedLabels, WeightedLabels, PackedInput, CollatedPositions]
)
compat.keep_out_of_graphs(PaddedLabels)
compat.keep_out_of_graphs(WeightedLabels)


# Putting the guards on, and taking them off


def guard(batch: dict[str, Any], label_pad: int) -> None:
    """Put guards on those of a new batch's tensors that need them."""
    labels = batch.get("labels")
    if not isinstance(labels, Tensor):
        return
    labels = padded_with(labels, label_pad)
    batch["labels"] = weighted(labels) if LOSS_WEIGHTS in batch else labels
    if "position_ids" in batch and (sequences := _packed_sequences(batch)) is not None:
        # Without a `packed` column or a restart, the rows may be ordinary ones.
        if PACKED in batch or len(sequences) > len(batch["input_ids"]):
            for name in batch.keys() & {"attention_mask", "position_ids"}:
                batch[name] = PackedInput.of(batch[name], Mark())
        else:
            batch["position_ids"] = CollatedPositions.of(batch["position_ids"], Mark())


def _packed_sequences(batch: dict[str, Any]) -> Ragged | None:
    names = ("input_ids", "attention_mask", "position_ids", PACKED)
    return packed_sequences(
        {name: batch[name].numpy(force=True) for name in names if name in batch}
    )


def padded_with(labels: Tensor, pad: int) -> Tensor:
    """Labels that hold `pad` at their padding, guarded unless that is -100."""
    return labels if pad == IGNORE_INDEX else PaddedLabels.of(labels, Mark(pad))


def repadded(labels: Tensor, pad: int) -> Tensor:
    """Labels that hold -100 at their padding, as a collator with this `label_pad` gives them."""
    if pad == IGNORE_INDEX:
        return labels
    return padded_with(labels.masked_fill(labels == IGNORE_INDEX, pad), pad)


def weighted(labels: Tensor) -> Tensor:
    return WeightedLabels.of(_unguarded(labels), Mark())


def label_pad_of(labels: Any) -> int:
    return labels.mark.pad if PaddedLabels.is_on(labels) else IGNORE_INDEX


def unguarded(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch as plain tensors, with -100 in place of any other padding in the labels."""
    return {name: _unguarded(values) for name, values in batch.items()}


def _unguarded(values: Any) -> Any:
    return plain(_showing(values, IGNORE_INDEX))


# Who is calling


def inspecting_trainer() -> Any:
    """The Trainer that is inspecting a model right now, or None. It never tells the model."""
    frame = next(_frames_in("transformers.trainer."), None)
    return None if frame is None else frame.f_locals.get("self")


def _refuse_data_parallel() -> None:
    if _caller() == compat.scatter_module():  # which makes plain tensors
        raise ValueError(
            "DataParallel cannot pass this batch on to fast_model. Start a process for each GPU "
            "with accelerate launch, or use MLMTrainer."
        )


def _is_dispatching_batches() -> bool:
    """Whether this rank is fetching a batch to broadcast, as it does under `dispatch_batches`."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    callers = [frame.f_code for frame in _frames_in("accelerate.data_loader.")]
    return bool(callers) and compat.batch_dispatcher() in callers


def _is_mask_of_a_running_model() -> bool:
    if any(_frames_in("torch._dynamo.convert_frame.")):  # the real call is yet to come
        return False
    for frame in _frames_in(*_MODEL_CODE):
        arguments = {**frame.f_locals.get("kwargs", {}), **frame.f_locals}
        if PackedInput.is_on(arguments.get("attention_mask")):
            return True
    return False


def _caller() -> str:
    """The module whose code asked for the current torch operation."""
    plumbing = (__name__, marked_tensor.__name__, "torch._", "torch.overrides.")
    modules = map(_module_of, _frames_in(""))
    return next(name for name in modules if not name.startswith(plumbing))


def _frames_in(*prefixes: str) -> Iterator[FrameType]:
    """The calls in progress in these modules or packages, innermost first. Each ends with a dot."""
    frame = inspect.currentframe()
    while frame is not None:
        if _module_of(frame).startswith(prefixes):
            yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."
