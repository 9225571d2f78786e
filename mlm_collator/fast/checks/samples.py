"""The samples on which savings are verified: a few dozen tokens, the same on every rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PretrainedConfig

from ...calling import Forward, Inputs
from ...columns import IGNORE_INDEX, PACKED
from ..outputs import logits_at_targets, relative_error, tensors_in
from .dry_run import Mismatch
from .precision import ROUNDED, with_tolerance

PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels")
_LONGEST_WINDOW = 256


def _window(model: nn.Module) -> int:
    config = getattr(model, "config", None)
    return getattr(config, "sliding_window", None) or getattr(config, "local_attention", 0) // 2


def check_window(model: nn.Module) -> None:
    if _window(model) > _LONGEST_WINDOW:
        raise Mismatch(f"its window of {_window(model):,} tokens is too wide to check")


def _sequences(model: nn.Module, like: Inputs) -> list[dict[str, Tensor]]:
    """Three sequences with the per-token columns that `like` has.

    The first is longer than the sliding window. The last holds the mask and padding ids, which some
    embeddings treat apart.
    """
    ids, config = like["input_ids"], getattr(model, "config", None)
    text = config.get_text_config() if isinstance(config, PretrainedConfig) else config
    table = next((each for each in model.modules() if isinstance(each, nn.Embedding)), None)
    size = min(getattr(text, "vocab_size", None) or getattr(table, "num_embeddings", 2), 2000)
    segments = 2 if getattr(config, "type_vocab_size", 0) > 1 else 1
    window = _window(model) if _window(model) <= _LONGEST_WINDOW else 0

    sequences = []
    for length in (max(13, window + 6), 6, 9):
        places = torch.arange(length, device=ids.device)
        tokens = size - 1 - (7 * places + length) % (size // 2)
        columns = {
            "input_ids": tokens,
            "attention_mask": torch.ones_like(places),
            "token_type_ids": places * segments // length,
            "labels": (places % 2).masked_fill(places % 3 == 0, IGNORE_INDEX),
        }
        wanted = [name for name in columns if getattr(like.get(name), "shape", 0) == ids.shape]
        sequences.append({name: columns[name] for name in {*wanted, "attention_mask"}})
    for place, name in ((2, "mask_token_id"), (4, "pad_token_id")):
        if (special := getattr(config, name, None)) is not None:
            sequences[-1]["input_ids"][place] = special
    return sequences


def _filler(model: nn.Module, column: str) -> int:
    if column == "input_ids":
        return getattr(getattr(model, "config", None), "pad_token_id", None) or 0
    return IGNORE_INDEX if column == "labels" else 0


def _others(like: Inputs, rows: int) -> dict[str, Any]:
    """The sample's other inputs: flags as they are, and the first values of per-row columns."""
    return {
        name: value[torch.arange(rows) % len(value)] if isinstance(value, Tensor) else value
        for name, value in like.items()
        if name != "position_ids" and getattr(value, "ndim", 1) == 1
    }


class PaddedSample:
    """Rows with no padding, with padding on the right, and with padding on the `side`.

    With no `side`, all three rows are full.
    """

    def __init__(self, model: nn.Module, forward: Forward, like: Inputs, side: str | None) -> None:
        whole, right, last = _sequences(model, like)
        if side is None:
            right = last = whole | {"input_ids": whole["input_ids"].flip(0)}
        width = len(whole["input_ids"])

        def stacked(name: str) -> Tensor:
            rows = whole[name].new_full((3, width), _filler(model, name))
            rows[0] = whole[name]
            rows[1, : len(right[name])] = right[name]
            start = width - len(last[name]) if side == "left" else 0
            rows[2, start : start + len(last[name])] = last[name]
            return rows

        self.inputs = {name: stacked(name) for name in whole} | _others(like, 3)
        if "position_ids" in like:  # the caller's own, which follow no rule of ours
            self.inputs["position_ids"] = (self.inputs["attention_mask"].cumsum(1) + 1) // 2 + 2
        # The ordinary outputs.
        self.outputs, self.tolerance = with_tolerance(model, lambda: forward(**self.inputs))

    def check(self, run: Callable[[Inputs], object]) -> None:
        """Every output must be the ordinary one, at every position but the padding."""
        ids, real = self.inputs["input_ids"], self.inputs["attention_mask"] != 0
        changed = self.inputs | {"input_ids": torch.cat([ids[:1].roll(1), ids[1:]])}
        found = list(tensors_in(run(self.inputs)))
        after = list(tensors_in(run(changed)))
        expected = list(tensors_in(self.outputs))
        if [each.shape for each in found] != [each.shape for each in expected]:
            raise Mismatch("the outputs differ in shape")
        for ours, later, ordinary in zip(found, after, expected, strict=True):
            if ours.shape[:2] == real.shape:
                _check_unmoved(later[1:][real[1:]], ours[1:][real[1:]])
                ours, ordinary = ours[real], ordinary[real]
            _compare(ours, ordinary, self.tolerance)

    def check_logits(self, logits: Tensor | None, shift: int) -> None:
        expected = logits_at_targets(self.outputs, self.inputs["labels"], shift)
        _compare(logits, expected, self.tolerance)


