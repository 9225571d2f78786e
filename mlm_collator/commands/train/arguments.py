"""The command's flags: its own, the collator's and all of `TrainingArguments`."""

from __future__ import annotations

import argparse
import json
import math
import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import HfArgumentParser, TrainingArguments

from ... import private
from ...checks import integer
from ...collators.options import Options
from ...columns import MAX_ROW_LENGTH
from ...corpus.cache import digest
from ...corpus.formats import Reading
from ...corpus.layout import Kind
from ..flags import add_masking_flags, true_or_false

# name: layers, width, heads. BERT's miniatures, but with heads enough for `tiny` to look both ways.
MODEL_SIZES = {
    "tiny": (2, 128, 4),
    "mini": (4, 256, 4),
    "small": (4, 512, 8),
    "medium": (8, 512, 8),
    "base": (12, 768, 12),
}
BUILTIN_STEPS = 1000

_ESSENTIALS = (
    "train_file",
    "model_name_or_path",
    "model_size",
    "max_seq_length",
    "mlm_probability",
    "unit",
    "max_steps",
    "output_dir",
    "resume_from_checkpoint",
)
_NEW_TOKENIZER = ("tokenizer_type", "vocab_size", "lowercase")
_SETTLED_BY = {
    "model_name_or_path": ("model_size", "config_overrides", *_NEW_TOKENIZER),
    "config_name": ("model_size",),
    "tokenizer_name": _NEW_TOKENIZER,
}
# These have no bearing on the weights. The corpus is compared by its content, not by its path.
_INCIDENTAL = {
    *("output_dir", "resume_from_checkpoint", "overwrite_output_dir", "prepare_only", "token"),
    *("cache_dir", "overwrite_cache", "preprocessing_num_workers", "disable_tqdm", "log_level"),
    *("report_to", "run_name", "ddp_timeout", "save_total_limit", "local_rank", "push_to_hub"),
}
_PATHS = {"train_file", "validation_file", "dataset_name"}
_TRAINING_NAMES = {flag.name for flag in fields(TrainingArguments) if flag.init}


def _flag(default: Any, help: str, **parsing: Any) -> Any:
    return field(default=default, metadata={"help": help, **parsing})


@dataclass(frozen=True)
class DataArguments:
    train_file: list[str] | None = _flag(
        None,
        "Text, CSV, TSV, JSON, FASTA or Parquet files, folders or patterns. Default: Python's own "
        "docs.",
    )
    file_weights: list[float] | None = _flag(
        None, "The share of the training rows for each --train_file. Default: by their sizes."
    )
    validation_file: list[str] | None = _flag(None, "The same, to evaluate on.")
    dataset_name: str | None = _flag(None, "A dataset on the Hub or on disk, in place of files.")
    dataset_config_name: str | None = _flag(None, "That dataset's configuration.")
    text_column: str | None = _flag(None, 'The column to read. Default: "text", or the only one.')
    encoding: str = _flag("utf-8", "The encoding of text, CSV, TSV and JSON Lines files.")
    separator: str | None = _flag(None, 'The character between cells, or "tab".')
    quotes: bool = _flag(True, "Read quotation marks in CSV and TSV as quoting, not as text.")
    sample_by: str = _flag(
        "line", "What a text is, in plain text.", choices=["line", "paragraph", "document"]
    )
    streaming: bool = _flag(False, "Read the data while training. Needs --max_steps.")
    max_seq_length: int | None = _flag(
        None, "Tokens in a row. Default: 128, or a pretrained model's limit up to 1,024."
    )
    line_by_line: bool = _flag(False, "One truncated line a row, not blocks of running text.")
    packing: bool = _flag(False, "Several whole lines a row, which cannot attend to each other.")
    pad_to_max_length: bool = _flag(False, "Pad every batch to --max_seq_length.")
    validation_split_percentage: float = _flag(5.0, "What to hold out if no validation is given.")
    max_train_samples: int | None = _flag(None, "Train on only this many rows.")
    max_eval_samples: int | None = _flag(None, "Evaluate on only this many rows.")
    preprocessing_num_workers: int | None = _flag(
        None, "The processes that tokenize. Default: one for each core."
    )
    overwrite_cache: bool = _flag(False, "Tokenize again, whatever is cached.")

    def __post_init__(self) -> None:
        if self.dataset_name and self.train_file:
            raise ValueError("Pass --dataset_name or --train_file, not both.")
        if not 0 <= self.validation_split_percentage < 100:
            raise ValueError("--validation_split_percentage must be at least 0 and under 100.")
        for name in ("max_train_samples", "max_eval_samples", "preprocessing_num_workers"):
            if getattr(self, name) is not None:
                integer(f"--{name}", getattr(self, name), 1)
        if self.max_seq_length is not None:
            integer("--max_seq_length", self.max_seq_length, 3, MAX_ROW_LENGTH)
        if self.file_weights is not None:
            self._check_weights(self.file_weights)
        self.reading()

    def _check_weights(self, weights: list[float]) -> None:
        if len(weights) != len(self.train_file or ()):
            raise ValueError(
                f"--file_weights has {len(weights)} number(s) for {len(self.train_file or ())} "
                "--train_file path(s). Give one for each, and put a pattern in quotes."
            )
        if not (all(0 <= weight < math.inf for weight in weights) and any(weights)):
            raise ValueError("--file_weights must be numbers of at least 0, and not all 0.")

    @property
    def is_builtin(self) -> bool:
        return not (self.train_file or self.validation_file or self.dataset_name)

    @property
    def row_kind(self) -> Kind:
        return "packed" if self.packing else "lines" if self.line_by_line else "blocks"

    def reading(self) -> Reading:
        return Reading(self.encoding, self.text_column, self.separator, self.quotes, self.sample_by)


