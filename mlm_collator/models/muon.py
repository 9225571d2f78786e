"""Muon for the matrices inside a model and AdamW for the rest, as one optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..fast.install import unwrapped

# Tuned as the constants of count_init.py were. No large model was tried.
_RATE = 4e-3  # at a width of 128
_WIDTH_EXPONENT = 0.75  # a wider model's rate falls by this power of its width
_VECTOR_FACTOR = 3.0
_MOMENTUM = 0.95


def muon_optimizer(
    model: nn.Module,
    learning_rate: float | None = None,
    *,
    weight_decay: float = 0.01,
    betas: tuple[float, float] = (0.9, 0.98),
    eps: float = 1e-8,
) -> torch.optim.Optimizer:
    """The optimizer that `train.py` gives a new model, for any loop or Trainer.

    `torch.optim.Muon` updates the linear layers, and AdamW the embeddings, the output layer, the
    biases and the norms. Before torch 2.9, which has no Muon, AdamW updates them all, with a
    warning. Its rates suit a model that `start_from_counts` has started.

    Args:
        model: A transformers model whose weights are not sharded.
        learning_rate: The biases and the norms take three times this. By default it follows the
            model's width.
        weight_decay: Of all but the biases and the norms.
        betas: AdamW's.
        eps: AdamW's.

    Returns:
        One optimizer, which any scheduler takes and whose state can be saved and loaded.

    >>> from transformers import BertConfig, BertForMaskedLM
    >>> model = BertForMaskedLM(BertConfig(vocab_size=50, hidden_size=12, num_hidden_layers=1))
    >>> optimizer = muon_optimizer(model, 1e-3)
    >>> [(group["name"], group["lr"]) for group in optimizer.param_groups]
    [('matrices', 0.001), ('embeddings', 0.001), ('vectors', 0.003)]
    """
    inner: Any = unwrapped(model)
    if not hasattr(inner, "get_output_embeddings"):
        raise TypeError(f"muon_optimizer takes a transformers model, got {type(inner).__name__}.")
    rate = default_rate(inner) if learning_rate is None else learning_rate
    matrices, embeddings, vectors = _parts(inner)
    if not has_muon():
        warnings.warn(
            f"torch {torch.__version__} has no Muon, so AdamW takes its place. Version 2.9 has it.",
            stacklevel=2,
        )
    adam = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
    muon = {"momentum": _MOMENTUM, "adjust_lr_fn": "match_rms_adamw", "weight_decay": weight_decay}
    groups = {
        "matrices": (matrices, "Muon", muon) if has_muon() else (matrices, "AdamW", adam),
        "embeddings": (embeddings, "AdamW", adam),
        "vectors": (vectors, "AdamW", adam | {"weight_decay": 0.0, "lr": rate * _VECTOR_FACTOR}),
    }
    return Combined(
        [
            _group(name, weights, algorithm, {"lr": rate} | settings)
            for name, (weights, algorithm, settings) in groups.items()
            if weights
        ],
        {"lr": rate},
    )


def has_muon() -> bool:
    return hasattr(torch.optim, "Muon")


def default_rate(model: Any) -> float:
    return _RATE * min(128 / model.config.hidden_size, 1) ** _WIDTH_EXPONENT


def _parts(model: Any) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Split the trainable weights into linear layers' matrices, embeddings and the rest."""
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding)]
    by_id = {each.weight for each in [*tables, model.get_output_embeddings()] if each is not None}
    linear = {each.weight for each in model.modules() if isinstance(each, nn.Linear)} - by_id
    weights = [each for each in model.parameters() if each.requires_grad]
    if any(each.ndim != 2 or hasattr(each, "device_mesh") for each in linear):
        raise ValueError(
            "Muon needs each matrix whole, and this model's are sharded. Use AdamW under FSDP and "
            "DeepSpeed."
        )
    return (
        [each for each in weights if each in linear],
        [each for each in weights if each in by_id],
        [each for each in weights if each not in linear and each not in by_id],
    )


def _group(
    name: str, weights: list[Tensor], algorithm: str, settings: dict[str, Any]
) -> dict[str, Any]:
    """A parameter group as torch's optimizer would hold it, with every setting filled in."""
    if algorithm == "AdamW" and weights[0].device.type in ("cpu", "cuda"):
        settings = settings | {"fused": True}
    (group,) = getattr(torch.optim, algorithm)(weights, **settings).param_groups
    return group | {"name": name, "algorithm": algorithm}


class Combined(torch.optim.Optimizer):
    """Each group is stepped by the optimizer in `torch.optim` that its "algorithm" names.

    The groups and the state are this optimizer's own, so whatever schedules, moves, saves or loads
    an optimizer needs to know of no other.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            worker = getattr(torch.optim, group["algorithm"])(group["params"])
            worker.param_groups, worker.state = [group], self.state
            with _Float32OnCpu():
                worker.step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            if "algorithm" not in group:
                raise ValueError("This state is another optimizer's. Load it into one of its kind.")
            if not hasattr(torch.optim, group["algorithm"]):
                raise ValueError(
                    f"The saved optimizer uses {group['algorithm']}, which torch "
                    f"{torch.__version__} lacks. Resume under torch 2.9 or later."
                )
        super().load_state_dict(state_dict)


class _Float32OnCpu(TorchFunctionMode):
    """Makes Muon multiply in float32 on a CPU. It uses bfloat16, and has no setting for it.

    Most CPUs must emulate that dtype, and the update then takes several times as long as the rest
    of the step.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.bfloat16 and args[0].is_cpu:
            return args[0].to(torch.float32, copy=True)
        return func(*args, **kwargs or {})
