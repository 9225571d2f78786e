"""Fused linear cross-entropy: the output layer and the loss, a chunk of targets at a time.

For `hidden` of shape (targets, width) and `weight` of shape (vocabulary, width), only a (chunk,
vocabulary) block of logits exists at once. Its gradients are computed in the forward pass, while
the block is at hand, so no logit is stored or computed twice. With BERT's 30,522 ids, a CPU's chunk
is 2**23 // 30,522 = 274 targets, or 33 MB in float32. A GPU's is as large as its memory
allows, so that there are few launches: about 11,000 targets with 80 GB.

Under `torch.compile`, the loop over the chunks stays in Python, and the work on each is compiled.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu import products

_FEWEST_ROWS = 128  # with fewer, the time goes to reading the weights
_VALUES_PER_BLOCK = 2**19  # of the weight's gradient, on a CPU: 2 MB in float32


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
        ctx.save_for_backward(hidden, weight, bias, labels, loss_weights)
        ctx.smoothing = smoothing
        needs_hidden, needs_weight, needs_bias = needs = ctx.needs_input_grad[:3]
        dtype = torch.promote_types(hidden.dtype, torch.float32)  # of every sum
        layer = _OutputLayer(weight.to(hidden.dtype), bias.to(hidden.dtype), hidden)
        grad_hidden = torch.empty_like(hidden, dtype=dtype) if needs_hidden else None
        grad_bias = torch.zeros_like(bias, dtype=dtype) if needs_bias else None
        grad_weight = torch.zeros_like(weight, dtype=dtype) if needs_weight else None
        losses = hidden.new_empty(len(labels), dtype=dtype)
        terms = torch.empty_like(losses)

        for chunk in _chunks(len(labels), chunk_rows(len(weight), hidden.device)):
            states = hidden[chunk]
            logits = layer.logits(states)
            if guesses is not None:
                guesses[chunk] = logits.argmax(1)
            shares = None if loss_weights is None else loss_weights[chunk]
            losses[chunk], terms[chunk], grad_logits = _score_chunk(
                logits, labels[chunk], shares, smoothing, any(needs)
            )
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0, dtype=dtype)
            if grad_hidden is not None:
                grad_hidden[chunk] = layer.grad_states(grad_logits)
            if grad_weight is not None:
                layer.add_grad_weight(grad_weight, grad_logits, states)

        ctx.gradients = [grad_hidden, grad_weight, grad_bias]
        ctx.mark_non_differentiable(losses)
        return terms.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """The first call hands over the stored gradients, so that none of them is copied."""
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is not None and not torch.is_grad_enabled():
            scaled = [None if each is None else each.mul_(scale) for each in gradients]
        else:  # retain_graph=True or create_graph=True
            hidden, weight, bias, *targets = ctx.saved_tensors
            gradients = _differentiable_gradients(hidden, weight, bias, ctx.smoothing, *targets)
            scaled = [None if each is None else each * scale for each in gradients]
        return *scaled, None, None, None, None


@torch.compiler.disable
def _chunks(targets: int, most: int) -> list[slice]:
    """Of about one size, as even a short chunk has to read all the weights."""
    size = math.ceil(targets / math.ceil(targets / most))
    return [slice(start, start + size) for start in range(0, targets, size)]


class _OutputLayer:
    """A chunk's three products, which gain nothing from being compiled.

    oneDNN copies the operand that it takes for a weight, so it gets the vocabulary as its rows. Its
    logits are then the transpose of a contiguous (vocabulary, targets) block.
    """

    @torch.compiler.disable
    def __init__(self, weight: Tensor, bias: Tensor, hidden: Tensor) -> None:
        self._weight, self._bias = weight, bias
        self._by_onednn = products.suits_onednn(hidden, weight)

    @torch.compiler.disable
    def logits(self, states: Tensor) -> Tensor:
        if self._by_onednn:
            return products.linear(self._weight, states).T.add_(self._bias)
        return torch.addmm(self._bias, states, self._weight.T)

    @torch.compiler.disable
    def grad_states(self, grad_logits: Tensor) -> Tensor:
        if self._by_onednn:
            return products.summed_over_rows(grad_logits.T, self._weight)
        return grad_logits @ self._weight

    @torch.compiler.disable
    def add_grad_weight(self, total: Tensor, grad_logits: Tensor, states: Tensor) -> None:
        """Add `grad_logits.T @ states` to `total`, which is (vocabulary, width).

        A CPU takes the vocabulary in blocks, as a new tensor of that size costs many page faults.
        """
        vocabulary, width = total.shape
        ids_per_block = _VALUES_PER_BLOCK // width if total.is_cpu else vocabulary
        linear = products.linear if self._by_onednn else F.linear
        columns = states.T.contiguous() if self._by_onednn else states.T
        totals, grads = total.split(ids_per_block), grad_logits.T.split(ids_per_block)
        for block_total, block_grads in zip(totals, grads, strict=True):
            block_total += linear(block_grads, columns)


def _score_chunk(
    logits: Tensor, labels: Tensor, weights: Tensor | None, smoothing: float, differentiate: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's loss, its term of the total, and the gradient, which may overwrite `logits`.

    The softmax is written out. On transposed logits, torch's own adds the probabilities one by one,
    which loses the small ones.
    """
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    targets = labels[:, None]
    scores -= scores.amax(1, keepdim=True)
    chosen = scores.gather(1, targets)[:, 0]
    smoothed = chosen.lerp(scores.mean(1), smoothing) if smoothing else chosen
    sums = scores.exp_().sum(1)
    log_sums = sums.log()
    losses, terms = log_sums - chosen, log_sums - smoothed
    if differentiate:  # the softmax less the smoothed one-hot target
        scores /= sums[:, None]
        scores.scatter_add_(1, targets, scores.new_full(targets.shape, smoothing - 1))
        if smoothing:
            scores -= smoothing / scores.shape[1]
        if weights is not None:
            scores *= weights[:, None]
    return losses, terms if weights is None else terms * weights, scores.to(logits.dtype)


@torch.enable_grad()
def _differentiable_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor, smoothing: float, labels: Tensor,
    loss_weights: Tensor | None,
) -> list[Tensor | None]:  # fmt: skip
    """Compute the gradients with a graph, for a second derivative. This needs all the logits."""
    # Views end the search here. A tied weight would also be reached through `hidden`.
    views = hidden, weight, bias = [each.view_as(each) for each in (hidden, weight, bias)]
    logits = F.linear(hidden, weight.to(hidden.dtype), bias.to(hidden.dtype))
    total = score_logits(logits, labels, smoothing, guess=False, weights=loss_weights).total
    learning = [each for each in views if each.requires_grad]
    found = iter(torch.autograd.grad(total, learning, create_graph=True))
    return [next(found) if each.requires_grad else None for each in views]
