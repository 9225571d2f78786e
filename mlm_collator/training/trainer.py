"""`MLMTrainer`. A training step reads from `get_batch_samples` down to `compute_loss`.

One rule covers every loss, whether it is the model's, a wrapper's or the user's: it is asked for
its batch's own mean, and `training_step` alone multiplies that by the batch's share of the step.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer
from transformers.trainer_utils import default_compute_objective

from .. import compat
from ..calling import Inputs
from ..collators.base import Collator
from ..collators.guards import padded_with, repadded, unguarded
from ..collators.saving import settings_of
from ..columns import IGNORE_INDEX, LOSS_WEIGHTS, STORED_COLUMNS, other_label_columns
from ..compat import overriding
from ..evaluation.metrics import Evaluation, Measurement, TreatmentSums, sums_for
from ..fast.batch_layout import BatchLayout, batch_to, to_device
from ..fast.checks.findings import Findings
from ..fast.install import unwrapped
from ..fast.replica import DataParallelWarning
from ..fast.runner import ModelRunner, target_scores
from ..hub.settings import save_settings
from . import loaders, preflight
from .batch import PreparedBatch, check_batch, without_labels
from .callback import EpochCallback, MaskingCallback
from .checkpoints import weights as checkpoint_weights
from .checkpoints.choice import last_whole_checkpoint
from .fsdp import sharding_by_layer
from .predictions import one_or_all, predictions_in, repeated_rows
from .second_head import TokenLossWatcher


class MeanLoss(NamedTuple):
    """A batch's own."""

    total: Tensor
    outputs: Any  # None if the user's code did not return them
    of_tokens: Tensor | None  # where a second head adds to it, the part that is not that head's


