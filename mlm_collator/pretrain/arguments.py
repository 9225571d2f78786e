"""Parses a command line into a `Job`: our flags, the collator's and `TrainingArguments`'."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import Trainer, TrainingArguments
from transformers.integrations import get_available_reporting_integrations
from transformers.utils import is_flash_attn_2_available, is_kernels_available

from ..checks import integer
from ..objectives.denoisers import SpanOptions
from .flags import (
    MUON,
    WEIGHT_FLAGS,
    AdaptationArguments,
    DataArguments,
    ModelArguments,
)
from .parser import flags_in, new_parser
from .setup.objective import OBJECTIVES, Objective
from .setup.overrides import pairs_in

BUILTIN_STEPS = 1000

_NEW_TOKENIZER = ("tokenizer_type", "vocab_size", "lowercase")
_SETTLED_BY = {
    "model_name_or_path": ("model_size", *_NEW_TOKENIZER),
    "config_name": ("model_size",),
    "tokenizer_name": _NEW_TOKENIZER,
    "max_tokens": ("max_steps", "num_train_epochs"),
    "denoisers": ("mlm_probability", "mean_span_length"),
}
# These have no bearing on the weights. The corpus is compared by its content, not by its path.
_INCIDENTAL = {
    *("output_dir", "resume_from_checkpoint", "overwrite_output_dir", "prepare_only", "token"),
    *("cache_dir", "overwrite_cache", "preprocessing_num_workers", "disable_tqdm", "log_level"),
    *("report_to", "run_name", "ddp_timeout", "save_total_limit", "local_rank", "push_to_hub"),
    *("task_file", "task_options"),
}
_PATHS = {"train_file", "validation_file", "dataset_name"}
_TRAINING_NAMES = {flag.name for flag in fields(TrainingArguments) if flag.init}


@dataclass(frozen=True)
class Job:
    data: DataArguments
    model: ModelArguments
    adaptation: AdaptationArguments
    masking: dict[str, Any]  # the collator's options that were given
    training: TrainingArguments
    given: dict[str, Any]
    do_train: bool
    do_eval: bool
    overwrite: bool
    resume: str | None  # "latest", "auto" or a path
    prepare_only: bool
    arguments_file: Path | None
    # The checkpoint manager does these in Trainer's place, so `training` has them turned off.
    push: bool
    checkpoint_limit: int | None

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.model.objective]

    @property
    def counts_epochs(self) -> bool:
        """Whether it trains for a number of epochs, for which the rows must have a length."""
        has_budget = self.training.max_steps > 0 or self.adaptation.max_tokens
        return self.do_train and not (has_budget or self.prepare_only)

    @property
    def has_mixed_precision(self) -> bool:
        """Whether Trainer or the launcher has Accelerate compute in half precision."""
        return self.training.bf16 or self.training.fp16 or _launcher_precision() != "no"

    @property
    def result_flags(self) -> dict[str, Any]:
        """The flags that were given and that bear on the result, as JSON gives them back."""
        names = sorted(self.given.keys() - _INCIDENTAL - _PATHS)
        kept = {name: self.given[name] for name in names if not name.startswith("hub_")}
        return json.loads(json.dumps(kept, default=str))

    def default(self, name: str) -> Any:
        """A flag's value if it is not given, or None if that depends on more than the flags."""
        if name in (own := _training_values({}, self.data)):
            return own[name]
        kinds = (DataArguments, ModelArguments, AdaptationArguments, TrainingArguments, SpanOptions)
        found = next((f.default for kind in kinds for f in fields(kind) if f.name == name), None)
        return None if found is MISSING or name == "learning_rate" else found

    def inherits(self, name: str) -> bool:
        """Whether a resume that leaves this flag out gets its value from the checkpoint."""
        masking = {option.name for option in fields(SpanOptions)} - _TRAINING_NAMES
        model = {"config_overrides", "extend_positions"}
        precision = {"bf16"} if self.training.device.type == "cpu" else set()
        others = {"learning_rate", "whole_word_mask"}
        return name in {*masking, *WEIGHT_FLAGS, *model, *precision, *others}

    def announce(self, work: str, *, has_bar: bool = False) -> None:
        """Say what the run is about to do, unless a progress bar will."""
        if self.training.process_index == 0 and (self.training.disable_tqdm or not has_bar):
            print(f"{work} ...", file=sys.stderr, flush=True)


def _launcher_precision() -> str:
    """That of `accelerate launch`, or "no"."""
    return os.environ.get("ACCELERATE_MIXED_PRECISION", "no")