@dataclass(frozen=True)
class ModelArguments:
    model_name_or_path: str | None = _flag(None, "A pretrained model to adapt or to evaluate.")
    model_size: str = _flag("tiny", "A new model's size: tiny to base.", choices=[*MODEL_SIZES])
    model_type: str = _flag("bert", "A new model's architecture, such as roberta or modernbert.")
    config_name: str | None = _flag(None, "A configuration to use in place of those two.")
    config_overrides: str | None = _flag(None, "Changes to it, as in hidden_act=relu,a=b.")
    tokenizer_name: str | None = _flag(None, "A tokenizer. Default: the model's, or a new one.")
    tokenizer_type: str = _flag(
        "wordpiece", "A new tokenizer's kind.", choices=["wordpiece", "bpe", "word"]
    )
    vocab_size: int | None = _flag(None, "A new tokenizer's most tokens. Default: 8,192.")
    lowercase: bool = _flag(True, "Whether a new tokenizer folds case.")
    collator_name_or_path: str | None = _flag(None, "A saved collator; masking flags override it.")
    fast_model: bool = _flag(True, "Compute nothing at padding, and logits only at the targets.")
    dtype: str = _flag("float32", "Of the weights.", choices=["float32", "bfloat16", "float16"])
    use_fast_tokenizer: bool = _flag(True, "Load the tokenizer's Rust form where it has two.")
    model_revision: str | None = _flag(None, "The pretrained model's branch, tag or commit.")
    cache_dir: str | None = _flag(None, "Where downloads and prepared data go.")
    token: str | None = _flag(None, "A Hub token, for private models and datasets.")
    trust_remote_code: bool = _flag(False, "Run the code that a model's repository holds.")

    def hub_arguments(self, name: str) -> dict[str, Any]:
        shared = {key: getattr(self, key) for key in ("cache_dir", "token", "trust_remote_code")}
        return shared | {
            "revision": self.model_revision if name == self.model_name_or_path else None
        }


DATA_FLAGS = {flag.name for flag in fields(DataArguments)}
MODEL_FLAGS = {flag.name for flag in fields(ModelArguments)}


