"""The forward pass of `DataParallel`'s replicas, which run in threads and would share the hooks."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..columns import LOSS_WEIGHTS, PACKED
from .checks.findings import logger
from .loss.batch_loss import BatchLoss
from .loss.detection import COUNT, OwnLoss
from .outputs import with_loss
from .subclass import own_forward


class DataParallelWarning:
    """The replicas share one, and may all show it at the same moment."""

    def __init__(self) -> None:
        self._unshown = [
            "The speed-ups of fast_model are off under DataParallel, where one process drives "
            "several GPUs. Start a process for each GPU with accelerate launch, or choose one GPU "
            "with CUDA_VISIBLE_DEVICES."
        ]

    def show_once(self) -> None:
        with suppress(IndexError):
            logger.warning(self._unshown.pop())


def replica_forward(replica: nn.Module, /, *args: Any, **kwargs: Any) -> object:
    """The ordinary pass, with the loss divided by `num_items_in_batch`."""
    ordinary = own_forward(replica)
    own = OwnLoss.of_signature(replica, ordinary)
    packed = torch.as_tensor(kwargs.pop(PACKED, False)).any()
    if packed or (LOSS_WEIGHTS in kwargs and not own.takes_weights):
        raise ValueError(
            f"Under DataParallel, fast_model cannot take packed rows or {LOSS_WEIGHTS}. Start "
            "a process for each GPU with accelerate launch, or use MLMTrainer."
        )
    if kwargs.get(COUNT) is None or kwargs.get("labels") is None:
        return ordinary(*args, **own.accepted(kwargs))
    batch_loss = BatchLoss(own, kwargs)
    outputs = ordinary(*args, **batch_loss.inputs())
    loss = batch_loss.of(outputs)
    return outputs if loss is None else with_loss(outputs, loss)
