"""The names of the files that a run writes, and the local files that it reads."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from ...hub.transfer import TOKENIZER_FILES
from ..arguments import Job
from . import version_4
from .record import HELD_OUT, RECORD, STATE, TRAINED, Record, step_of

ADAPTER, CARD, PLOT, ARGUMENTS = "adapter", "README.md", "loss.png", "training_args.bin"
WORKSPACE = ".mlm_run"  # a hidden subfolder, in which saves are written
RESULTS = tuple(f"{kind}_results.json" for kind in ("train", "eval", "all"))
ALL_RESULTS = RESULTS[-1]
FURTHER_RESULTS = "eval_results-{}.json"
CARD_SIGN = (
    "<!-- Written by mlm_collator. Remove this line, and no later run replaces the card. -->"
)

WEIGHTS = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
)
CARRIED = "carried.safetensors"  # the starting model's unused weights, in a sharded checkpoint
MODULES, SENTENCE_SETTINGS = "modules.json", "sentence_bert_config.json"
SENTENCE_FILES = (MODULES, SENTENCE_SETTINGS, "config_sentence_transformers.json")
# What `from_pretrained` would take for a part of the model in the same folder.
MODEL_FILES = (
    *WEIGHTS,
    *("config.json", "generation_config.json", "mlm_collator.json", *TOKENIZER_FILES),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *SENTENCE_FILES,
    *(f"[0-9]_{module}/*" for module in ("Pooling", "Dense", "LayerNorm", "Normalize")),
)
HISTORY = (HELD_OUT, TRAINED, version_4.TRAINED)
RUN_FILES = (*MODEL_FILES, *RESULTS, PLOT, ARGUMENTS, STATE, RECORD, *HISTORY)

# Flags that may name a local file or folder. The corpus's are resolved elsewhere.
PATH_FLAGS = (
    *("model_name_or_path", "config_name", "tokenizer_name", "collator_name_or_path"),
    *("add_tokens", "weight_terms", "deepspeed", "fsdp_config", "accelerator_config"),
)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def find(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.exists()})


def is_generated_card(text: bytes) -> bool:
    """Whether a README is our card, or the one that Trainer wrote in format 1."""
    return CARD_SIGN.encode() in text or b"has been generated automatically according to" in text


def inputs(job: Job) -> dict[str, list[Path]]:
    """The files behind each flag that names a local file or a model's folder."""
    given = {flag: str(job.given[flag]) for flag in PATH_FLAGS if job.given.get(flag)}
    paths = {flag: Path(name) for flag, name in given.items() if os.path.exists(name)}
    return {flag: find(p, MODEL_FILES) if p.is_dir() else [p] for flag, p in paths.items()}


def output_filter() -> Callable[[Path], bool]:
    """A test of whether some run wrote a file, for a corpus with an output folder inside it."""

    @cache
    def written_in(folder: Path) -> set[Path]:
        if step_of(folder) is not None and (folder / STATE).exists():
            return set(folder.rglob("*"))
        return {folder / name for name in Record.read(folder).names}

    def is_output(file: Path) -> bool:
        unlisted = matches(file.name, ("events.out.tfevents.*", FURTHER_RESULTS.format("*")))
        return unlisted or any(file in written_in(folder) for folder in file.parents[:3])

    return is_output
