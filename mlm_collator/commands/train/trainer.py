"""The command's Trainer: it can be stopped or killed at any moment, and never saves a ruin."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerControl, TrainerState

from ... import compat
from ...compat import overriding
from ...evaluation.metrics import Measurement
from ...training.trainer import MLMTrainer
from . import lora, ranks, recipe, signals
from .checkpoints import BEFORE, STATE, Record, checkpoints
from .divergence import Streak, is_finite, is_sound
from .outputs import OutputFolder
from .schedule import scheduler_settings
from .tokenizer import make_portable

_PROBE = 64  # tokens on which a model is tried before it is saved


def unweighted(collator: Any) -> Any:
    twin = copy.copy(collator)
    if twin.options.token_weights:
        twin.token_weights = None
    return twin


class Evaluator(MLMTrainer):
    """Its evaluation favours no token, so that runs with different weights compare."""

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        with overriding(self, data_collator=unweighted(self.data_collator)):
            return super().get_eval_dataloader(eval_dataset)


class RunTrainer(compat.OwnCheckpoints, Evaluator):
    model: Any
    optimizer: Any
    before: Measurement | None = None  # a pretrained model's evaluation before training

    def __init__(self, folder: OutputFolder, record: Record, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.folder, self.record = folder, record
        # Trainer would remove checkpoints file by file, and another run's among them.
        self.checkpoint_limit, self.args.save_total_limit = self.args.save_total_limit, None
        if self.is_deepspeed_enabled:  # or stage 3 would save a model with no weights
            config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            zero = config.get("zero_optimization", {})
            zero["stage3_gather_16bit_weights_on_model_save"] = True
        self.guard = Guard(self)
        self.add_callback(self.guard)
        self.saved_step = 0

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with signals.deferring_termination(self.guard.request):
            return super().train(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and self.record.muon:
            self.optimizer = recipe.optimizer(self.model, self.args)
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        with overriding(
            self.args, lr_scheduler_kwargs=scheduler_settings(self.args, num_training_steps)
        ):
            return super().create_scheduler(num_training_steps, optimizer)

    def get_train_dataloader(self) -> DataLoader[Any]:
        return _with_steady_workers(super().get_train_dataloader())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        return _with_steady_workers(super().get_eval_dataloader(eval_dataset))

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Tensor | None]:
        # Resumed at its end, Trainer would take one step more.
        if self.state.global_step >= self.state.max_steps or self.control.should_training_stop:
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        self.guard.probe = inputs["input_ids"][:1, :_PROBE]
        loss = super().training_step(model, inputs, *args, **kwargs)
        self.guard.losses.append(loss)
        return loss

    def save_checkpoint(self) -> None:
        if not self.guard.streak.is_suspect:
            self.save_checkpoint_now()

    def save_checkpoint_now(self) -> None:
        """Let Trainer write in a hidden folder, and move the result once every rank is done."""
        self.guard.check_model()
        args, state, folder = self.args, self.state, self.folder
        name = f"checkpoint-{state.global_step}"
        written = folder.partial / name
        with self.writing(name):
            with overriding(args, output_dir=str(folder.partial), push_to_hub=False):
                compat.write_checkpoint(self)
            if state.best_model_checkpoint == str(written):
                state.best_model_checkpoint = str(folder.path / name)
            ranks.wait()
            if folder.writes and self.before is not None:
                self.before.save(written / BEFORE)
            self.complete(written)
            if folder.writes:
                folder.add_folder(written)
        ranks.wait()
        self.saved_step = state.global_step
        if folder.writes:
            folder.rotate(self.record.run, self.checkpoint_limit, state.best_model_checkpoint)
        if args.push_to_hub:  # it copies the model into the folder that it uploads
            with overriding(args, output_dir=str(folder.partial / "upload")):
                Path(args.output_dir).mkdir(exist_ok=True)
                compat.push_checkpoint(self, str(folder.path / name))

    def save_unpushed(self, folder: Path) -> None:
        """The model in one piece, on which every rank must help if it is sharded."""
        if self.is_fsdp_enabled:
            self.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        with overriding(self.args, push_to_hub=False):
            self.save_model(str(folder))

    def merge_adapter(self) -> None:
        self.model = self.model_wrapped = self.model.merge_and_unload()

    def complete(self, written: Path) -> None:
        """Add what Trainer leaves out of a sharded save or got wrong, and the record last."""
        self.record = replace(self.record, serial=self.record.serial + 1)
        if not self.folder.writes:
            return
        if not (lora.is_adapted(self.model) or (written / "config.json").exists()):
            self.model.config.save_pretrained(written)
            self.processing_class.save_pretrained(written)
        make_portable(written)
        torch.save(self.args, written / "training_args.bin")
        self.state.save_to_json(written / STATE)
        self.record.write(written)

    @contextmanager
    def writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, RuntimeError) as error:  # the last is torch.save's
            raise OSError(
                f"Could not write {what} in {self.folder.path} ({error}). Check that the disk has "
                f"room. {self.way_back()}"
            ) from error

    def way_back(self) -> str:
        own = [each for each in checkpoints(self.folder.path) if each.record.run == self.record.run]
        if not own:
            return "No checkpoint was saved yet."
        return f"--resume_from_checkpoint carries on from {own[0].path}."


class Guard(TrainerCallback):
    """Agrees among the ranks, once a step, on whether the step is finite and whether to stop."""

    def __init__(self, trainer: RunTrainer) -> None:
        self.trainer = trainer
        self.request = signals.Request()
        self.streak = Streak(scaled=trainer.accelerator.mixed_precision == "fp16")
        self.losses: list[Tensor] = []
        self.probe: Tensor | None = None
        self._stopping = False

    def on_train_begin(self, args: Any, state: TrainerState, *rest: Any, **kwargs: Any) -> None:
        self.trainer.saved_step = state.global_step

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, *rest: Any, **_: Any) -> None:
        model = self.trainer.model
        finite = is_finite([*self.losses, *(weight.grad for weight in model.parameters())])
        self.losses.clear()
        broken, self._stopping = ranks.on_any(not finite, self.request.made)
        self.streak.note(state.global_step + 1, finite=not broken)
        if self.streak.is_hopeless:
            self._diverged()
        if broken and not self.streak.scaled:  # the scaler skips the step itself
            model.zero_grad(set_to_none=True)

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        control.should_training_stop |= self._stopping

    def on_epoch_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """The last step is saved too, so that a kill in the closing evaluation loses nothing."""
        if not control.should_training_stop:
            return
        if self.streak.is_suspect and not self._stopping:
            self._diverged()
        will_be_saved = control.should_save and not self._stopping
        if self.trainer.saved_step != state.global_step and not will_be_saved:
            self.trainer.save_checkpoint_now()
        if self._stopping:
            raise signals.Terminated(
                f"Stopped at step {state.global_step}. {self.trainer.way_back()}"
            )

    def check_model(self) -> None:
        if self.probe is not None:
            sound = is_sound(self.trainer.model, self.probe.to(self.trainer.args.device))
            if any(ranks.on_any(not sound)):
                self._diverged()

    def _diverged(self) -> NoReturn:
        trainer, streak = self.trainer, self.streak
        step = streak.first if streak.length else trainer.state.global_step
        precision = ", or use --bf16 in place of fp16" if streak.scaled else ""
        raise FloatingPointError(
            f"Training diverged at step {step}: the loss or its gradient is no longer finite, and "
            f"nothing was saved since. Lower --learning_rate from {trainer.args.learning_rate:.3g}"
            f"{precision}. {trainer.way_back()}"
        )


def _with_steady_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    inner = compat.torch_loader(loader)
    inner.worker_init_fn = partial(signals.start_worker, inner.worker_init_fn)
    return loader
