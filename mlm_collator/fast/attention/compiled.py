"""`GroupedAttention` as a custom operator on the CPU, which `torch.compile` does not trace into.

Traced, its calls would follow each batch's lengths, and every batch would need a new graph. As an
operator it leaves the whole model in one graph. The price is that the backward pass recomputes the
attention.
"""

# There is no `from __future__ import annotations`, as `custom_op` reads the annotations.

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .kernels import AttentionOptions, GroupedAttention, computing_dtype


def attend(
    grouped: GroupedAttention, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    dtype = computing_dtype(value)
    seed = torch.randint(2**62, ()) if options.dropout else None
    tensors = query.to(dtype), key.to(dtype), value.to(dtype)
    settings = options.scale, options.dropout, options.half_window
    return _forward(*tensors, grouped.sizes, seed, *settings)


@contextmanager
def _attending(
    tensors: tuple[Tensor, ...], sizes: Tensor, seed: Tensor | None, options: AttentionOptions
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """The output, and the inputs by which it can be differentiated.

    Both passes come here, so that they take the same kernel and drop the same weights.
    """
    with (
        torch.inference_mode(False),  # within an operator, only this turns autograd back on
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
    ):
        if seed is not None:
            torch.default_generator.manual_seed(int(seed))
        query, key, value = leaves = [each.clone().detach().requires_grad_() for each in tensors]
        grouped = GroupedAttention(sizes[sizes > 0].numpy(), query.device)
        yield grouped(query, key, value, options), leaves


@torch.library.custom_op("mlm_collator::attend", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, sizes: Tensor, seed: Tensor | None,
    scale: float | None, dropout: float, half_window: int | None,
) -> Tensor:  # fmt: skip
    options = AttentionOptions(scale, dropout, half_window)
    with _attending((query, key, value), sizes, seed, options) as (output, _):
        return output.detach().contiguous()


@torch.library.custom_op("mlm_collator::attend_backward", mutates_args=())
def _backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, sizes: Tensor, seed: Tensor | None,
    scale: float | None, dropout: float, half_window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    options = AttentionOptions(scale, dropout, half_window)
    with _attending((query, key, value), sizes, seed, options) as graph:
        of_query, of_key, of_value = torch.autograd.grad(*graph, gradient)
    return of_query.contiguous(), of_key.contiguous(), of_value.contiguous()


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_remember)
_forward.register_fake(
    lambda query, _, value, *__: query.new_empty(*query.shape[:2], value.shape[2])
)
_backward.register_fake(lambda _, *inputs: tuple(each.new_empty(each.shape) for each in inputs[:3]))