@dataclass(frozen=True)
class Job:
    data: DataArguments
    model: ModelArguments
    masking: dict[str, Any]  # the collator's options that were given
    training: TrainingArguments
    given: dict[str, Any]
    do_train: bool
    do_eval: bool
    overwrite: bool
    resume: str | None  # "latest", "auto" or a path
    prepare_only: bool

    @property
    def settings(self) -> dict[str, Any]:
        """The flags that were given and that bear on the result, as JSON gives them back."""
        names = sorted(self.given.keys() - _INCIDENTAL - _PATHS)
        kept = {name: self.given[name] for name in names if not name.startswith("hub_")}
        return json.loads(json.dumps(kept, default=str))

    @property
    def digest(self) -> str:
        """Equal for two commands that ask for the same model."""
        return digest(self.settings, [self.given.get(name) for name in sorted(_PATHS)])

    def default(self, name: str) -> Any:
        """A flag's value if it is not given, or None if that depends on more than the flags."""
        if name in (own := _training_values({}, self.data)):
            return own[name]
        kinds = (DataArguments, ModelArguments, TrainingArguments, Options)
        found = next((f.default for kind in kinds for f in fields(kind) if f.name == name), None)
        return None if found is MISSING or name == "learning_rate" else found

    def inherits(self, name: str) -> bool:
        """Whether a resume that leaves this flag out gets its value from the checkpoint."""
        masking = {option.name for option in fields(Options)} - _TRAINING_NAMES
        return name in {"learning_rate", "whole_word_mask", *masking}


def parse(argv: Sequence[str]) -> Job:
    parser, masking_names = _parser()
    if argv and argv[0].lower().endswith(".json"):
        argv = [*_flags_in(Path(argv[0])), *argv[1:]]
    given = vars(parser.parse_args(argv))

    def of(kind: type) -> Any:
        return kind(**{flag.name: given[flag.name] for flag in fields(kind) if flag.name in given})

    data, model = of(DataArguments), of(ModelArguments)
    masking = {name: given[name] for name in masking_names if name in given}
    if not model.collator_name_or_path:  # refuse bad options now, not after tokenizing
        Options(**{name: value for name, value in masking.items() if name != "whole_word_mask"})
    do_train = given.get("do_train", not given.get("do_eval"))
    can_evaluate = data.validation_split_percentage > 0 or bool(data.validation_file)
    do_eval = given.get("do_eval", can_evaluate and not given.get("do_train"))
    if token := given.pop("hub_token", None):  # Trainer would publish it in training_args.bin
        os.environ["HF_TOKEN"] = token
    prepare_only = given.get("prepare_only", False)
    # Preparing needs no accelerator, whatever the flags of the job that is to follow.
    values = _training_values({"use_cpu": True} if prepare_only else given, data)
    # Accelerate would call a rank's CPU "cpu:0", where transformers 4 cannot load a checkpoint.
    with patch_environment(**{"accelerate_torch_device": "cpu"} if values["use_cpu"] else {}):
        training = TrainingArguments(**values)
    job = Job(
        data,
        model,
        masking,
        training,
        given,
        do_train,
        do_eval or given.get("eval_on_start", False) or given.get("eval_strategy", "no") != "no",
        given.get("overwrite_output_dir", False),
        _resume(given.get("resume_from_checkpoint", "false")),
        prepare_only,
    )
    _check(job)
    return job


def _resume(text: str) -> str | None:
    words = {"false": None, "true": "latest", "latest": "latest", "auto": "auto"}
    return words.get(text.lower(), text)


def _check(job: Job) -> None:
    pretrained = job.model.model_name_or_path
    if not job.do_train and not (job.do_eval and pretrained):
        raise ValueError("There is nothing to train or evaluate. Add --do_train or a model.")
    if (
        job.do_train
        and job.data.validation_file
        and not (job.data.train_file or job.data.dataset_name)
    ):
        raise ValueError("There is nothing to train on. Add --train_file, or --do_eval alone.")
    if job.do_train and job.data.streaming and job.training.max_steps <= 0 and not job.prepare_only:
        raise ValueError("A stream has no known length. Add --max_steps to --streaming.")
    if job.do_train and job.model.dtype == "float16":
        raise ValueError(
            "Weights in float16 turn to NaN in training. Drop --dtype, and pass --fp16 to compute "
            "in float16."
        )
    for source, settled in _SETTLED_BY.items():
        for name in settled:
            if getattr(job.model, source) and name in job.given:
                raise ValueError(f"--{name} has no effect beside --{source}. Drop one of them.")
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        integer(f"--{name}", getattr(job.training, name), 1)


