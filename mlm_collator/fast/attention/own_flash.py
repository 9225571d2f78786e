"""Models that were loaded with `flash_attention_2` or a later one, which needs half precision."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from ... import compat


def has_own_flash(model: nn.Module) -> bool:
    """Whether it, or a model that it holds, has flash attention."""
    return bool(_flash_models(model))


def _flash_models(module: nn.Module) -> list[PreTrainedModel]:
    if not isinstance(module, PreTrainedModel):
        return [model for child in module.children() for model in _flash_models(child)]
    return [module] if "flash" in (getattr(module.config, compat.ATTENTION_NAME) or "") else []


@contextmanager
def without_flash(model: nn.Module) -> Iterator[None]:
    """Use the ordinary attention for a while, if flash attention would refuse the weights.

    That lets us call such a model on a CPU, or score it in float32.
    """
    with ExitStack() as stack:
        for each in _flash_models(model):
            if each.device.type == "cpu" or each.dtype == torch.float32:
                own = getattr(each.config, compat.ATTENTION_NAME)
                stack.callback(each.set_attn_implementation, own)
                each.set_attn_implementation("sdpa")
        yield
