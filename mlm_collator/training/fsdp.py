"""Makes FSDP shard a masked language model by its layers, and keep the rest in one unit.

By default Accelerate gives the embeddings and the output layer units of their own, as suits a
decoder. That separates BERT's tied weights and its two names for one bias, and fails.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import Accelerator
from torch import nn

from ..compat import overriding

_GETTERS = ("get_input_embeddings", "get_output_embeddings")


@contextmanager
def sharding_by_layer(accelerator: Accelerator, model: Any) -> Iterator[None]:
    """Within this, `accelerator.prepare` wraps each layer and leaves the embeddings alone."""
    plugin, prepare = accelerator.state.fsdp_plugin, accelerator.prepare
    if plugin.transformer_cls_names_to_wrap is None:
        plugin.transformer_cls_names_to_wrap = sorted(_layer_classes(model)) or None
    getters = {name: getattr(model, name) for name in _GETTERS if hasattr(model, name)}

    def tie_weights() -> None:  # which needs the getters that Accelerate must not find
        with overriding(model, **getters):
            type(model).tie_weights(model)

    def prepare_by_layer(*args: Any, **kwargs: Any) -> Any:
        methods = dict.fromkeys(getters, lambda: None)
        if getters:
            methods["tie_weights"] = tie_weights
        with overriding(model, **methods):
            return prepare(*args, **kwargs)

    with overriding(accelerator, prepare=prepare_by_layer):
        yield


def _layer_classes(module: nn.Module) -> set[str]:
    if isinstance(module, nn.ModuleList):
        return {type(layer).__name__ for layer in module}
    return {name for child in module.children() for name in _layer_classes(child)}
