"""Changes how many ids or positions a model has, in any architecture, and keeps its ties.

`resize_token_embeddings` overlooks ESM's output bias, and overwrites a head of T5's own with the
embeddings. So the architecture itself is asked which weights depend on a size: it is built again,
with no memory behind its weights, for that size plus one.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled

from ...calling import forked_generators
from ...fast.batch_layout import first_position, padding_index, position_limit

_SHIFT = 0.4 / (
    1 - 0.4
)  # from Su's weight of 0.4. docs/guides/adaptation.md measures it against 0.


def tables(model: Any, setting: str = "vocab_size") -> dict[Tensor, int]:
    """The saved weights that have an entry for each id or position, and the axis of those."""
    if is_deepspeed_zero3_enabled():
        raise ValueError(
            "ZeRO stage 3 shards a model before its tokens or positions can be changed. Change "
            "them in a run without it, of one step at --learning_rate 0, and start from its result."
        )
    larger = _skeleton(model, **{setting: getattr(model.config, setting) + 1}).state_dict()
    found = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        sizes = zip(weight.shape, larger.get(name, weight).shape, strict=True)
        for axis, (now, then) in enumerate(sizes):
            if then == now + 1:
                found[weight] = axis
            elif then != now:
                raise ValueError(f"{setting} cannot change, as {name} has no row for each of them.")
    return found


@torch.no_grad()
def resize(model: Any, rows: Callable[[Tensor], Tensor], **settings: Any) -> None:
    """Change the configuration, and by `rows` each table of the size that comes first in it."""
    for table, axis in tables(model, next(iter(settings))).items():
        table.data = rows(table.movedim(axis, 0)).to(table).movedim(0, axis).contiguous()
        table.grad = None
    model.config.update(settings)
    # Modules keep copies of sizes and ids, and buffers that are made from those.
    saved = model.state_dict().keys()
    for path, fresh in _skeleton(model).named_modules():
        module = model.get_submodule(path)
        vars(module).update({k: v for k, v in vars(fresh).items() if type(v) is int})
        for name, buffer in fresh.named_buffers(path, recurse=False):
            old = model.get_buffer(name)
            if name not in saved and old.shape != buffer.shape:
                setattr(module, name.rpartition(".")[2], buffer.to(old))


def _skeleton(model: Any, **settings: Any) -> Any:
    config = copy.deepcopy(model.config)
    config.update(settings)
    with forked_generators(model.device), init_empty_weights(include_buffers=False):
        return type(model)(config)


def extend_positions(model: Any, length: int) -> None:
    """Let a model take rows of `length` tokens. Shorter rows give the outputs that they gave.

    A learned table is repeated, and copy `i` is shifted towards position `i`, so that the model can
    tell the copies apart. This is Jianlin Su's hierarchical decomposition.
    """
    config, limit = model.config, position_limit(model)
    if limit is None or length <= limit:
        return
    if any("Sinusoidal" in type(module).__name__ for module in model.modules()):
        raise ValueError(f"The positions of a {config.model_type} model are not learned ones.")
    if getattr(config, "max_relative_positions", 1) < 1:  # or DeBERTa's buckets would move
        config.max_relative_positions = config.max_position_embeddings

    def extended(table: Tensor) -> Tensor:
        old = table[-limit:]  # RoBERTa and BART keep a few rows before position 0
        new = torch.arange(limit, length)
        return torch.cat([table, old[new % limit] + _SHIFT * (old[new // limit % limit] - old[0])])

    resize(model, extended, max_position_embeddings=length + first_position(model))


def shift_positions(model: Any, pad_id: int | None) -> None:
    """For a new padding id. RoBERTa counts positions from it, so its table moves along."""
    old = padding_index(model)
    if old is None or pad_id == old:
        return
    is_fixed = padding_index(_skeleton(model, pad_token_id=old + 1)) == old  # as in MPNet
    if pad_id is None or is_fixed:
        raise ValueError(
            f"A {model.config.model_type} model needs the padding id {old}, and the new "
            f"tokenizer's is {pad_id}."
        )

    def shifted(table: Tensor) -> Tensor:
        return torch.cat([table.new_zeros(pad_id, *table.shape[1:]), table[old:]])

    size = model.config.max_position_embeddings + pad_id - old
    resize(model, shifted, max_position_embeddings=size)
