"""What can go wrong in a job's process. Each takes the rank last, as `jobs.launch` calls it."""

import os
import resource
import signal
import sys
from itertools import count
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mlm_collator import MLMTrainer

_CHANGES = {"step", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.link"}


def _at_each_moment(action):
    """Before each change to a file, and each step."""
    process, moments = os.getpid(), count()

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in _CHANGES) and os.getpid() == process:
            action(next(moments))

    sys.addaudithook(audit)
    register_optimizer_step_pre_hook(lambda *_: audit("step", ()))


def count_moments(rank):
    file = os.open(f"moments-{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    _at_each_moment(lambda _: os.write(file, b"."))


def signal_at_moment(number, moment, victim, rank):
    if rank == victim:
        _at_each_moment(lambda now: now == moment and os.killpg(0, number))


def signal_in_step(number, step, victim, rank):
    """To the rank and its workers, as a scheduler sends it."""
    original = MLMTrainer.training_step

    def training_step(trainer, *args, **kwargs):
        if (trainer.state.global_step + 1, rank) == (step, victim):
            os.killpg(0, number)
        return original(trainer, *args, **kwargs)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    MLMTrainer.training_step = training_step


def die_before_saving(name, step, rank):
    save = torch.save

    def dying(content, path, **settings):
        if Path(path).parts[-2:] == (f"checkpoint-{step}", name):
            signal.raise_signal(signal.SIGKILL)
        save(content, path, **settings)

    torch.save = dying


def die_in_evaluation(rank):
    MLMTrainer.evaluate = lambda *_, **__: signal.raise_signal(signal.SIGKILL)


def limit_files(size, rank):
    """As on a full disk, a write fails halfway."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def spoil_steps(steps, victim, rank, patch=setattr):
    """The loss of these steps is NaN, on one rank."""
    original = MLMTrainer.compute_loss

    def compute_loss(trainer, model, *args, **kwargs):
        loss = original(trainer, model, *args, **kwargs)
        spoiled = model.training and rank == victim and trainer.state.global_step + 1 in steps
        return loss * torch.nan if spoiled else loss

    patch(MLMTrainer, "compute_loss", compute_loss)


def die_in_replacing(renames, rank):
    """After so many of the renames that put the finished model in place."""
    done = count()

    def audit(event, arguments):
        if event == "os.rename" and Path("out/.mlm_run/model").exists() and next(done) == renames:
            signal.raise_signal(signal.SIGKILL)

    sys.addaudithook(audit)
