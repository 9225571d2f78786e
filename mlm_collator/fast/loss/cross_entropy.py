"""Fused linear cross-entropy: the output layer and the loss, a chunk of targets at a time.

For `hidden` of shape (targets, width) and `weight` of shape (vocabulary, width), only a (chunk,
vocabulary) block of logits exists at once. Its gradients are computed in the forward pass, while
the block is at hand, so no logit is stored or computed twice. With BERT's 30,522 ids, a CPU's chunk
is 2**23 // 30,522 = 274 targets, or 33 MB in float32. A GPU's is as large as its memory
allows, so that there are few launches: about 11,000 targets with 80 GB.

Under `torch.compile`, the loop over the chunks stays in Python, and the work on each is compiled.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_FEWEST_ROWS = 128  # with fewer, the time goes to reading the weights


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    """The targets in a chunk."""
    logits = 2**23 if device.type == "cpu" else 2**26
    if device.type == "cuda":  # a logit takes 8 bytes under autocast, and they get 1/32 of all
        logits = torch.cuda.get_device_properties(device).total_memory // (8 * 32)
    return max(logits // vocabulary, _FEWEST_ROWS)


class Scores(NamedTuple):
    total: Tensor  # the summed loss, with smoothing and weights; the one to differentiate
    losses: Tensor  # (targets,) with neither
    guesses: Tensor | None  # (targets,)

    def first(self, targets: int) -> Scores:
        """Without the spare places that follow the targets."""
        guesses = None if self.guesses is None else self.guesses[:targets]
        return Scores(self.total, self.losses[:targets], guesses)


def score_logits(
    logits: Tensor, labels: Tensor, smoothing: float, *, guess: bool, weights: Tensor | None = None
) -> Scores:
    """The cross-entropy of (targets, vocabulary) logits."""
    log_probabilities = logits.float().log_softmax(1)
    losses = -log_probabilities.gather(1, labels[:, None])[:, 0]
    terms = losses.lerp(-log_probabilities.mean(1), smoothing) if smoothing else losses
    total = terms.sum() if weights is None else (terms * weights).sum()
    return Scores(total, losses.detach(), logits.argmax(1) if guess else None)


@torch.compiler.disable(recursive=False)
def score_in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    labels: Tensor,
    smoothing: float,
    *,
    guess: bool,
    weights: Tensor | None = None,
) -> Scores:
    """`score_logits` of `hidden @ weight.T + bias`, multiplied in the dtype of `hidden`."""
    guesses = torch.empty_like(labels) if guess else None
    if not torch.is_grad_enabled():
        hidden, weight, bias = hidden.detach(), weight.detach(), bias.detach()
    with torch.autocast(hidden.device.type, enabled=False):
        total, losses = _FusedLinearCrossEntropy.apply(
            hidden, weight, bias, labels, smoothing, guesses, weights
        )
    return Scores(total, losses, guesses)


class _FusedLinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    @torch.compiler.disable(recursive=False)
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        labels: Tensor,
        smoothing: float,
        guesses: Tensor | None,
        loss_weights: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        accumulate_dtype = torch.promote_types(hidden.dtype, torch.float32)
        gradients = grad_hidden, grad_weight, grad_bias = [
            torch.zeros_like(each, dtype=accumulate_dtype) if needed else None
            for each, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        ctx.smoothing = smoothing
        arguments = (hidden, weight, bias, labels, loss_weights)
        weight, bias = weight.to(hidden.dtype), bias.to(hidden.dtype)
        losses = hidden.new_empty(len(labels), dtype=accumulate_dtype)
        terms = torch.empty_like(losses)
        rows = chunk_rows(len(weight), hidden.device)
        buffer = hidden.new_empty(min(rows, len(labels)), len(weight))

        for chunk in (slice(start, start + rows) for start in range(0, len(labels), rows)):
            states = hidden[chunk]
            logits = torch.addmm(bias, states, weight.T, out=buffer[: len(states)])
            if guesses is not None:
                guesses[chunk] = logits.argmax(1)
            shares = None if loss_weights is None else loss_weights[chunk]
            losses[chunk], terms[chunk], grad_logits = _score_chunk(
                logits, labels[chunk], shares, smoothing, any(ctx.needs_input_grad)
            )
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0, dtype=accumulate_dtype)
            if grad_hidden is not None:
                grad_hidden[chunk] = grad_logits @ weight
            if grad_weight is not None and grad_logits.dtype == accumulate_dtype:
                grad_weight.addmm_(grad_logits.T, states)
            elif grad_weight is not None:
                grad_weight += grad_logits.T @ states

        ctx.save_for_backward(*gradients, *arguments)
        ctx.mark_non_differentiable(losses)
        return terms.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, hidden, weight, bias, labels, loss_weights = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True
            gradients = _differentiable_gradients(
                hidden, weight, bias, labels, loss_weights, ctx.smoothing
            )
        scaled = (None if each is None else each * scale for each in gradients)
        return *scaled, None, None, None, None


def _score_chunk(
    logits: Tensor, labels: Tensor, weights: Tensor | None, smoothing: float, differentiate: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's loss, its term of the total, and the gradient, which may overwrite `logits`."""
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    targets = labels[:, None]
    torch.log_softmax(scores, 1, out=scores)
    losses = -scores.gather(1, targets)[:, 0]
    terms = losses.lerp(-scores.mean(1), smoothing) if smoothing else losses
    if differentiate:  # the softmax less the smoothed one-hot target
        scores.exp_().scatter_add_(1, targets, scores.new_full(targets.shape, smoothing - 1))
        if smoothing:
            scores -= smoothing / scores.shape[1]
        if weights is not None:
            scores *= weights[:, None]
    return losses, terms if weights is None else terms * weights, scores.to(logits.dtype)


def _differentiable_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, loss_weights: Tensor | None,
    smoothing: float,
) -> list[Tensor | None]:  # fmt: skip
    """Compute the gradients with a graph, for a second derivative. This needs all the logits."""
    # Views end the search here. A tied weight would also be reached through `hidden`.
    views = hidden, weight, bias = [each.view_as(each) for each in (hidden, weight, bias)]
    logits = F.linear(hidden, weight.to(hidden.dtype), bias.to(hidden.dtype))
    total = score_logits(logits, labels, smoothing, guess=False, weights=loss_weights).total
    learning = [each for each in views if each.requires_grad]
    found = iter(torch.autograd.grad(total, learning, create_graph=True))
    return [next(found) if each.requires_grad else None for each in views]
