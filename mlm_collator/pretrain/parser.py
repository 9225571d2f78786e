"""The parser of `train.py`'s command line, and the text of --help_all."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser, TrainingArguments

from .. import compat
from .._version import __version__
from ..cli.flags import add_masking_flags, true_or_false
from ..objectives.denoisers import SpanOptions
from .flags import MUON, AdaptationArguments, DataArguments, ModelArguments
from .help import DESCRIPTION, OWN_HELP, USAGE, with_default

# Flags of older tutorials, and what takes their place.
_RENAMED = {
    "--evaluation_strategy": "--eval_strategy",
    "--torch_dtype": "--dtype",
    "--no_cuda": "--use_cpu",
    "--group_by_length": "--train_sampling_strategy group_by_length",
    "--logging_dir": "the environment variable TENSORBOARD_LOGGING_DIR",
    "--use_auth_token": "--token",
    "--per_gpu_train_batch_size": "--per_device_train_batch_size",
    "--per_gpu_eval_batch_size": "--per_device_eval_batch_size",
    "--push_to_hub_model_id": "--hub_model_id",
    "--push_to_hub_token": "--hub_token",
    "--include_tokens_per_second": "--include_num_input_tokens_seen",
    "--train_data_file": "--train_file",
    "--eval_data_file": "--validation_file",
    "--block_size": "--max_seq_length",
}
_GONE = ("--mlm", "--low_cpu_mem_usage", "--save_safetensors", "--fp16_opt_level", "--fp16_backend")


class Parser(argparse.ArgumentParser):
    masking_names: list[str]

    def error(self, message: str) -> Any:
        raise ValueError(f"{message}. See --help.")

    def given(self, argv: Sequence[str]) -> dict[str, Any]:
        """The flags that were given. All unknown ones are refused at once, each with its remedy."""
        known, others = self.parse_known_args(argv)
        unknown = [word.partition("=")[0] for word in others if word.startswith("--")]
        if unknown:
            raise ValueError(" ".join(map(self._advice, unknown)))
        if others:
            self.error(f"unrecognized arguments: {' '.join(others)}")
        return vars(known)

    def _advice(self, flag: str) -> str:
        if flag in _RENAMED:
            return f"{flag} is gone from transformers. Use {_RENAMED[flag]}."
        if flag in _GONE:
            return f"{flag} is gone from transformers, and is not needed. Drop it."
        flags = [each for action in compat.actions(self) for each in action.option_strings]
        similar = get_close_matches(flag, flags, n=1, cutoff=0.85)
        return f"{flag} is unrecognized. " + (f"Use {similar[0]}." if similar else "See --help.")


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
        usage=USAGE,
        description=DESCRIPTION,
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

    parser.add_argument("-h", "--help", action="help", help="Show the usual flags.")  # see `main`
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
    run.add_argument("--output_dir")
    run.add_argument("--resume_from_checkpoint", nargs="?", const="latest")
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
    text = OWN_HELP.get(action.dest, action.help or "").strip()
    default = own_defaults.get(action.dest, action.default)
    default = default.replace("%", "%%") if type(default) is str else default
    return with_default(text, None if default == argparse.SUPPRESS else default)


def flags_in(path: Path) -> Iterator[str]:
    """A JSON file of arguments as flags, so that both go through the same checks."""
    try:
        values = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} must hold one JSON object of arguments ({error}).") from None
    for name, value in values.items():
        if name in ("rate_schedule", "token_weights") and isinstance(value, dict):
            value = list(value.items())
        if value == []:  # as a stock script saves "report to nothing" and the like
            continue
        if isinstance(value, list) and name != "denoisers":
            yield f"--{name}"
            for item in value:
                yield ":".join(map(str, item)) if isinstance(item, list | tuple) else str(item)
        elif value is not None:
            yield f"--{name}={value if isinstance(value, str) else json.dumps(value)}"
