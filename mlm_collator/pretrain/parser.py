"""The parser of `train.py`'s command line, and its two help texts."""

from __future__ import annotations

import argparse
import json
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser, TrainingArguments

from .. import compat
from .._version import __version__
from ..cli.flags import add_masking_flags, true_or_false
from ..objectives.denoisers import SpanOptions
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
        *("optim", "early_stopping_patience", "seed"),
    ),
    "output": ("output_dir", "resume_from_checkpoint", "do_eval", "task_file", "push_to_hub"),
}
# In place of TrainingArguments' own text, where this command's default depends on more.
_OWN_HELP = {
    "max_steps": "The steps to train for. Default: by the epochs, or 1,000 with no file.",
    "num_train_epochs": "The passes over the text.",
    "per_device_train_batch_size": "The rows in each device's batch.",
    "learning_rate": "The peak rate. Default: by the model's width, or 5e-5 to adapt one.",
    "optim": f"{MUON}, or one of Trainer's. Default: {MUON} for a new BERT, and otherwise AdamW.",
    "seed": "The seed of the weights, the order and the masks.",
    "do_train": "Only train. Default: train and evaluate.",
    "do_eval": "Only evaluate --model_name_or_path. Default: train and evaluate.",
    "push_to_hub": "Publish the model, as --hub_model_id.",
    "bf16": "Compute in bfloat16. Default: on a GPU that has it.",
    "fp16": "Compute in float16. Default: on a GPU without bfloat16.",
    "warmup_steps": "The steps that warm up. Default: 5%% of them.",
}
_DESCRIPTION = "Train a masked language model on your text, or adapt a pretrained one."


class Parser(argparse.ArgumentParser):
    masking_names: list[str]

    def error(self, message: str) -> Any:
        raise ValueError(f"{message}. See --help.")

    def short_help(self) -> str:
        helps = {flag: each.help for each in compat.actions(self) for flag in each.option_strings}
        lines = [self.format_usage(), _DESCRIPTION]
        for title, names in _ESSENTIALS.items():
            lines.append(f"\n{title}:")
            for name in names:
                entry = f"  --{name:<29}{helps[f'--{name}']}".replace("%%", "%")
                lines.append(textwrap.fill(entry, 100, subsequent_indent=" " * 33))
        lines.append("\n--help_all lists every flag, those of TrainingArguments too.")
        return "\n".join(lines)


class _ShortHelp(argparse.Action):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        print(parser.short_help())
        parser.exit()


def new_parser(own_defaults: Mapping[str, Any]) -> Parser:
    """Its result holds just the flags that were given. `own_defaults` are for the help."""
    masking = argparse.ArgumentParser(add_help=False)
    masking_names = add_masking_flags(masking, SpanOptions)
    parser = Parser(
        parents=[
            _group("data", DataArguments),
            _group("model and tokenizer", ModelArguments),
            masking,
            _group("adaptation", AdaptationArguments),
            _group("TrainingArguments", TrainingArguments),
        ],
        usage="%(prog)s [ARGUMENTS.json] [flags]",
        description=_DESCRIPTION,
        allow_abbrev=False,
        add_help=False,
        conflict_handler="resolve",
    )
    parser.masking_names = masking_names
    _add_own_flags(parser)
    for action in compat.actions(parser):
        if action.dest == "optim":
            action.choices = [MUON, *(action.choices or ())]
        action.help = _help_of(action, own_defaults)
        action.default = argparse.SUPPRESS

    parser.add_argument(
        "-h",
        "--help",
        action=_ShortHelp,
        nargs=0,
        default=argparse.SUPPRESS,
        help="Show the usual flags.",
    )
    parser.add_argument("--help_all", action="help", help="Show every flag.")
    parser.add_argument("--version", action="version", version=f"mlm_collator {__version__}")
    return parser


def _group(title: str, flags: type) -> argparse.ArgumentParser:
    """A dataclass's flags, which --help_all lists under `title`."""
    parser = HfArgumentParser(flags, add_help=False)
    compat.set_title(parser, title)
    return parser


def _add_own_flags(parser: Parser) -> None:
    """Those that TrainingArguments lacks in some release, or parses in another way."""
    run = parser.add_argument_group("output")
    switch: dict[str, Any] = {"type": true_or_false, "nargs": "?", "const": True, "default": False}
    run.add_argument("--output_dir", help="Where the model goes.")
    run.add_argument(
        "--resume_from_checkpoint",
        nargs="?",
        const="latest",
        help="Carry on from the last complete checkpoint, or from the one named. With auto, "
        "start afresh if there is none, and do nothing if the run is finished.",
    )
    run.add_argument(
        "--prepare_only", help="Put the tokenizer and the rows in the cache, and stop.", **switch
    )
    run.add_argument(
        "--overwrite_output_dir",
        help="Replace a model, checkpoints or other files that are in the way, but no input.",
        **switch,
    )
    run.add_argument(
        "--warmup_ratio", type=float, default=0.05, help="The share of steps that warm up."
    )
    run.add_argument(  # HfArgumentParser would take only the true and false
        "--include_num_input_tokens_seen",
        type=lambda text: {"true": "all", "false": "no"}.get(text.lower(), text),
        choices=["no", "all", "non_padding"],
        nargs="?",
        const="all",
        default="no",
        help="Which tokens to count in the logs.",
    )


def _help_of(action: argparse.Action, own_defaults: Mapping[str, Any]) -> str:
    """A flag's text, which ends with its default."""
    if action.option_strings[0] == f"--no_{action.dest}":
        return f"The opposite of --{action.dest}."
    text = _OWN_HELP.get(action.dest, action.help or "").strip()
    if "Default:" in text:
        return text
    default = own_defaults.get(action.dest, action.default)
    default = getattr(default, "value", default)  # of an enum
    shown = "none" if default in (None, argparse.SUPPRESS, "", []) else str(default)
    return f"{text} Default: {shown.replace('%', '%%')}.".strip()


def flags_in(path: Path) -> Iterator[str]:
    """A JSON file of arguments as flags, so that both go through the same checks."""
    try:
        values = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} must hold one JSON object of arguments ({error}).") from None
    for name, value in values.items():
        if name in ("rate_schedule", "token_weights") and isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, list) and name != "denoisers":
            yield f"--{name}"
            for item in value:
                yield ":".join(map(str, item)) if isinstance(item, list | tuple) else str(item)
        elif value is not None:
            yield f"--{name}={value if isinstance(value, str) else json.dumps(value)}"