class MLMTrainer(compat.WholeWeights, Trainer):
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
        if getattr(self.data_collator, "mlm", True) is False:
            raise ValueError("MLMTrainer needs mlm=True. Train a causal model with Trainer.")
        compat.take_loss_as_share(self)
        if (self.args.metric_for_best_model or "").endswith("perplexity"):
            self.args.greater_is_better = False  # Trainer assumes that only a loss should fall
        if fast_model and self.args.n_gpu > 1:
            DataParallelWarning().show_once()

        self._fast = fast_model
        self._latest_runner = self._new_runner()
        self._savings: ExitStack | None = None  # takes them off the model, while they are on
        self._epochs = EpochCallback()
        self.add_callback(self._epochs)
        self._rate: float | None = None  # of the latest step, under a schedule
        self._step_rows: Tensor | None = None  # of the latest step, on the average rank
        self._running: PreparedBatch | None = None  # the batch that an override is working on
        self._counted: Findings | None = None  # of the model whose weights were last counted
        self._operations_per_token = 0
        self._evaluation = Evaluation(TreatmentSums(mask_id=None))
        self._needs_labels = True
        self._added_metrics: set[str] = set()
        self._narrow_the_notebook_table()

    # A training step

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[PreparedBatch], Tensor | None]:
        """One optimizer step's batches, and how many targets the average rank has in it.

        The average, because DDP will divide the gradients by the number of ranks.
        """
        fetched = list(islice(epoch_iterator, num_batches))
        if not fetched:
            return [], None
        if self.state.global_step == 0:
            preflight.check_vocabulary(self.data_collator, self._runner.inner)
        if (feed := self._epochs.feed) is not None:
            progress = self.state.global_step / max(self.state.max_steps, 1)
            self._rate = feed.collator.options.rate_at(progress) if feed.pads_only else None
            fetched = [feed.finish(batch, progress) for batch in fetched]

        batches = [self._prepared(batch) for batch in fetched]
        own_counts = [sum(each.targets for each in batches), sum(each.rows for each in batches)]
        counts = to_device(torch.tensor(own_counts, dtype=torch.float32), self.args.device)
        if self.args.world_size > 1:
            counts = self.accelerator.reduce(counts, "mean")
        targets, self._step_rows = counts
        if self.state.global_step == 0 and not targets and not batches[0].own_loss.has_second_head:
            preflight.check_some_row_has_a_target(self)
        return batches, targets

    def training_step(
        self, model: nn.Module, inputs: Inputs, num_items_in_batch: Tensor | int | None = None
    ) -> Tensor:
        """Trainer's own step, on this batch's share of the loss."""
        own_compute_loss = self.compute_loss

        def share_of_loss(model: nn.Module, sent: Inputs, **_: object) -> Tensor:
            with overriding(self, compute_loss=own_compute_loss):
                return self._share_of_loss(model, self._prepared(sent, batch), num_items_in_batch)

        with self._with_savings():
            self._runner.look_at_the_model()
            batch = self._prepared(inputs)
            with overriding(self, compute_loss=share_of_loss):
                return super().training_step(model, batch.inputs, num_items_in_batch)

    def _share_of_loss(
        self, model: nn.Module, batch: PreparedBatch, step_targets: Tensor | int | None
    ) -> Tensor:
        loss = self._mean_loss(model, batch, needs_outputs=False)
        target_share = _share(batch.targets, step_targets)
        if loss.of_tokens is None:
            return loss.total * target_share
        row_share = _share(batch.rows, None if step_targets is None else self._step_rows)
        of_second_head = loss.total - loss.of_tokens
        if not batch.rows:  # its mean over none is NaN
            of_second_head = of_second_head.nan_to_num()
        return loss.of_tokens * target_share + of_second_head * row_share

    def _mean_loss(
        self, model: nn.Module, batch: PreparedBatch, *, needs_outputs: bool
    ) -> MeanLoss:
        """Ask an override of `compute_loss`, or else `compute_loss_func` or the model."""
        may_add_a_head = self._has_users_loss and bool(other_label_columns(batch))
        watcher = None
        if batch.own_loss.has_second_head or may_add_a_head:
            watcher = TokenLossWatcher(batch)
        ask = self._overridden_loss if self._has_override else self._model_loss
        with overriding(self, _running=batch), watcher or nullcontext():
            loss, outputs = ask(model, batch, needs_outputs=needs_outputs)
        return MeanLoss(
            loss.mean(), outputs, None if watcher is None else watcher.token_part(outputs)
        )

    def _overridden_loss(
        self, model: nn.Module, batch: PreparedBatch, *, needs_outputs: bool
    ) -> tuple[Tensor, Any]:
        asked = {"return_outputs": True} if needs_outputs else {}
        inputs, fast_calls = batch.for_users_code(self._runner), self._runner.calls_for_the_loss
        result = self.compute_loss(model, inputs, num_items_in_batch=batch.count, **asked)
        if model.training and self._runner.calls_for_the_loss == fast_calls:
            self._runner.tell_once(
                "the speed-ups are off, as your compute_loss asks the model for every logit. "
                "super().compute_loss(model, inputs) keeps them on"
            )
        loss, outputs = result[:2] if isinstance(result, tuple) else (result, None)
        return torch.as_tensor(loss, device=self.args.device), outputs

    def _model_loss(
        self, model: nn.Module, batch: PreparedBatch, *, needs_outputs: bool
    ) -> tuple[Tensor, Any]:
        inputs, runner = dict(batch.inputs), self._runner
        if self.compute_loss_func is not None:
            if LOSS_WEIGHTS in inputs:
                raise ValueError(
                    f"compute_loss_func never sees the batch's {LOSS_WEIGHTS}. Override "
                    "compute_loss, whose inputs hold them."
                )
            runner.tell_once("the speed-ups are off, as compute_loss_func needs every logit")
            labels = repadded(inputs.pop("labels"), batch.label_pad)
            outputs = runner.outputs(model, inputs, batch.layout)
            return self.compute_loss_func(outputs, labels, num_items_in_batch=batch.count), outputs

        smoothing = self.args.label_smoothing_factor if model.training else 0.0
        own, loss_only = batch.own_loss, not needs_outputs
        return runner.loss(
            model, inputs, batch.layout, own, loss_only=loss_only, smoothing=smoothing
        )

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Inputs,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The batch's mean loss, or its summed loss divided by `num_items_in_batch`.

        An override gets the batch's own number of targets as that argument, so the two are equal.
        """
        # Outside `train`, the savings come off before the backward pass. Gradient checkpointing
        # would then run the layers in another way, so such a model takes the ordinary pass.
        is_ordinary = self._savings is None and self._runner.recomputes_layers
        with nullcontext() if is_ordinary else self._with_savings():
            if self._running is None:
                self._runner.look_at_the_model()
            batch = self._prepared(inputs, self._running)
            loss, outputs = self._model_loss(model, batch, needs_outputs=return_outputs)
        if batch is not self._running:
            loss = loss * _share(batch.targets, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    @property
    def _has_override(self) -> bool:
        return getattr(self.compute_loss, "__func__", None) is not _OWN_COMPUTE_LOSS

    @property
    def _has_users_loss(self) -> bool:
        return self._has_override or self.compute_loss_func is not None

    # Preparing a batch

    def _prepared(self, inputs: Inputs, earlier: PreparedBatch | None = None) -> PreparedBatch:
        """A batch is prepared again only if the user's code has changed it, or the model."""
        earlier = inputs if isinstance(inputs, PreparedBatch) else earlier
        if earlier is not None and earlier.is_in(inputs):
            if earlier.own_loss == self._runner.own_loss(earlier.on_host, earlier.label_pad):
                return earlier
            inputs = dict(earlier)

        check_batch(inputs)
        if type(inputs["labels"]) is Tensor and LOSS_WEIGHTS not in inputs:
            inputs = {**inputs, "labels": self._with_marked_padding(inputs["labels"])}
        keeps_labels = self.compute_loss_func is not None
        batch = PreparedBatch(inputs, self._runner, self.args.device, keeps_labels=keeps_labels)
        lacking = [name for name in self.label_names if name not in batch]
        if lacking and not (batch.own_loss.exists or self._has_users_loss):
            raise ValueError(
                f"{batch.own_loss.model_name} returns no loss without {', '.join(lacking)}. Add "
                "that column to the examples, or use its masked-LM class."
            )
        return batch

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

    def _special_id(self, name: str) -> int | None:
        if self._collator is not None:
            return getattr(self._collator.vocabulary, f"{name}_id")
        tokenizer = getattr(self.data_collator, "tokenizer", self.processing_class)
        return getattr(tokenizer, f"{name}_token_id", None)

    @property
    def _collator(self) -> Collator | None:
        return self.data_collator if isinstance(self.data_collator, Collator) else None

    # The speed-ups, which are on the model only while we use it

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
            self._latest_runner = self._new_runner()
            if self._savings is not None:
                self._savings.close()
                self._savings.enter_context(self._latest_runner.with_savings())
        return self._latest_runner

    def _new_runner(self) -> ModelRunner:
        level = logging.WARNING if self.is_world_process_zero() else logging.INFO
        has_replicas = self.args.n_gpu > 1
        return ModelRunner(self.model, fast=self._fast, has_replicas=has_replicas, log_level=level)

    # A whole run

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        self.remove_callback(MaskingCallback)  # its work is done here, and its limits do not apply
        if resume_from_checkpoint is True:
            folder, is_full = Path(self.args.output_dir), not self.args.save_only_model
            resume_from_checkpoint = str(last_whole_checkpoint(folder, needs_optimizer=is_full))
        checkpoint = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        self._epochs.collator = self._collator
        self._epochs.checkpoint = None if self.args.ignore_data_skip else checkpoint

        with self._with_savings(), ExitStack() as stack:
            self._forget_evaluation_setup()
            # The filter would wait for the device at every batch, only to hide a NaN loss.
            stack.enter_context(overriding(self.args, logging_nan_inf_filter=False))
            if loaders.shards_stream(self, self._epochs.checkpoint):  # which finds its own place
                stack.enter_context(overriding(self.args, ignore_data_skip=True))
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

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()  # again for each trial of a search
        if self.accelerator.dataloader_config.dispatch_batches is None:
            self.accelerator.dataloader_config.dispatch_batches = False  # it needs equal widths

    def get_train_dataloader(self) -> DataLoader[Any]:
        if self._collator is None:
            self._keep_columns_for_another_collator()
            return super().get_train_dataloader()
        return loaders.for_training(self, super().get_train_dataloader, self._epochs.checkpoint)

    def _keep_columns_for_another_collator(self) -> None:
        with self._with_savings():  # a fast model's signature names those that one of ours reads
            compat.keep_columns(self, STORED_COLUMNS)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_loss" in logs:  # Trainer adds the steps since its last log from this rank alone
            own = torch.tensor(logs["train_loss"], device=self.args.device)
            logs["train_loss"] = self.accelerator.reduce(own, "mean").item()
        if "loss" in logs and self._rate is not None:
            logs["mlm_probability"] = self._rate
        super().log(logs, *args, **kwargs)

    def floating_point_ops(self, inputs: Inputs) -> int:
        """Trainer would count the model's weights again at every step."""
        if self._counted is not self._runner.findings:
            self._counted = self._runner.findings
            self._operations_per_token = super().floating_point_ops({"input_ids": torch.ones(1)})
        return self._operations_per_token * inputs["input_ids"].numel()

    def _narrow_the_notebook_table(self) -> None:
        callbacks = self.callback_handler.callbacks
        for index, callback in enumerate(callbacks):
            if type(callback).__name__ == "NotebookProgressCallback":
                from .notebook import NarrowProgressCallback  # which needs IPython

                callbacks[index] = NarrowProgressCallback(self._added_metrics)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self._collator is not None and self.args.should_save:  # first, so that a push has it
            folder = Path(output_dir or self.args.output_dir)
            folder.mkdir(parents=True, exist_ok=True)
            save_settings(settings_of(self._collator), folder)
        if self._epochs.sharded_loader is not None and self.is_in_train and output_dir is not None:
            self._epochs.sharded_loader.save_positions(Path(output_dir))
        with compat.saving_on_any_machine(self.model):
            super().save_model(output_dir, *args, **kwargs)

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

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        if eval_dataset is None or isinstance(eval_dataset, str):
            rows = self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]
        else:
            rows = eval_dataset
        return self._evaluation_loader(super().get_eval_dataloader, rows)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return self._evaluation_loader(super().get_test_dataloader, test_dataset)

    def _evaluation_loader(self, build: Any, rows: Any) -> DataLoader[Any]:
        self.remove_callback(MaskingCallback)
        if self._collator is None:
            self._keep_columns_for_another_collator()
        return loaders.for_evaluation(self, build, rows)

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
        if not any(rank.has_targets for rank in ranks):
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
        self._runner.look_at_the_model()
        if inputs.get("labels") is None and not self._needs_labels:
            sent = batch_to(unguarded(inputs), self.args.device)
            ordinary = self._runner.with_dense_mask(sent, BatchLayout.of(sent))
            return super().prediction_step(model, ordinary, prediction_loss_only, ignore_keys)

        batch = labelled = self._prepared(inputs)
        if self.args.world_size > 1:
            repeats = repeated_rows(len(batch["labels"]), self.accelerator)
            batch = self._prepared(without_labels(batch, repeats)) if repeats.any() else batch
        loss = self._evaluated(model, batch, needs_outputs=not prediction_loss_only)
        if prediction_loss_only:
            return loss.total, None, None
        names = [name for name in self.label_names if name in labelled] or ["labels"]
        references = batch_to(unguarded({name: labelled[name] for name in names}), self.args.device)
        predictions = predictions_in(loss.outputs, self.model, ignore_keys)
        return loss.total, predictions, one_or_all(references.values())

    def _evaluated(
        self, model: nn.Module, batch: PreparedBatch, *, needs_outputs: bool
    ) -> MeanLoss:
        """Add a batch to the evaluation's sums."""
        with self.compute_loss_context_manager():
            loss = self._mean_loss(model, batch, needs_outputs=needs_outputs or self._has_override)
            if loss.outputs is None:  # the override takes no notice of `return_outputs`
                _, outputs = self._model_loss(model, batch, needs_outputs=needs_outputs)
                loss = loss._replace(outputs=outputs)

        of_tokens = loss.total if loss.of_tokens is None else loss.of_tokens
        if loss.of_tokens is not None and batch.rows:
            self._evaluation.add_second_head(float(loss.total - of_tokens), batch.rows)
        if batch.targets:
            # Nothing shows how a loss function of the user's reads a decoder's logits.
            shift = (
                None if self.compute_loss_func and batch.own_loss.shift else batch.own_loss.shift
            )
            scores = target_scores(loss.outputs, batch.inputs["labels"], shift)
            self._evaluation.add(float(of_tokens), batch.targets, scores, batch.on_host)
        return loss


_OWN_COMPUTE_LOSS = MLMTrainer.compute_loss  # so that a patch of the class counts as an override


def _share(count: float, of_step: Tensor | int | None) -> Tensor | float:
    """A batch's share of the step. A step with nothing to count has the loss 0, and not 0 / 0."""
    if of_step is None or not count:
        return float(count > 0)
    return count / of_step