def parse(argv: Sequence[str]) -> Job:
    parser = new_parser(_own_defaults(on_cpu=not torch.accelerator.is_available()))
    arguments_file = Path(argv[0]) if argv and argv[0].lower().endswith(".json") else None
    if arguments_file:
        argv = [*flags_in(arguments_file), *argv[1:]]
    given = parser.given(argv)
    if len(given.get("text_column", ())) == 1:  # checkpoints store a single name as text
        (given["text_column"],) = given["text_column"]

    def of(kind: type) -> Any:
        return kind(**{flag.name: given[flag.name] for flag in fields(kind) if flag.name in given})

    data, model, adaptation = map(of, (DataArguments, ModelArguments, AdaptationArguments))
    masking = {name: given[name] for name in parser.masking_names if name in given}
    _check_masking(model.objective, masking, given)
    do_train = given.get("do_train", not given.get("do_eval"))
    can_evaluate = data.validation_split_percentage > 0 or bool(data.validation_file)
    do_eval = given.get("do_eval", can_evaluate and not given.get("do_train"))
    if token := given.pop("hub_token", None):  # Trainer would store it in training_args.bin
        os.environ["HF_TOKEN"] = token
    prepare_only = given.get("prepare_only", False)
    # Preparing needs no accelerator, whatever the flags of the job that is to follow.
    values = _training_values({"use_cpu": True} if prepare_only else given, data)
    push, checkpoint_limit = values.pop("push_to_hub", False), values.pop("save_total_limit")
    # Accelerate would call a rank's CPU "cpu:0", where transformers 4 cannot load a checkpoint.
    with patch_environment(**{"accelerate_torch_device": "cpu"} if values["use_cpu"] else {}):
        training = TrainingArguments(**values)
    evaluates_meanwhile = given.get("eval_on_start") or values.get("eval_strategy", "no") != "no"
    job = Job(
        data,
        model,
        adaptation,
        masking,
        training,
        given,
        do_train,
        do_eval or evaluates_meanwhile,
        given.get("overwrite_output_dir", False),
        _resume(given.get("resume_from_checkpoint", "false")),
        prepare_only,
        arguments_file,
        push,
        checkpoint_limit,
    )
    _check(job)
    return job


def _check_masking(objective: str, masking: dict[str, Any], given: dict[str, Any]) -> None:
    collator = OBJECTIVES[objective].collator
    known = {option.name for option in fields(collator)}
    strangers = masking.keys() - known
    if "token_weights" not in known:
        strangers |= WEIGHT_FLAGS & given.keys()
    if strangers:
        name = min(strangers)
        owners = [key for key, each in OBJECTIVES.items() if name in each.collator.option_names()]
        other = f", or pass --objective {owners[0]}" if owners else ""
        raise ValueError(f"--{name} has no meaning for --objective {objective}. Drop it{other}.")
    if "collator_name_or_path" not in given:  # refuse bad values now, not after tokenizing
        collator.options_type(**{k: v for k, v in masking.items() if k != "whole_word_mask"})


def _resume(text: str) -> str | None:
    words = {"false": None, "true": "latest", "latest": "latest", "auto": "auto"}
    return words.get(text.lower(), text)


def _check(job: Job) -> None:
    pretrained = job.model.model_name_or_path
    if not job.do_train and not (job.do_eval and pretrained):
        raise ValueError("There is nothing to train or evaluate. Add --do_train or a model.")
    if job.do_train and job.data.validation_file and not job.data.train_names:
        raise ValueError("There is nothing to train on. Add --train_file, or --do_eval alone.")
    if job.data.streaming and job.counts_epochs:
        raise ValueError("A stream has no known length. Add --max_steps or --max_tokens.")
    if job.adaptation.max_tokens and job.training.auto_find_batch_size:
        raise ValueError("--max_tokens needs a known batch size. Drop --auto_find_batch_size.")
    pairs_in(job.model.config_overrides)  # which refuses a malformed one before any work
    if job.do_train and job.model.dtype == "float16":
        raise ValueError(
            "Weights in float16 turn to NaN in training. Drop --dtype, and pass --fp16 to compute "
            "in float16."
        )
    scales_loss = job.training.fp16 or _launcher_precision() == "fp16"
    if job.do_train and job.model.dtype == "bfloat16" and scales_loss:
        raise ValueError(
            "fp16, which is the default on a GPU before Ampere, cannot train weights in bfloat16. "
            "Drop --dtype."
        )
    if job.adaptation.task_file and not job.do_train:
        raise ValueError("--task_file judges a training run. For a model, use mlm-collator task.")
    if job.adaptation.lora_rank and not pretrained:
        raise ValueError("LoRA adapts a pretrained model. Add --model_name_or_path.")
    if job.adaptation.lora_rank and job.given.get("optim") == MUON:
        raise ValueError("Muon is for whole matrices, and not for LoRA's. Drop --optim.")
    if "term_weight" in job.given and not job.adaptation.weight_terms:
        raise ValueError("--term_weight has no terms to weigh. Add --weight_terms.")
    if "token_weights" in job.given and (also := sorted(WEIGHT_FLAGS & job.given.keys())):
        raise ValueError(f"--token_weights and --{also[0]} both set the weights. Drop one of them.")
    for source, settled in _SETTLED_BY.items():
        for name in settled:
            is_learned = (source, name) == ("model_name_or_path", "vocab_size")
            if is_learned and job.adaptation.new_vocabulary:
                continue
            if job.given.get(source) and name in job.given:
                raise ValueError(f"--{name} has no effect beside --{source}. Drop one of them.")
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        integer(f"--{name}", getattr(job.training, name), 1)
    _check_libraries(job.training)
    if "flash" in (job.model.attn_implementation or "") and not job.prepare_only:
        _check_flash_attention(job)


