"""Saves and reloads a model's weights whole, where Trainer fails or only logs what it left out."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ... import compat
from ...calling import forked_generators
from ...fast.install import unwrapped
from ...models.loading import WITHOUT_HUB_KERNELS, other_names, quiet_transformers


def unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same state with a copy of each tied tensor, as safetensors refuses shared memory."""
    storages, copied = set(), dict(state)
    for name, tensor in state.items():
        if not torch.is_tensor(tensor):  # a module's extra state
            continue
        storage = tensor.untyped_storage().data_ptr()
        if storage in storages:
            copied[name] = tensor.clone()
        storages.add(storage)
    return copied


def restore_missing(model: nn.Module, checkpoint: str, missing_names: Collection[str]) -> None:
    """Restore the tensors that Trainer did not find in `checkpoint` by name, or raise.

    transformers 5 saves a model under the names that its first file had, such as `LayerNorm.gamma`
    for bert-base-uncased. Only `from_pretrained` converts them back.
    """
    tensors = model.state_dict(keep_vars=True)
    missing = set(missing_names) - compat.never_saved(model)
    # A tied tensor has several names, and a file needs only one of them.
    restored = {id(tensor) for name, tensor in tensors.items() if name not in missing}
    lacking = {name: tensors[name] for name in missing if id(tensors[name]) not in restored}

    inner = unwrapped(model)
    if lacking and isinstance(inner, PreTrainedModel):
        converted = _converted_weights(inner, checkpoint)
        for name, tensor in inner.state_dict(keep_vars=True).items():
            if id(tensor) not in restored and name in converted:
                with torch.no_grad():
                    tensor.copy_(converted[name])
                restored.add(id(tensor))

    if names := sorted(name for name, tensor in lacking.items() if id(tensor) not in restored):
        raise ValueError(
            f"{checkpoint} lacks {len(names)} of the model's tensors, such as {names[0]}. Build "
            "the model as it was when that was saved."
        )


def _converted_weights(model: Any, checkpoint: str) -> dict[str, Tensor]:
    """What the checkpoint holds, under the model's own names."""
    with quiet_transformers(), forked_generators(torch.device("cpu")):
        twin, report = type(model).from_pretrained(
            checkpoint,
            config=copy.deepcopy(model.config),
            dtype=model.dtype,
            attn_implementation="eager",  # it never runs, and any other may need a GPU
            output_loading_info=True,
            **WITHOUT_HUB_KERNELS,
        )
    state = twin.state_dict()
    found = {name: state[name] for name in state if name not in report["missing_keys"]}
    for name in report["missing_keys"]:  # an untied bias, which transformers 4 saved as a tied one
        for other in found.keys() & other_names(name):
            found[name] = found[other]
    return found
