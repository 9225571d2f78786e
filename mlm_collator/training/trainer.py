"""`MLMTrainer`: one loss that is right however a step is divided, in training and evaluation.

Its batches come from `masking_trainer.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel
from transformers.trainer_pt_utils import nested_detach
from transformers.trainer_utils import default_compute_objective

from .. import compat
from ..collators.guards import (
    UNWEIGHTED,
    WeightedLabels,
    label_pad_of,
    padded_with,
    repadded,
    unguarded,
    weighted,
)
from ..columns import IGNORE_INDEX, LOSS_WEIGHTS
from ..compat import overriding
from ..evaluation.metrics import Evaluation, Measurement, TreatmentSums, sums_for
from ..fast.batch_layout import BatchLayout, batch_to, to_device
from ..fast.checks.dry_run import Inputs
from ..fast.install import unwrapped
from ..fast.loss.batch_loss import scored_labels, target_weights
from ..fast.loss.detection import LABEL_PAD, OwnLoss
from ..fast.outputs import loss_in
from ..fast.runner import ModelRunner
from . import checkpoint_weights
from .fsdp import sharding_by_layer
from .masking_trainer import MaskingTrainer

_CACHES = ("cache", "past_key_values")
_LAYOUT = "layout"  # an input of our own, which brings what the host worked out to `compute_loss`


class MLMTrainer(compat.WholeWeights, MaskingTrainer):
    """A Trainer whose loss is the mean over all targets of a step, however the step is split.

    It trains and evaluates with the same loss: the model's own, or a `compute_loss` override's, or
    `compute_loss_func`. Evaluation also reports perplexity and accuracy, overall and by treatment.
    With an `MLMCollator`, a mask depends only on the seed, the epoch and the example, and is fixed
    in evaluation; rate schedules and packed rows work; and the collator is saved with the model.

    Args:
        args: Trainer's arguments.
        fast_model: Skip padding and the logits away from the targets, as `fast_model` does.
        kwargs: Trainer's arguments by name.

    >>> from tempfile import mkdtemp
    >>> from transformers import BertConfig, BertForMaskedLM, TrainingArguments
    >>> from mlm_collator import MLMCollator
    >>> model = BertForMaskedLM(BertConfig(vocab_size=50, hidden_size=12, num_hidden_layers=1))
    >>> arguments = TrainingArguments(mkdtemp(), use_cpu=True, report_to="none")
    >>> collator = MLMCollator.from_ids(vocab_size=50, pad_token_id=0, mask_token_id=1)
    >>> rows = [{"input_ids": list(range(10, 30))}] * 4
    >>> MLMTrainer(model, arguments, collator).predict(rows).metrics["test_targets"]
    12
    """

    model_wrapped: nn.Module
    measurement: Measurement | None = None  # of the latest evaluation, example by example

    def __init__(self, *args: Any, fast_model: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        compat.take_loss_as_share(self)
        if (self.args.metric_for_best_model or "").endswith("perplexity"):
            self.args.greater_is_better = False  # Trainer assumes that only a loss should fall
        # DataParallel splits a batch among replicas, where a layout of the whole means nothing.
        self._fast = fast_model and self.args.n_gpu <= 1
        self._latest_runner = ModelRunner(self.model, fast=self._fast)
        self._evaluation = Evaluation(TreatmentSums(mask_id=None))
        self._added_metrics: set[str] = set()
        self._savings: ExitStack | None = None  # takes them off the model, while they are on
        self._needs_labels = True
        self._narrow_the_notebook_table()

    def _narrow_the_notebook_table(self) -> None:
        callbacks = self.callback_handler.callbacks
        for index, callback in enumerate(callbacks):
            if type(callback).__name__ == "NotebookProgressCallback":
                from .notebook import NarrowProgressCallback  # which needs IPython

                callbacks[index] = NarrowProgressCallback(self._added_metrics)

    @contextmanager
    def _with_savings(self) -> Iterator[None]:
        """The model is fast within this, and afterwards has nothing of ours on it.

        Enter it before Accelerate wraps `forward` in autocast, which the checks could not turn off.
        """
        if self._savings is not None:
            yield
            return
        with ExitStack() as stack, overriding(self, _savings=stack):
            if self.model is not None:  # as it is between the trials of a search
                stack.enter_context(self._runner.with_savings())
            yield

    @property
    def _runner(self) -> ModelRunner:
        if self._latest_runner.model is not self.model:  # as after `model_init`
            self._latest_runner = ModelRunner(self.model, fast=self._fast)
            if self._savings is not None:
                self._savings.close()
                self._savings.enter_context(self._latest_runner.with_savings())
        return self._latest_runner

    def _keep_columns_for_another_collator(self) -> None:
        with self._with_savings():  # a fast model's signature names those that one of ours reads
            super()._keep_columns_for_another_collator()

    # The loss

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Inputs,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """This batch's share of the step's loss. `num_items_in_batch` counts the step's targets."""
        # Outside `train`, the savings come off before the backward pass. Gradient checkpointing
        # would then run the layers in another way, so such a model takes the ordinary pass.
        is_ordinary = self._savings is None and self._runner.recomputes_layers
        with nullcontext() if is_ordinary else self._with_savings():
            loss, outputs = self._loss(
                model, inputs, num_items_in_batch, loss_only=not return_outputs
            )
        return (loss, outputs) if return_outputs else loss

    def _loss(
        self, model: nn.Module, inputs: Inputs, step_weight: Tensor | int | None, *, loss_only: bool
    ) -> tuple[Tensor, Any]:
        inputs = dict(inputs if _LAYOUT in inputs else self._with_layout(inputs))
        layout = inputs.pop(_LAYOUT)
        runner = self._runner
        ranks = self.accelerator.num_processes  # DDP will divide the gradients by their number
        if step_weight is None:  # the loss is then this batch's own mean
            step_weight, ranks = target_weights(inputs).sum(), 1

        if self.compute_loss_func is not None:
            if LOSS_WEIGHTS in inputs:
                raise ValueError(
                    f"compute_loss_func never sees the batch's {LOSS_WEIGHTS}. Override "
                    "compute_loss, whose inputs hold them."
                )
            labels = repadded(inputs.pop("labels"), inputs.pop(LABEL_PAD))
            outputs = runner.outputs(model, inputs, layout)
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=step_weight)
            return loss * ranks, outputs
        smoothing = self.args.label_smoothing_factor if model.training else 0.0
        weight = step_weight / ranks
        return runner.loss(
            model, inputs, layout, loss_only=loss_only, smoothing=smoothing, step_weight=weight
        )

    @property
    def _has_own_compute_loss(self) -> bool:
        return getattr(self.compute_loss, "__func__", None) is not MLMTrainer.compute_loss

    def _own_loss(self, batch: Inputs) -> OwnLoss:
        own = self._runner.own_loss(batch)
        lacking = [name for name in self.label_names if name not in batch]
        if lacking and not own.exists and not self._has_users_loss:
            raise ValueError(
                f"{own.model_name} returns no loss without {', '.join(lacking)}. Add that column "
                "to the examples, or use its masked-LM class."
            )
        return own

    @property
    def _has_users_loss(self) -> bool:
        return self._has_own_compute_loss or self.compute_loss_func is not None

    # A batch is made plain, loses the labels that no logit predicts, gains its layout, and then
    # moves to the device. All that depends on its values is done first, so nothing waits for that.

    def _plain(self, batch: Inputs) -> dict[str, Any]:
        """The batch as plain tensors, with -100 in place of any other padding in the labels."""
        if batch.get("labels") is None:
            raise ValueError("The batch has no labels. Pass data_collator=MLMCollator(tokenizer).")
        if "input_ids" not in batch:
            raise ValueError("The batch has no input_ids. MLMTrainer trains models of tokens.")
        if not torch.is_tensor(batch["labels"]):
            raise ValueError('MLMTrainer needs torch tensors. Set return_tensors="pt".')
        labels = batch["labels"]
        if WeightedLabels.is_on(labels) and LOSS_WEIGHTS not in batch:
            raise ValueError(UNWEIGHTED)
        if LABEL_PAD in batch:  # it is converted already
            return dict(batch)
        if type(labels) is Tensor and LOSS_WEIGHTS not in batch:
            labels = self._with_marked_padding(labels)
        # DataParallel cannot pass a guard on, so there every loss gets -100.
        label_pad = label_pad_of(labels) if self.args.n_gpu <= 1 else IGNORE_INDEX
        return unguarded({**batch, "labels": labels}) | {LABEL_PAD: label_pad}

    def _with_marked_padding(self, labels: Tensor) -> Tensor:
        """Pad-index labels that were stored, or made by other code, come as a plain tensor."""
        if self._collator is not None:
            return padded_with(labels, self._collator.plan.label_pad)
        pad = self._special_id("pad")
        pad_is_text = pad in [self._special_id(name) for name in ("eos", "bos", "sep")]
        model = unwrapped(self.model)
        has_classes = isinstance(model, PreTrainedModel) and model.get_output_embeddings() is None
        if pad is None or pad_is_text or has_classes or (labels == IGNORE_INDEX).any():
            return labels
        return padded_with(labels, pad)

    def _scored(self, batch: Inputs) -> dict[str, Any]:
        """The plain batch, with only the labels that the loss counts."""
        batch = self._plain(batch)
        own = self._own_loss(batch)
        return batch if self.compute_loss_func else batch | {"labels": scored_labels(batch, own)}

    def _with_layout(self, batch: Inputs) -> dict[str, Any]:
        inputs = self._scored(batch)
        return inputs | {_LAYOUT: BatchLayout.of(inputs)}

    def _for_compute_loss(self, batch: Inputs) -> dict[str, Any]:
        inputs = self._on_device(self._with_layout(batch))
        if not self._has_own_compute_loss:
            return inputs
        # An override may hand its inputs to any model and any loss.
        layout, label_pad = inputs.pop(_LAYOUT), inputs.pop(LABEL_PAD)
        labels = inputs["labels"]
        inputs["labels"] = (
            weighted(labels) if LOSS_WEIGHTS in inputs else repadded(labels, label_pad)
        )
        return self._runner.with_dense_mask(inputs, layout)

    def _on_device(self, batch: Inputs) -> dict[str, Any]:
        return batch_to(batch, self.args.device)

    def _count_targets(self, batches: list[Inputs]) -> Tensor:
        """Count the targets on all ranks, each with its loss weight."""
        counts = [target_weights(self._scored(batch)).sum() for batch in batches]
        on_this_rank = to_device(torch.stack(counts).sum(), self.args.device)
        return self.accelerator.reduce(on_this_rank, "sum")

    def _special_id(self, name: str) -> int | None:
        if self._collator is not None:
            return getattr(self._collator.vocabulary, f"{name}_id")
        tokenizer = getattr(self.data_collator, "tokenizer", self.processing_class)
        return getattr(tokenizer, f"{name}_token_id", None)

    # Training

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        with self._with_savings(), ExitStack() as stack:
            self._forget_evaluation_setup()
            # The filter would wait for the device at every batch, only to hide a NaN loss.
            stack.enter_context(overriding(self.args, logging_nan_inf_filter=False))
            if self.is_fsdp_enabled:
                stack.enter_context(sharding_by_layer(self.accelerator, self.model))
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        return output._replace(training_loss=output.metrics["train_loss"])

    def _forget_evaluation_setup(self) -> None:
        """Have Accelerate prepare the model again. One prepared to evaluate has no DDP."""
        if self.args.world_size == 1 or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return
        modules = self.model_wrapped.modules()
        if not any(isinstance(each, DistributedDataParallel) for each in modules):
            compat.forget_preparation(self.accelerator, self.model)
            self.model_wrapped = self.accelerator.unwrap_model(self.model, False)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], Tensor | None]:
        """One optimizer step's batches, masked at its rate, and their targets on all ranks."""
        batches = self._masked_batches(epoch_iterator, num_batches)
        return batches, self._count_targets(batches) if batches else None

    def training_step(self, model: nn.Module, inputs: Inputs, *args: Any, **kwargs: Any) -> Tensor:
        with self._with_savings():
            return super().training_step(model, self._for_compute_loss(inputs), *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_loss" in logs:  # Trainer adds the steps since its last log from this rank alone
            own = torch.tensor(logs["train_loss"], device=self.args.device)
            logs["train_loss"] = self.accelerator.reduce(own, "mean").item()
        super().log(logs, *args, **kwargs)

    def _state_to_save(self, state: dict[str, Tensor] | None) -> dict[str, Tensor] | None:
        if hasattr(unwrapped(self.model), "save_pretrained"):  # which knows its tied weights
            return state
        return checkpoint_weights.unshared(self.model.state_dict() if state is None else state)

    def _finish_reloading(self, checkpoint: str, missing_names: list[str]) -> None:
        checkpoint_weights.restore_missing(self.model, checkpoint, missing_names)

    def hyperparameter_search(
        self,
        hp_space: Any = None,
        compute_objective: Callable[..., float] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        objective = compute_objective or self._default_objective
        return super().hyperparameter_search(hp_space, objective, *args, **kwargs)

    def _default_objective(self, metrics: dict[str, float]) -> float:
        """Trainer's default objective sums all metrics but the loss, so hide ours from it."""
        timings = [name for name in metrics if name.endswith("_model_preparation_time")]
        hidden = {*self._added_metrics, *timings}
        return default_compute_objective({k: v for k, v in metrics.items() if k not in hidden})

    # Evaluation

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with overriding(self, _needs_labels=False):
            return super().predict(*args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._evaluation = self._new_evaluation()
        with self._with_savings():
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        loss_name = f"{metric_key_prefix}_loss"
        if loss_name not in output.metrics and not self._needs_labels:
            return output  # `predict` got no labels, so there is nothing to measure
        stock_names = {*output.metrics, loss_name}
        output.metrics.pop(loss_name, None)  # a mean of the batches' means
        ranks = gather_object([self._evaluation])
        if not ranks[0].has_targets:
            if self._needs_labels:
                raise ValueError(
                    "The evaluation rows have no target, so there is no loss. Check that their "
                    "labels are not all -100, and that they hold more than special tokens."
                )
            return output
        measured = Evaluation.metrics(ranks)
        self.measurement = Evaluation.measurement(ranks)
        ours = {f"{metric_key_prefix}_{name}": value for name, value in measured.items()}
        self._added_metrics |= ours.keys() - stock_names
        return output._replace(metrics=ours | output.metrics)  # the user's win

    def _new_evaluation(self) -> Evaluation:
        if self._collator is not None:
            return Evaluation(sums_for(self._collator))
        in_place = not getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        mask_id = self._special_id("mask") if in_place else None
        return Evaluation(TreatmentSums(mask_id, in_place=in_place))

    @torch.no_grad()
    def prediction_step(
        self,
        model: nn.Module,
        inputs: Inputs,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Tensor, Any, Any]:
        if inputs.get("labels") is None and not self._needs_labels:
            sent = self._on_device(unguarded(inputs))
            ordinary = self._runner.with_dense_mask(sent, BatchLayout.of(sent))
            return super().prediction_step(model, ordinary, prediction_loss_only, ignore_keys)
        labelled = self._plain(inputs)
        batch = labelled | {"labels": self._without_repeats(labelled["labels"])}
        targets = self._count_targets([batch])
        prepared = self._for_compute_loss(batch)
        labels = unguarded(prepared)["labels"]
        with self.compute_loss_context_manager():
            loss, outputs = self._loss_and_outputs(model, prepared, targets, prediction_loss_only)

        # Nothing shows how a loss function of the user's reads a decoder's logits.
        unclear = self.compute_loss_func is not None and self._own_loss(batch).shift
        scores = None if unclear else self._runner.scores(outputs, batch | {"labels": labels})
        self._evaluation.add(loss, targets, scores, batch | {"labels": labels.cpu()})
        if prediction_loss_only:
            return loss, None, None
        names = [name for name in self.label_names if name in labelled] or ["labels"]
        references = self._on_device({name: labelled[name] for name in names}).values()
        return loss, _one_or_all(self._predictions(outputs, ignore_keys)), _one_or_all(references)

    def _loss_and_outputs(
        self, model: nn.Module, inputs: dict[str, Any], targets: Tensor, loss_only: bool
    ) -> tuple[Tensor, Any]:
        if not self._has_own_compute_loss:
            loss, outputs = self._loss(model, inputs, targets, loss_only=loss_only)
            return loss.mean(), outputs

        result = self.compute_loss(
            model, dict(inputs), return_outputs=True, num_items_in_batch=targets
        )
        if isinstance(result, tuple):
            loss, outputs = result[:2]
        else:  # the override takes no notice of `return_outputs`
            loss = result
            _, outputs = self._loss(model, inputs, targets, loss_only=loss_only)
        return torch.as_tensor(loss, device=self.args.device).mean(), outputs

    def _without_repeats(self, labels: Tensor) -> Tensor:
        """Remove the targets from rows that Accelerate repeated to fill the last batch."""
        if self.args.world_size == 1:
            return labels
        rows = torch.arange(len(labels)) + len(labels) * self.args.process_index
        fresh = len(self.accelerator.gather_for_metrics(rows.to(self.args.device)))
        return labels.masked_fill((rows >= fresh).to(labels.device)[:, None], IGNORE_INDEX)

    def _predictions(self, outputs: Any, ignore_keys: list[str] | None) -> Iterable[Any]:
        if ignore_keys is None:
            config = getattr(self.model, "config", None)
            ignore_keys = [*getattr(config, "keys_to_ignore_at_inference", ()), *_CACHES]
        if isinstance(outputs, Mapping):
            return [outputs[name] for name in outputs if name not in ("loss", *ignore_keys)]
        parts = outputs if isinstance(outputs, tuple | list) else [outputs]
        return parts if loss_in(outputs) is None else parts[1:]


def _one_or_all(parts: Iterable[Any]) -> Any:
    detached = nested_detach(tuple(parts))
    if len(detached) == 1:
        return detached[0]
    return detached or None