class PackedSample:
    """Two packed rows, the second with padding. Each sequence must come out as it does alone."""

    def __init__(self, model: nn.Module, forward: Forward, like: Inputs) -> None:
        self._model, self._forward, self._like = model, forward, like
        longest, short, special = _sequences(model, like)
        self._rows = [[special, longest], [short, special]]
        check_window(model)

    def check(self, run: Callable[[Inputs], object]) -> None:
        (first, second), other_row = self._rows
        packed = self._logits(run, self._packed(self._rows))
        changed = first | {"input_ids": second["input_ids"][: len(first["input_ids"])]}
        among_others = self._logits(run, self._packed([[changed, second], other_row]))

        sequences = (first, second, *other_row)
        alone, slack = with_tolerance(self._model, lambda: [*map(self._alone, sequences)])
        after_first = len(alone[0])
        _check_unmoved(among_others[after_first:], packed[after_first:])
        _compare(packed, torch.cat(alone), slack)

    def _alone(self, sequence: dict[str, Tensor]) -> Tensor:
        row = {name: values[None] for name, values in sequence.items()} | _others(self._like, 1)
        return self._logits(lambda inputs: self._forward(**inputs), row)

    def _packed(self, rows: list[list[dict[str, Tensor]]]) -> dict[str, Any]:
        def padded(name: str) -> Tensor:
            joined = [torch.cat([column(name, each) for each in row]) for row in rows]
            return pad_sequence(joined, batch_first=True, padding_value=_filler(self._model, name))

        def column(name: str, sequence: dict[str, Tensor]) -> Tensor:
            positions = sequence["attention_mask"].cumsum(0) - 1
            return positions if name == "position_ids" else sequence[name]

        columns = {name: padded(name) for name in (*rows[0][0], "position_ids")}
        return columns | _others(self._like, len(rows)) | {PACKED: True}

    @staticmethod
    def _logits(run: Callable[[Inputs], object], inputs: Inputs) -> Tensor:
        """At every token, or at the targets if the model returns no others."""
        outputs, mask = run(inputs), inputs["attention_mask"]
        logits = logits_at_targets(outputs, mask.masked_fill(mask == 0, IGNORE_INDEX))
        if logits is None and "labels" in inputs:
            logits = logits_at_targets(outputs, inputs["labels"])
        if logits is None:
            raise Mismatch("it has no output for each token")
        return logits.float()


def _check_unmoved(after: Tensor, before: Tensor) -> None:
    """Check that outputs ignore a change to another sequence.

    They must match almost exactly, as untrained weights leak less than any relative tolerance.
    """
    if not torch.allclose(after, before, rtol=0, atol=1e-6):
        raise Mismatch("tokens attend across sequences")


def _compare(found: Tensor | None, expected: Tensor | None, slack: float) -> None:
    if found is None or expected is None or found.shape != expected.shape:
        raise Mismatch("the logits differ in shape")
    if expected.ndim == 2 and slack < ROUNDED:  # a large bias must not hide what the input changes
        found, expected = (each - 0.9 * expected.mean(0) for each in (found, expected))
    if not (error := relative_error(found, expected)) <= slack:
        raise Mismatch(f"the logits differ by {error:.2%}")
