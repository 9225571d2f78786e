"""A Trainer for masked language models: the right loss, with no work spent off the targets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_utils import has_length

from .. import hub
from ..batches.arrow import FastDataset, fast_dataset, is_plain
from ..collators.mlm import MLMCollator
from ..collators.steps import Fixed
from ..columns import GUIDE_COLUMNS, IGNORE_INDEX
from . import loaders
from .attention import PackedAttention, sequence_numbers
from .callback import EpochCallback, MaskingCallback, training_view
from .head import Slots, TargetsOnlyHead, has_plain_head, logits_of, target_positions
from .metrics import Tally, score_rows


class MLMTrainer(Trainer):
    """Takes Trainer's arguments. With an `MLMCollator` as `data_collator`:

    - the loss is the mean over all targets of a step, however the step is split;
    - logits are computed only at the targets, where the model allows it;
    - an example's mask depends only on the seed and the epoch, and is fixed in evaluation;
    - evaluation reports loss, perplexity and accuracy, overall and by treatment;
    - rate schedules and packed rows work, and the collator is saved with the model.
    """

    model_wrapped: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self.data_collator, "mlm", True) is False:
            raise ValueError("MLMTrainer needs mlm=True. Train a causal model with Trainer.")
        self.model_accepts_loss_kwargs = True  # that is, `compute_loss` divides by the whole step
        if self.accelerator.dataloader_config.dispatch_batches is None:
            self.accelerator.dataloader_config.dispatch_batches = False  # it needs equal widths
        self._epochs = EpochCallback()
        self.add_callback(self._epochs)
        self._head, self._slots, self._tally = TargetsOnlyHead(), Slots(), Tally()
        self._packed: PackedAttention | None = None
        self._located: tuple[Tensor, Tensor] | None = None  # labels, and where their targets are

    @property
    def _collator(self) -> MLMCollator | None:
        return self.data_collator if isinstance(self.data_collator, MLMCollator) else None

    # Loading

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        if self._collator is not None:
            needed = ["input_ids", "attention_mask", "position_ids", "labels", *GUIDE_COLUMNS]
            self._signature_columns: list[str] = list({*self._signature_columns, *needed})

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        self.remove_callback(MaskingCallback)  # its work is done here, and its limits do not apply
        collator = self._collator
        if collator is None:
            return super()._get_dataloader(
                dataset, description, batch_size, sampler_fn, is_training, dataloader_key
            )
        plain_calls = not collator.overrides("__call__", "torch_call")
        if is_training and collator.rate_schedule and not plain_calls:
            raise ValueError(
                "A rate schedule calls the collator's pad and mask, which would skip this "
                "subclass's __call__ or torch_call. Override those two instead."
            )

        source = dataset = dataset.dataset if isinstance(dataset, FastDataset) else dataset
        if is_plain(dataset) and plain_calls:
            dataset = fast_dataset(self._remove_unused_columns(dataset, description))
        elif isinstance(dataset, IterableDataset) and self.args.world_size > 1:
            if not is_training:
                dataset = loaders.EvenStream(dataset, batch_size * self.args.world_size)
            elif not has_length(dataset):
                dataset = loaders.SharedStream(dataset)

        # Evaluation scores every row of the dataset that it was given, never a cached loader's.
        evaluation = {"dataloader_drop_last": False, "dataloader_persistent_workers": False}
        with _setting(self.args, {} if is_training else evaluation):
            sample = sampler_fn and (lambda _: sampler_fn(source))
            loader = super()._get_dataloader(dataset, description, batch_size, sample, is_training)

        if is_training:
            view = training_view(collator, self.args)
        else:
            view = collator if isinstance(collator.randomness, Fixed) else collator.fixed()
            loaders.inner(loader).generator = torch.Generator()  # spares dropout's generator
        if isinstance(dataset, FastDataset):
            loaders.inner(loader).collate_fn = view  # a column filter would build the rows again
        else:
            loaders.set_collator(loader, view)
        loader.device = None  # batches stay on the host until their targets are counted
        return loader

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | None]:
        """One optimizer step's batches, and the number of their targets on all ranks."""
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        if not batches:
            return [], None
        view = self._epochs.view
        if view is not None and view.rate_schedule:
            progress = self.state.global_step / self.state.max_steps
            view.mlm_probability = view.options.rate_at(progress)
            batches = [view.mask(batch) for batch in batches]
        targets = torch.stack([(self._labels(batch) != IGNORE_INDEX).sum() for batch in batches])
        return batches, self.accelerator.reduce(targets.sum().to(device), "sum")

    def _labels(self, inputs: Mapping[str, Any]) -> Tensor:
        """The labels, with -100 in place of any other padding."""
        if inputs.get("labels") is None:
            raise ValueError("The batch has no labels. Pass data_collator=MLMCollator(tokenizer).")
        labels = inputs["labels"]
        if not torch.is_tensor(labels):
            raise ValueError('MLMTrainer needs torch tensors. Set return_tensors="pt".')
        pad = self._collator.masker.label_pad if self._collator else self._special_id("pad")
        if pad is None or pad == IGNORE_INDEX:
            return labels
        return labels.masked_fill(labels == pad, IGNORE_INDEX)

    def _special_id(self, name: str) -> int | None:
        if self._collator is not None:
            return getattr(self._collator.vocabulary, f"{name}_id")
        tokenizer = getattr(self.data_collator, "tokenizer", self.processing_class)
        return getattr(tokenizer, f"{name}_token_id", None)

    def _prepare_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Do on the host whatever depends on the data, so that the device is never asked."""
        labels = self._labels(inputs)
        if self.args.torch_compile or self.args.device.type != "cpu":
            bound = self._collator.options.most_targets(labels.shape[1]) if self._collator else None
            positions = self._slots.positions(labels, bound)
        else:
            positions = target_positions(labels)
        sequences = sequence_numbers(inputs)

        prepared = super()._prepare_inputs({**inputs, "labels": labels})
        if sequences is not None:
            if self._packed is None or self._packed.model is not self.model:
                autocast = self.accelerator.mixed_precision != "no"
                self._packed = PackedAttention(self.model, low_precision=autocast)
            prepared = self._packed.convert(prepared, sequences)
        self._located = prepared["labels"], self._prepare_input(positions)
        return prepared

    def _locate(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Tensor, Tensor]:
        """A batch -> the model's inputs, the labels, and the flat positions to score."""
        if self._located is None or self._located[0] is not inputs.get("labels"):
            inputs = self._prepare_inputs(inputs)
        assert self._located is not None
        return {name: inputs[name] for name in inputs if name != "labels"}, *self._located

    # Training

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._epochs.collator = self._collator
        self._forget_evaluation_setup()
        with self._targets_only():
            output = super()._inner_training_loop(*args, **kwargs)
        return output._replace(training_loss=output.metrics["train_loss"])

    def _forget_evaluation_setup(self) -> None:
        """Accelerate prepares a model once. If that was to evaluate, nothing syncs the ranks."""
        if self.args.world_size == 1 or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return
        wrapped = getattr(self.model_wrapped, "_orig_mod", self.model_wrapped)
        if not isinstance(wrapped, DistributedDataParallel):
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.accelerator.unwrap_model(self.model, False)

    @contextmanager
    def _targets_only(self) -> Iterator[None]:
        # DataParallel splits a batch among replicas, where the flat positions mean nothing.
        with self._head.attached(self.model if self.args.n_gpu <= 1 else None):
            yield

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """This batch's share of the step's loss. `num_items_in_batch` counts the step's targets."""
        features, labels, positions = self._locate(inputs)
        own_targets = (labels != IGNORE_INDEX).sum()
        targets = own_targets if num_items_in_batch is None else num_items_in_batch
        ranks = 1 if num_items_in_batch is None else self.accelerator.num_processes  # DDP averages
        share = ranks / torch.as_tensor(targets).clamp(min=1)

        if self.compute_loss_func is not None:
            outputs = model(**features)
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=targets) * ranks
        elif self._has_own_loss() and own_targets:
            outputs = model(**features, labels=labels)
            mean = outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]
            loss = mean * own_targets * share
        else:
            logits, outputs = self._logits(model, features, positions, everywhere=return_outputs)
            loss = share * nn.functional.cross_entropy(
                logits.float(),
                labels.flatten()[positions],
                reduction="sum",
                label_smoothing=self.args.label_smoothing_factor,
            )
        return (loss, outputs) if return_outputs else loss

    def _has_own_loss(self) -> bool:
        """Whether to ask the model for its mean loss, which may hold terms of its own."""
        plain = has_plain_head(self.model) or self.args.label_smoothing_factor
        return not plain and "labels" in self.label_names and self.args.n_gpu <= 1

    def _logits(
        self, model: nn.Module, features: dict[str, Any], positions: Tensor, *, everywhere: bool
    ) -> tuple[Tensor, Any]:
        """The logits at `positions`, and the model's full outputs if `everywhere`."""
        if everywhere:
            outputs = model(**features)
            return logits_of(outputs).flatten(0, 1)[positions], outputs
        with self._targets_only():
            return self._head.logits(model, features, positions), None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        view = self._epochs.view
        if "loss" in logs and view is not None and view.rate_schedule:
            logs["mlm_probability"] = view.mlm_probability
        if "train_loss" in logs:  # Trainer adds the steps since its last log from this rank alone
            own = torch.tensor(logs["train_loss"], device=self.args.device)
            logs["train_loss"] = self.accelerator.reduce(own, "mean").item()
        super().log(logs, *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if self._collator is not None and self.args.should_save:
            hub.save_settings(self._collator.settings(), output_dir or self.args.output_dir)

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._tally = Tally()
        with self._targets_only():
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        output.metrics.pop(f"{metric_key_prefix}_loss", None)  # a mean of the batches' means
        measured = self._tally.metrics(by_treatment=self._special_id("mask") is not None)
        for name, value in measured.items():
            output.metrics.setdefault(f"{metric_key_prefix}_{name}", value)  # the user's win
        return output

    @torch.no_grad()
    def prediction_step(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        features, labels, positions = self._locate(self._prepare_inputs(inputs))
        with self.compute_loss_context_manager():
            logits, outputs = self._logits(
                model, features, positions, everywhere=not prediction_loss_only
            )
        ids, mask_id = features["input_ids"], self._special_id("mask")
        wanted = labels.flatten()[positions]
        losses = nn.functional.cross_entropy(logits.float(), wanted, reduction="none")
        rows = score_rows(losses, logits.argmax(-1), positions, ids, labels, mask_id)
        self._tally.add(self.accelerator.gather_for_metrics(rows))
        targets, loss, _ = rows.sum((0, 1))
        loss = loss / targets.clamp(min=1)
        return (loss, None, None) if prediction_loss_only else (loss, logits_of(outputs), labels)


@contextmanager
def _setting(target: Any, values: Mapping[str, Any]) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)
