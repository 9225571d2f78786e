"""The Trainer of `train.py`, and the callback that watches each of its steps."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerControl, TrainerState

from .. import compat
from ..collators.randomness import Fixed
from ..compat import overriding
from ..corpus.selection import Scored
from ..evaluation.metrics import Measurement
from ..training.trainer import MLMTrainer
from . import distributed, signals
from .callbacks import NonFiniteStreak, find_the_best, has_finite_outputs, is_finite
from .checkpoints.files import ARGUMENTS
from .checkpoints.held_out import History
from .checkpoints.manager import CheckpointManager
from .checkpoints.record import BEFORE, STATE
from .flags import MUON
from .report.sources import examples_by_source, loss_by_source
from .setup import lora, recipe
from .setup.data import Data
from .setup.recipe import scheduler_settings
from .setup.tokenizer import make_portable
from .throughput import Throughput

_PROBE = 64  # tokens on which a model is tried before it is saved
IGNORES_FOUND_INF = ("mps",)  # its fused AdamW takes the step all the same, before torch 2.13


def for_evaluation(collator: Any) -> Any:
    """A copy with fixed masks that favours no token, so that runs with other weights compare."""
    twin = collator.fixed(collator.randomness.seed if type(collator.randomness) is Fixed else 0)
    if twin.options.token_weights:
        twin.token_weights = None
    return twin


class RunTrainer(compat.OwnCheckpoints, MLMTrainer):
    """Saves through the checkpoint manager, never non-finite weights, and stops at SIGTERM."""

    model: Any
    optimizer: Any
    before: Measurement | None = None  # a pretrained model's evaluation before training

    def __init__(
        self,
        manager: CheckpointManager,
        data: Data,
        history: History,
        scored: Scored,
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        self.manager, self.data, self.history = manager, data, history
        if self.is_deepspeed_enabled:  # or stage 3 would save a model with no weights
            config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            zero = config.get("zero_optimization", {})
            zero["stage3_gather_16bit_weights_on_model_save"] = True
        self.watchdog = Watchdog(self)
        self.add_callback(self.watchdog)
        self.throughput = Throughput(manager.record.tokens or 0)
        self.add_callback(self.throughput)
        self.sources = examples_by_source(scored, for_evaluation(self.data_collator))
        self.saved_step = 0

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with signals.deferring_termination(self.watchdog.request):
            return super().train(*args, **kwargs)

    def finish_resuming(self, checkpoint: Path, flags: Mapping[str, Any]) -> None:
        """Restore what Trainer does not, and apply the `flags` that the checkpoint would undo."""
        has_muon = self.manager.record.muon
        if "optim" in flags and (flags["optim"] == MUON) != has_muon:
            own = "Muon" if has_muon else "optimizer"
            warnings.warn(f"--optim is new, but the checkpoint's {own} stays.", stacklevel=2)
        recipe.realign(self.lr_scheduler, flags.get("learning_rate"))
        find_the_best(self.state, checkpoint)
        if (checkpoint / BEFORE).exists():
            self.before = Measurement.load(checkpoint / BEFORE)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and self.manager.record.muon:
            self.optimizer = recipe.optimizer(self.model, self.args)
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        with overriding(
            self.args, lr_scheduler_kwargs=scheduler_settings(self.args, num_training_steps)
        ):
            return super().create_scheduler(num_training_steps, optimizer)

    def get_train_dataloader(self) -> DataLoader[Any]:
        if not self.args.auto_find_batch_size:
            compat.use_given_batch_size(self)
        return _with_workers_that_outlast_sigterm(super().get_train_dataloader())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        with overriding(self, data_collator=for_evaluation(self.data_collator)):
            return _with_workers_that_outlast_sigterm(super().get_eval_dataloader(eval_dataset))

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Tensor | None]:
        # Resumed at its end, Trainer would take one step more.
        if self.state.global_step >= self.state.max_steps or self.control.should_training_stop:
            self.control.should_training_stop = True
            return [], None
        batches, targets = super().get_batch_samples(*args, **kwargs)
        self.throughput.count(batches)
        return batches, targets

    def compute_loss_context_manager(self) -> Any:
        if self.manager.record.cpu_bfloat16 and self.model.training:  # scores stay in float32
            return torch.autocast("cpu", torch.bfloat16)
        return super().compute_loss_context_manager()

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        self.watchdog.probe = inputs["input_ids"][:1, :_PROBE]
        loss = super().training_step(model, inputs, *args, **kwargs)
        self.watchdog.losses.append(loss)
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= self.throughput.figures()
            if self.manager.record.tokens is None:  # an older checkpoint's steps were not counted
                del logs["tokens"]
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        if "eval_loss" not in output.metrics or self.measurement is None:
            return output
        losses = loss_by_source(self.sources, self.measurement)
        by_source = {f"eval_{name}_loss": loss for name, loss in losses.items()}
        return output._replace(metrics=by_source | output.metrics)

    def note_tokens(self) -> None:
        if self.manager.record.tokens is not None:
            self.manager.record = replace(self.manager.record, tokens=self.throughput.total())

    def save_checkpoint(self) -> None:
        if not self.watchdog.read_verdicts().is_suspect:
            self.save_checkpoint_now()

    def save_checkpoint_now(self) -> None:
        self.watchdog.check_model()
        self.note_tokens()
        self.manager.save_checkpoint(self.state, self._write_checkpoint, self._complete_checkpoint)
        self.saved_step = self.state.global_step

    def _write_checkpoint(self, folder: Path) -> None:
        with overriding(self.args, output_dir=str(folder.parent)):
            compat.write_checkpoint(self)
        if self.state.best_model_checkpoint == str(folder):
            self.state.best_model_checkpoint = str(self.manager.path / folder.name)

    def _complete_checkpoint(self, folder: Path) -> None:
        if self.before is not None:
            self.before.save(folder / BEFORE)
        self.complete(folder)

    def write_model(self, folder: Path) -> None:
        """The model in one piece, on which every rank must help if it is sharded."""
        if self.is_fsdp_enabled:
            self.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        self.save_model(str(folder))

    def merge_adapter(self) -> None:
        self.model = self.model_wrapped = self.model.merge_and_unload()

    def complete(self, folder: Path) -> None:
        """Add what Trainer leaves out of a sharded save, and correct what it wrote."""
        if not (lora.is_adapted(self.model) or (folder / "config.json").exists()):
            self.model.config.save_pretrained(folder)
            self.processing_class.save_pretrained(folder)
        make_portable(folder)
        self.history.save(folder)
        torch.save(self.args, folder / ARGUMENTS)
        self.state.save_to_json(folder / STATE)


class Watchdog(TrainerCallback):
    """Skips each step that is not finite on some rank, and stops all ranks together.

    The verdicts stay on the device, where a fused optimizer reads them. The host reads them only
    when it has to wait anyway: to log, save or stop.
    """

    def __init__(self, trainer: RunTrainer) -> None:
        self.trainer = trainer
        self.request = signals.StopRequest()
        self.streak = NonFiniteStreak(scaled=trainer.accelerator.mixed_precision == "fp16")
        self.losses: list[Tensor] = []
        self.probe: Tensor | None = None
        self._stopping = False
        self._unread: dict[int, Tensor] = {}  # by step: 1.0 if it was not finite

    def on_train_begin(self, args: Any, state: TrainerState, *rest: Any, **kwargs: Any) -> None:
        self.trainer.saved_step = state.global_step

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, *rest: Any, **_: Any) -> None:
        model, accelerator = self.trainer.model, self.trainer.accelerator
        finite = is_finite([*self.losses, *(weight.grad for weight in model.parameters())])
        self.losses.clear()
        broken = accelerator.reduce((~finite).float(), "sum").clamp(max=1)
        self._unread[state.global_step + 1] = broken
        if self.streak.scaled:  # the scaler skips the step itself
            return
        optimizer = getattr(self.trainer.optimizer, "optimizer", None)  # inside Accelerate's
        can_skip = getattr(optimizer, compat.SKIPS_ON_DEVICE, False)
        if can_skip and args.device.type not in IGNORES_FOUND_INF:
            setattr(optimizer, compat.FOUND_INF, broken)
        elif broken:
            model.zero_grad(set_to_none=True)

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        (self._stopping,) = distributed.on_any(self.request.made)
        control.should_training_stop |= self._stopping

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        self.read_verdicts()

    def read_verdicts(self) -> NonFiniteStreak:
        unread, self._unread = self._unread, {}
        verdicts = torch.stack([*unread.values()]).tolist() if unread else []
        for step, broken in zip(unread, verdicts, strict=True):
            self.streak.note(step, finite=not broken)
            if self.streak.is_hopeless:
                self._diverged()
        return self.streak

    def on_epoch_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """The last step is saved too, so that a kill in the closing evaluation loses nothing."""
        if not control.should_training_stop:
            return
        if self.read_verdicts().is_suspect and not self._stopping:
            self._diverged()
        will_be_saved = control.should_save and not self._stopping
        if self.trainer.saved_step != state.global_step and not will_be_saved:
            self.trainer.save_checkpoint_now()
        if self._stopping:
            raise signals.Terminated(
                f"Stopped at step {state.global_step}. {self.trainer.manager.resume_advice()}"
            )

    def check_model(self) -> None:
        if self.probe is not None:
            sound = has_finite_outputs(self.trainer.model, self.probe.to(self.trainer.args.device))
            if any(distributed.on_any(not sound)):
                self._diverged()

    def _diverged(self) -> NoReturn:
        trainer, streak = self.trainer, self.streak
        step = streak.first if streak.length else trainer.state.global_step
        precision = ", or use --bf16 in place of fp16" if streak.scaled else ""
        raise FloatingPointError(
            f"Training diverged at step {step}: the loss or its gradient is no longer finite, and "
            f"nothing was saved since. Lower --learning_rate from {trainer.args.learning_rate:.3g}"
            f"{precision}. {trainer.manager.resume_advice()}"
        )


def _with_workers_that_outlast_sigterm(loader: DataLoader[Any]) -> DataLoader[Any]:
    inner = compat.torch_loader(loader)
    inner.worker_init_fn = partial(signals.start_worker, inner.worker_init_fn)
    return loader
