"""Muon for the matrices inside a model and AdamW for the rest, as one optimizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import compat
from ...fast.cpu import processor
from ...fast.install import unwrapped

# Tuned as the constants of count_init.py were. No large model was tried.
_RATE = 4e-3  # at a width of 128
_WIDTH_EXPONENT = 0.75  # a wider model's rate falls by this power of its width
_VECTOR_FACTOR = 3.0

# As in `torch.optim.Muon`, after Keller Jordan's "Muon: an optimizer for hidden layers" (2024).
_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # the size of an update, so that one rate serves both (Liu et al., 2025)

# The most weights to update at once. BERT-base needs three stacks, and a CPU's must fit its cache.
_STACK, _CPU_STACK = 2**26, 2**18
FUSING_DEVICES = ("cpu", "cuda")  # where AdamW is one kernel


def muon_optimizer(
    model: nn.Module,
    learning_rate: float | None = None,
    *,
    weight_decay: float = 0.01,
    betas: tuple[float, float] = (0.9, 0.98),
    eps: float = 1e-8,
) -> torch.optim.Optimizer:
    """The optimizer that `train.py` gives a new model, for any loop or Trainer.

    Muon updates the linear layers, and AdamW the embeddings, the output layer, the biases and the
    norms. Its rates suit a model that `start_from_counts` has started.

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
    fused = all(each.device.type in FUSING_DEVICES for each in inner.parameters())
    adam = {"algorithm": "AdamW", "betas": betas, "eps": eps, "fused": fused or None}
    undecayed = {"weight_decay": 0.0, "lr": rate * _VECTOR_FACTOR}
    groups: list[dict[str, Any]] = [
        {"name": "matrices", "params": matrices, "algorithm": "Muon", "momentum": _MOMENTUM},
        {"name": "embeddings", "params": embeddings, **adam},
        {"name": "vectors", "params": vectors, **adam, **undecayed},
    ]
    optimizer = MuonAdamW(
        [group for group in groups if group["params"]], {"lr": rate, "weight_decay": weight_decay}
    )
    setattr(optimizer, compat.SKIPS_ON_DEVICE, fused)
    return optimizer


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


class MuonAdamW(torch.optim.Optimizer):
    """Steps each parameter group by the "algorithm" that it names.

    The groups and the state are this optimizer's own, so whatever schedules, moves, saves or loads
    an optimizer needs to know of no other.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        scaling = {name: vars(self).get(name) for name in (compat.GRAD_SCALE, compat.FOUND_INF)}
        for group in self.param_groups:
            if group["algorithm"] == "Muon":
                for weights in _stacks(group["params"]):
                    self._muon(weights, group, *scaling.values())
            else:
                adamw = torch.optim.AdamW([dict(group)])
                vars(adamw).update(scaling, state=self.state)
                adamw.step()
        return loss

    @torch.no_grad()
    def _muon(
        self,
        weights: list[Tensor],
        group: dict[str, Any],
        scale: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        """Update matrices of one shape together, with Nesterov momentum."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        gradient = torch.stack([weight.grad for weight in weights])  # type: ignore[misc]
        if scale is not None:
            gradient /= scale
        old_momentum, old_weights = torch.stack(buffers), torch.stack(weights)

        momentum = old_momentum.lerp(gradient, 1 - group["momentum"])
        update = _orthogonalize(gradient.lerp_(momentum, group["momentum"]))
        size = group["lr"] * _ADAMW_RMS * max(update.shape[1:]) ** 0.5
        moved = old_weights.mul(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=size)
        for tensors, old, new in ((buffers, old_momentum, momentum), (weights, old_weights, moved)):
            compat.copy_each(tensors, new if skip is None else old.where(skip != 0, new))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not all("algorithm" in group for group in state_dict["param_groups"]):
            raise ValueError("This state is another optimizer's. Load it into one of its kind.")
        # Whether AdamW is fused depends on this device, and not on the one that saved the state.
        groups = [
            saved | {"fused": own["fused"]} if "fused" in own else saved
            for saved, own in zip(state_dict["param_groups"], self.param_groups, strict=True)
        ]
        super().load_state_dict(state_dict | {"param_groups": groups})


def _stacks(matrices: list[Tensor]) -> list[list[Tensor]]:
    """Those that have a gradient, in lists that can each be stacked."""
    alike = defaultdict(list)
    for matrix in matrices:
        if matrix.grad is not None:
            alike[matrix.shape, matrix.dtype, matrix.device].append(matrix)
    stacks = []
    for same in alike.values():
        count = max((_CPU_STACK if same[0].is_cpu else _STACK) // same[0].numel(), 1)
        stacks += [same[start : start + count] for start in range(0, len(same), count)]
    return stacks


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, by the quintic Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if is_tall else matrices).float()
    # In float32, as small gradients would vanish in float16. Afterwards no value is far above 1.
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.to(_product_dtype(matrices.device))
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def _product_dtype(device: torch.device) -> torch.dtype:
    """The fastest that the device has. An emulated one is several times slower than float32."""
    if device.type != "cuda":
        return (
            torch.bfloat16 if device.type == "cpu" and processor.has_bfloat16() else torch.float32
        )
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    has_tensor_cores = torch.cuda.get_device_capability(device) >= (7, 0)
    if has_bfloat16:
        return torch.bfloat16
    return torch.float16 if has_tensor_cores else torch.float32
