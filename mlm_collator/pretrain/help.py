"""The text of `train.py --help`. It comes at once, as this file imports no large library."""

from __future__ import annotations

import textwrap
from dataclasses import fields
from typing import Any

from ..collators.options import Options
from .flags import MUON, AdaptationArguments, DataArguments, ModelArguments

# What --help shows.
_ESSENTIALS = {
    "text": (
        *("train_file", "validation_file", "dataset_name", "text_column", "max_seq_length"),
        *("line_by_line", "packing", "streaming"),
    ),
    "model": (
        *("model_name_or_path", "model_size", "model_type", "tokenizer_type", "vocab_size"),
        *("add_tokens", "lora_rank"),
    ),
    "masking": ("objective", "mlm_probability", "unit"),
    "training": (
        *("max_steps", "num_train_epochs", "per_device_train_batch_size", "learning_rate"),
        *("max_tokens", "optim", "early_stopping_patience", "seed"),
    ),
    "output": ("output_dir", "resume_from_checkpoint", "do_eval", "task_file", "push_to_hub"),
}
# In place of TrainingArguments' own text, which --help cannot load, and whose defaults may differ.
OWN_HELP = {
    "max_steps": "The steps to train for. Default: by the epochs, or 1,000 with no file.",
    "num_train_epochs": "The passes over the text. Default: 3.",
    "per_device_train_batch_size": "The rows in each device's batch. Default: 32.",
    "learning_rate": "The peak rate. Default: by the model's width, or 5e-5 to adapt one.",
    "optim": f"{MUON}, or one of Trainer's. Default: {MUON} for a new BERT, and otherwise AdamW.",
    "seed": "The seed of the weights, the order and the masks. Default: 42.",
    "output_dir": "Where the model goes. Default: mlm-output.",
    "resume_from_checkpoint": "Carry on from the last complete checkpoint, or from the one named. "
    "With auto, start afresh if there is none, and go on with a finished run only if given more "
    "steps or tokens. Default: no.",
    "do_train": "Only train. Default: train and evaluate.",
    "do_eval": "Only evaluate --model_name_or_path. Default: train and evaluate.",
    "push_to_hub": "Publish the model, as --hub_model_id. Default: False.",
    "bf16": "Compute in bfloat16. Default: on a GPU or CPU that has it. false turns it off.",
    "fp16": "Compute in float16. Default: on a GPU without bfloat16.",
    "warmup_steps": "The steps that warm up. Default: 5%% of them.",
}
DESCRIPTION = "Train a masked language model on your text, or adapt a pretrained one."
USAGE = "%(prog)s [ARGUMENTS.json] [flags]"


def short_help(program: str) -> str:
    groups: tuple[Any, ...] = (DataArguments, ModelArguments, AdaptationArguments, Options)
    flags = {flag.name: flag for group in groups for flag in fields(group)}
    lines = [f"usage: {USAGE % {'prog': program}}\n", DESCRIPTION]
    for title, names in _ESSENTIALS.items():
        lines.append(f"\n{title}:")
        for name in names:
            text = OWN_HELP.get(name) or with_default(
                flags[name].metadata["help"], flags[name].default
            )
            lines.append(textwrap.fill(f"  --{name:<29}{text}", 100, subsequent_indent=" " * 33))
    lines.append("\n--help_all lists every flag, those of TrainingArguments too.")
    return "\n".join(lines)


def with_default(text: str, default: object) -> str:
    if "Default:" in text:
        return text
    shown = "none" if default in (None, "", []) else getattr(default, "value", default)
    return f"{text} Default: {shown}.".strip()
