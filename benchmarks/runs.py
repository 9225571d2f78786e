"""Short training runs, each in a process of its own so that its peak memory is its own."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import torch
from transformers import (
    BertConfig,
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from mlm_collator import MLMCollator, MLMTrainer
from mlm_collator.commands.train.arguments import MODEL_SIZES

from .inputs import tokenizer

T = TypeVar("T")
WARM_UP = 3  # steps that are not timed


class Run(NamedTuple):
    seconds_per_step: float
    tokens_per_second: float  # padding aside
    waiting: float  # the share of the time that passes between steps, fetching data
    peak_megabytes: float


def in_new_process(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def megabytes(field: str) -> float:
    """Linux's count for this process: VmHWM is the peak, RssAnon leaves out mapped files."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def new_bert(size: str = "tiny") -> Any:
    layers, width, _ = MODEL_SIZES[size]
    torch.manual_seed(0)
    return BertForMaskedLM(
        BertConfig(
            num_hidden_layers=layers,
            hidden_size=width,
            num_attention_heads=width // 64,
            intermediate_size=4 * width,
        )
    )


def new_trainer(model: Any, folder: str, *, ours: bool, rows: Any = None, **settings: Any) -> Any:
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 32,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    settings = defaults | settings
    args = TrainingArguments(folder, dataloader_pin_memory=not settings["use_cpu"], **settings)
    collator = (MLMCollator if ours else DataCollatorForLanguageModeling)(tokenizer())
    trainer = (MLMTrainer if ours else Trainer)(model, args, collator, rows)
    trainer.remove_callback(PrinterCallback)
    return trainer


class Stopwatch(TrainerCallback):
    def __init__(self, model: Any) -> None:
        self.begins: list[float] = []
        self.ends: list[float] = []
        self.tokens: list[torch.Tensor] = []
        model.register_forward_pre_hook(self._count, with_kwargs=True)

    def _count(self, model: Any, args: Any, inputs: dict[str, Any]) -> None:
        if model.training:
            self.tokens.append((inputs["input_ids"] != model.config.pad_token_id).sum())

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.begins.append(time.perf_counter())

    def on_step_end(self, args: TrainingArguments, *rest: Any, **kwargs: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def train(rows: Any, *, ours: bool, steps: int, size: str = "tiny", **settings: Any) -> Run:
    model = new_bert(size)
    with TemporaryDirectory() as folder:
        settings |= {"max_steps": WARM_UP + steps}
        trainer = new_trainer(model, folder, ours=ours, rows=rows, **settings)
        trainer.add_callback(watch := Stopwatch(model))
        trainer.train()
    seconds = watch.ends[-1] - watch.ends[WARM_UP - 1]
    working = sum(watch.ends[WARM_UP:]) - sum(watch.begins[WARM_UP:])
    on_gpu = model.device.type == "cuda"
    return Run(
        seconds / steps,
        float(sum(watch.tokens[WARM_UP:])) / seconds,
        1 - working / seconds,
        torch.cuda.max_memory_allocated() / 1e6 if on_gpu else megabytes("VmHWM"),
    )
