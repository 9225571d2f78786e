"""Short training runs, each in a process of its own so that its peak memory is its own."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import torch
from transformers import (
    AutoModelForMaskedLM,
    BertConfig,
    BertForMaskedLM,
    BertForPreTraining,
    DataCollatorForLanguageModeling,
    ModernBertConfig,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from mlm_collator import MLMCollator, MLMTrainer
from mlm_collator.pretrain.flags import MODEL_SIZES

from .inputs import TOKENIZERS, tokenizer

T = TypeVar("T")
PRETRAINED = {"BERT-base": TOKENIZERS["BERT"], "ModernBERT-base": TOKENIZERS["ModernBERT"]}


class Run(NamedTuple):
    seconds_per_step: float
    tokens_per_second: float  # padding aside
    waiting: float  # the share of the time that passes between steps, fetching data
    peak_megabytes: float
    activation_megabytes: float  # the most that a step keeps for its backward pass


def in_new_process(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def megabytes(field: str) -> float:
    """Linux's count for this process: VmHWM is the peak, RssAnon leaves out mapped files."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


@dataclass(frozen=True)
class Subject:
    """A model, as a recipe that can be sent to a new process."""

    name: str = "tiny"  # a pretrained model, the size of a new BERT, or "ModernBERT" for a new one
    tokenizer: str = "BERT"
    lora: bool = False
    second_head: bool = False  # a new BERT also predicts whether a sentence is the next
    sparse_prediction: bool = False  # ModernBERT's own way to compute logits at the targets only

    def build(self) -> Any:
        torch.manual_seed(0)
        sparse: Any = {"sparse_prediction": True} if self.sparse_prediction else {}
        if self.name in PRETRAINED:
            model = AutoModelForMaskedLM.from_pretrained(PRETRAINED[self.name], **sparse).train()
        elif self.name == "ModernBERT":
            model = AutoModelForMaskedLM.from_config(ModernBertConfig(**sparse))
        else:
            layers, width, _ = MODEL_SIZES[self.name]
            words = tokenizer(self.tokenizer)
            config = BertConfig(
                vocab_size=len(words),
                pad_token_id=words.pad_token_id,
                num_hidden_layers=layers,
                hidden_size=width,
                num_attention_heads=width // 64,
                intermediate_size=4 * width,
            )
            model = (BertForPreTraining if self.second_head else BertForMaskedLM)(config)
        if not self.lora:
            return model
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["query", "value"]))


def new_trainer(
    model: Any, folder: str, *, ours: bool, rows: Any = None, words: Any = None, **settings: Any
) -> Any:
    """`words` is a tokenizer, by default BERT's."""
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 32,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    settings = defaults | settings
    padding: Any = {"pad_to_multiple_of": settings.pop("pad_to_multiple_of", None)}
    args = TrainingArguments(folder, dataloader_pin_memory=not settings["use_cpu"], **settings)
    collator = (MLMCollator if ours else DataCollatorForLanguageModeling)(
        words or tokenizer(), **padding
    )
    trainer = (MLMTrainer if ours else Trainer)(model, args, collator, rows)
    trainer.remove_callback(PrinterCallback)
    return trainer


class Stopwatch(TrainerCallback):
    """Times every step, and on the CPU weighs its activations."""

    def __init__(self, model: Any) -> None:
        self.model, self._weighing = model, ExitStack()
        self.begins: list[Any] = []
        self.ends: list[Any] = []
        self.saved: list[dict[int, int]] = []  # for each step, a storage's address -> its bytes

    def _now(self) -> Any:
        if self.model.device.type == "cpu":
            return time.process_time()  # of the one thread, whatever else the machine does
        event = torch.cuda.Event(enable_timing=True)  # the GPU's own time, read with no wait
        event.record()
        return event

    def _seconds(self, moments: list[Any]) -> list[float]:
        if self.model.device.type == "cpu":
            return moments
        torch.cuda.synchronize()
        return [self.begins[0].elapsed_time(event) / 1000 for event in moments]

    def _weigh(self, tensor: torch.Tensor) -> torch.Tensor:
        self.saved[-1][tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.saved.append({})
        if self.model.device.type == "cpu":
            self._weighing.enter_context(
                torch.autograd.graph.saved_tensors_hooks(self._weigh, lambda x: x)
            )
        self.begins.append(self._now())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._weighing.close()
        self.ends.append(self._now())

    def run(self, tokens: int, warm_up: int) -> Run:
        begins, ends = self._seconds(self.begins), self._seconds(self.ends)
        seconds = ends[-1] - ends[warm_up - 1]
        working = sum(ends[warm_up:]) - sum(begins[warm_up:])
        weights = {each.untyped_storage().data_ptr() for each in self.model.parameters()}
        on_gpu = self.model.device.type == "cuda"
        return Run(
            seconds / (len(self.ends) - warm_up),
            tokens / seconds,
            1 - working / seconds,
            torch.cuda.max_memory_allocated() / 1e6 if on_gpu else megabytes("VmHWM"),
            max(sum(step[at] for at in step.keys() - weights) for step in self.saved) / 1e6,
        )


def train(
    subject: Subject, rows: Any, batch_size: int, *, how: str, warm_up: int = 1, **settings: Any
) -> Run:
    """One pass over `rows` in their order. `how` is "stock" or "ours"."""
    watch = Stopwatch(model := subject.build())
    settings |= {"num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    settings |= {"per_device_train_batch_size": batch_size, "words": tokenizer(subject.tokenizer)}
    with TemporaryDirectory() as folder:
        trainer = new_trainer(model, folder, ours=how == "ours", rows=rows, **settings)
        trainer.add_callback(watch)
        trainer.train()
    return watch.run(sum(map(len, rows[warm_up * batch_size :]["input_ids"])), warm_up)