def _check_flash_attention(job: Job) -> None:
    """Its kernel would refuse only at the first step."""
    args, name = job.training, job.model.attn_implementation
    is_cuda = args.device.type == "cuda"
    is_half = job.has_mixed_precision or job.model.dtype != "float32"
    if args.device.type == "cpu" or (is_cuda and torch.cuda.get_device_capability() < (8, 0)):
        raise ValueError(f"{name} needs a GPU from Ampere on. Drop --attn_implementation.")
    if not is_half:
        raise ValueError(f"{name} needs half precision. Pass --bf16.")
    if name == "flash_attention_2" and not (is_flash_attn_2_available() or is_kernels_available()):
        raise ValueError(f"{name} needs its package. Install it: pip install flash-attn")


def _check_libraries(args: TrainingArguments) -> None:
    """Trainer would find one missing only after the data is prepared."""
    if args.report_to:
        installed = get_available_reporting_integrations()
        if missing := [name for name in args.report_to if name not in installed]:
            raise ValueError(
                f"--report_to {missing[0]} is not installed, or is unknown. Install its package, "
                f"or choose among {['none', *installed]}."
            )
    try:
        Trainer.get_optimizer_cls_and_kwargs(args)
    except (ImportError, ValueError) as error:
        if "install" in str(error):  # and not that this optimizer wants the model first
            raise ValueError(f"--optim {args.optim.value} needs a package. {error}") from None


def _own_defaults(*, on_cpu: bool) -> dict[str, Any]:
    """Those that differ from TrainingArguments'."""
    return {
        "output_dir": "mlm-output",
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 32,
        "weight_decay": 0.01,
        "adam_beta2": 0.98,
        "logging_steps": 0.02,
        "save_total_limit": 2,
        "report_to": "none",
        "disable_tqdm": not sys.stderr.isatty(),
        "use_cpu": on_cpu,
        "dataloader_pin_memory": not on_cpu,
    }


def _training_values(given: dict[str, Any], data: DataArguments) -> dict[str, Any]:
    """The flags given, over this command's defaults. `settle` adds what depends on the model."""
    on_cpu = given.get("use_cpu", not torch.accelerator.is_available())
    values = _own_defaults(on_cpu=on_cpu)
    # A short last batch would be compiled anew.
    values["dataloader_drop_last"] = given.get("torch_compile", False)
    if data.is_builtin and "num_train_epochs" not in given:
        values["max_steps"] = BUILTIN_STEPS
    if "early_stopping_patience" in given:
        values |= _keeping_the_best(given)
    if "warmup_steps" not in given:  # transformers 5 takes a ratio in place of the steps
        name = "warmup_ratio" if "warmup_ratio" in _TRAINING_NAMES else "warmup_steps"
        values[name] = given.get("warmup_ratio", 0.05)
    is_chosen = _launcher_precision() != "no" or "bf16" in given or "fp16" in given
    if not (on_cpu or is_chosen) and torch.cuda.is_available():
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        values["bf16" if has_bfloat16 else "fp16"] = True
    values |= {name: value for name, value in given.items() if name in _TRAINING_NAMES}
    if values.get("optim") == MUON:  # which Trainer does not know
        del values["optim"]
    if on_cpu and not (given.get("fsdp") or given.get("deepspeed")):
        values.pop("bf16", None)  # `RunTrainer` applies it, and only to training
    return values


def _keeping_the_best(given: dict[str, Any]) -> dict[str, Any]:
    """Any evaluation may turn out the best, so each is saved."""
    strategy = given.get("eval_strategy", given.get("save_strategy", "steps"))
    steps = given.get("eval_steps", given.get("save_steps", 0.05))
    needed = {"eval_strategy": strategy, "save_strategy": strategy, "load_best_model_at_end": True}
    if strategy == "steps":
        needed |= {"eval_steps": steps, "save_steps": steps}
    if strategy not in ("steps", "epoch") or any(given.get(k, v) != v for k, v in needed.items()):
        raise ValueError(
            "--early_stopping_patience saves a checkpoint at each evaluation, and loads the best. "
            "Set only --eval_steps or --eval_strategy epoch, and drop the flags on saving."
        )
    return needed