def _training_values(given: dict[str, Any], data: DataArguments) -> dict[str, Any]:
    """The flags given, over this command's defaults. `run` fits the learning rate to the model."""
    on_cpu = given.get("use_cpu", not torch.accelerator.is_available())
    values = {
        "output_dir": "mlm-output",
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 32,
        "weight_decay": 0.01,
        "adam_beta2": 0.98,
        "logging_steps": 0.02,
        "save_total_limit": 2,
        "report_to": "none",
        "logging_nan_inf_filter": False,
        "use_cpu": on_cpu,
        "dataloader_pin_memory": not on_cpu,
        "dataloader_drop_last": given.get("torch_compile", False),  # a short batch would recompile
    }
    if data.is_builtin and "num_train_epochs" not in given:
        values["max_steps"] = BUILTIN_STEPS
    if "warmup_steps" not in given:  # transformers 5 takes a ratio in place of the steps
        name = "warmup_ratio" if "warmup_ratio" in _TRAINING_NAMES else "warmup_steps"
        values[name] = given.get("warmup_ratio", 0.05)
    launcher_chose = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    if (
        not (on_cpu or launcher_chose or given.keys() & {"bf16", "fp16"})
        and torch.cuda.is_available()
    ):
        values["bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"] = True
    return values | {name: value for name, value in given.items() if name in _TRAINING_NAMES}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise ValueError(f"{message}. See --help.")


def _group(title: str, flags: type) -> argparse.ArgumentParser:
    """A dataclass's flags, which --help lists under `title`."""
    parser = HfArgumentParser(flags, add_help=False)
    private.set_title(parser, title)
    return parser


def _parser() -> tuple[argparse.ArgumentParser, list[str]]:
    masking = argparse.ArgumentParser(add_help=False)
    masking_names = add_masking_flags(masking)
    parser = _Parser(
        parents=[
            _group("data", DataArguments),
            _group("model and tokenizer", ModelArguments),
            masking,
            _group("TrainingArguments", TrainingArguments),
        ],
        usage="%(prog)s [ARGUMENTS.json] [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        conflict_handler="resolve",
    )

    run = parser.add_argument_group("output")
    run.add_argument("--output_dir", help="Where the model goes. Default: mlm-output.")
    run.add_argument(
        "--resume_from_checkpoint",
        nargs="?",
        const="latest",
        help="Carry on from the last whole checkpoint, or from the one named. With auto, start "
        "afresh if there is none, and do nothing if the run is finished.",
    )
    run.add_argument(
        "--prepare_only",
        type=true_or_false,
        nargs="?",
        const=True,
        help="Put the tokenizer and the rows in the cache, and stop.",
    )
    run.add_argument(
        "--overwrite_output_dir",
        type=true_or_false,
        nargs="?",
        const=True,
        help="Replace the model and the checkpoints in the output folder.",
    )
    run.add_argument("--warmup_ratio", type=float, help="The share of steps that warm up.")
    run.add_argument(  # HfArgumentParser would take only the true and false
        "--include_num_input_tokens_seen",
        type=lambda text: {"true": "all", "false": "no"}.get(text.lower(), text),
        choices=["no", "all", "non_padding"],
        nargs="?",
        const="all",
        help="Which tokens to count in the logs.",
    )

    for action in parser._actions:
        action.default = argparse.SUPPRESS  # so that the result holds just the flags given
    helps = {action.dest: action.help or "" for action in parser._actions}
    summary = [
        textwrap.fill(f"  --{name:<24}{helps[name]}", 100, subsequent_indent=" " * 28)
        for name in _ESSENTIALS
    ]
    opening = "Train or adapt a masked language model. The flags that matter most:\n"
    parser.description = "\n".join([opening, *summary]).replace("%%", "%")
    return parser, masking_names


def _flags_in(path: Path) -> Iterator[str]:
    """A JSON file of arguments as flags, so that both go through the same checks."""
    try:
        values = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} must hold one JSON object of arguments ({error}).") from None
    for name, value in values.items():
        if name == "rate_schedule" and isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, list):
            yield f"--{name}"
            for item in value:
                yield ":".join(map(str, item)) if isinstance(item, list | tuple) else str(item)
        elif value is not None:
            yield f"--{name}={value if isinstance(value, str) else json.dumps(value)}"
