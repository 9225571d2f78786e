"""The flags of `train.py`, in the groups that --help_all shows.

`--help` reads this file, so it must not import torch.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from ..checks import integer
from ..columns import MAX_ROW_LENGTH
from ..corpus.readers.formats import FORMATS
from ..corpus.readers.reading import Reading

if TYPE_CHECKING:
    from ..corpus.chunking import Kind

# name: layers, width, heads. BERT's miniatures, but with heads enough for `tiny` to look both ways.
MODEL_SIZES = {
    "tiny": (2, 128, 4),
    "mini": (4, 256, 4),
    "small": (4, 512, 8),
    "medium": (8, 512, 8),
    "base": (12, 768, 12),
}

MUON = "muon"  # as --optim
LEARNED_TYPES = ("wordpiece", "bpe", "word")  # of tokenizer, for prose
_TOKEN_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_UNIT_TYPES = r"whitespace|character|smiles|([1-9]|1[0-2])mer"


def _flag(default: Any, help: str, **parsing: Any) -> Any:
    return field(default=default, metadata={"help": help, **parsing})


@dataclass(frozen=True)
class DataArguments:
    train_file: list[str] | None = _flag(
        None, "Files of any --format, folders or patterns. Default: Python's own docs."
    )
    file_weights: list[float] | None = _flag(
        None, "The share of the training rows for each --train_file. Default: by their sizes."
    )
    validation_file: list[str] | None = _flag(None, "The same, to evaluate on.")
    dataset_name: str | None = _flag(None, "A dataset on the Hub or on disk, in place of files.")
    dataset_config_name: str | None = _flag(None, "That dataset's configuration.")
    format: str | None = _flag(
        None, "The files' format, where their endings do not say it.", choices=[*FORMATS]
    )
    text_column: list[str] | None = _flag(
        None, 'The columns to read, such as article.body. Default: "text", a chat or the only one.'
    )
    encoding: str = _flag("utf-8", "The encoding of the files that are text.")
    separator: str | None = _flag(None, 'The character between cells, or "tab".')
    quotes: bool = _flag(True, "Read quotation marks in CSV and TSV as quoting, not as text.")
    sample_by: str = _flag(
        "line", "What a text is, in plain text.", choices=["line", "paragraph", "document"]
    )
    streaming: bool = _flag(
        False, "Read the data while training. Needs --max_steps or --max_tokens."
    )
    max_seq_length: int | None = _flag(
        None, "Tokens in a row. Default: 128, or a pretrained model's limit up to 1,024."
    )
    line_by_line: bool = _flag(False, "One truncated line a row, not blocks of running text.")
    packing: bool = _flag(False, "Several whole lines a row, which cannot attend to each other.")
    pad_to_max_length: bool = _flag(False, "Pad every batch to --max_seq_length.")
    validation_split_percentage: float = _flag(5.0, "What to hold out if no validation is given.")
    max_train_samples: int | None = _flag(None, "Train on only this many rows.")
    max_eval_samples: int | None = _flag(
        None, "Evaluate on so many rows, from all over the held-out text."
    )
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
    def train_names(self) -> list[str]:
        return [self.dataset_name] if self.dataset_name else self.train_file or []

    @property
    def evaluates_on_training_text(self) -> bool:
        """Whether the user asked for that, by naming the same files for both."""
        return bool(self.train_file) and self.train_file == self.validation_file

    @property
    def row_kind(self) -> Kind:
        if self.packing:
            return "packed"
        return "lines" if self.line_by_line else "blocks"

    def reading(self) -> Reading:
        layout = self.separator, self.quotes, self.sample_by, self.format
        return Reading(self.encoding, self.text_column, *layout)


@dataclass(frozen=True)
class ModelArguments:
    model_name_or_path: str | None = _flag(None, "A pretrained model to adapt or to evaluate.")
    model_size: str = _flag("tiny", "A new model's size: tiny to base.", choices=[*MODEL_SIZES])
    objective: str = _flag(
        "mlm", "What the model learns.", choices=["mlm", "diffusion", "span_corruption"]
    )
    model_type: str | None = _flag(
        None, "A new model's architecture, such as modernbert. Default: bert, or t5 for spans."
    )
    config_name: str | None = _flag(None, "A configuration to use in place of those two.")
    config_overrides: str | None = _flag(
        None, "Changes to the model's configuration, as in hidden_act=relu,a.b=1."
    )
    tokenizer_name: str | None = _flag(None, "A tokenizer. Default: the model's, or a new one.")
    tokenizer_type: str | None = _flag(
        None,
        "A new tokenizer's units: wordpiece, bpe, word, whitespace, character, smiles, or k-mers "
        "such as 6mer. Default: wordpiece, but character for sequences and smiles for molecules.",
    )
    vocab_size: int | None = _flag(
        None, "A new tokenizer's most tokens. Default: 8,192, or 16,000 with --new_vocabulary."
    )
    lowercase: bool = _flag(True, "Whether a new tokenizer folds case. Default: in prose.")
    collator_name_or_path: str | None = _flag(None, "A saved collator; masking flags override it.")
    fast_model: bool = _flag(True, "Compute nothing at padding, and logits only at the targets.")
    dtype: str = _flag("float32", "Of the weights.", choices=["float32", "bfloat16", "float16"])
    attn_implementation: str | None = _flag(
        None, "As in from_pretrained: sdpa, eager or flash_attention_2. Default: the model's own."
    )
    use_fast_tokenizer: bool = _flag(True, "Load the tokenizer's Rust form where it has two.")
    model_revision: str | None = _flag(None, "The pretrained model's branch, tag or commit.")
    cache_dir: str | None = _flag(None, "Where downloads and prepared data go.")
    token: str | None = _flag(None, "A Hub token, for private models and datasets.")
    trust_remote_code: bool = _flag(False, "Run the code that a model's repository holds.")

    def __post_init__(self) -> None:
        kind = self.tokenizer_type
        if kind not in (None, *LEARNED_TYPES) and not re.fullmatch(_UNIT_TYPES, str(kind)):
            raise ValueError(
                "--tokenizer_type must be wordpiece, bpe, word, whitespace, character, smiles or "
                f"one of 1mer to 12mer, got {kind!r}."
            )

    def hub_arguments(self, name: str) -> dict[str, Any]:
        shared = {key: getattr(self, key) for key in ("cache_dir", "token", "trust_remote_code")}
        revision = self.model_revision if name == self.model_name_or_path else None
        return shared | {"revision": revision}


@dataclass(frozen=True)
class AdaptationArguments:
    new_vocabulary: bool = _flag(
        False, "Replace the model's vocabulary by one learned from the corpus, or --tokenizer_name."
    )
    extend_positions: bool = _flag(False, "Grow the position embeddings to --max_seq_length.")
    add_tokens: str | None = _flag(None, "A file with a term a line. Each becomes one token.")
    weight_terms: str | None = _flag(
        None, "A file with a term a line, to mask more often. A tab and a weight may follow each."
    )
    term_weight: float = _flag(5.0, "The weight of a term that has none. Other tokens weigh 1.")
    rare_token_power: float = _flag(
        0.0, "Weigh each token by its count in the corpus, to minus this power. Try 0.5."
    )
    lora_rank: int | None = _flag(None, "Train a LoRA adapter of this rank. Needs peft.")
    max_tokens: str | None = _flag(
        None, "Train on so many real tokens in all, such as 500M or 2B, in place of --max_steps."
    )
    early_stopping_patience: int | None = _flag(
        None, "Stop after this many evaluations with no gain, and keep the best checkpoint."
    )
    task_file: list[str] | None = _flag(
        None, "A labelled task's training file, and its test file if any, to judge the run by."
    )
    task_options: list[str] | None = _flag(
        None, "Options of evaluate_task for it, such as label_column=3 text_column=a,b seeds=5."
    )

    def __post_init__(self) -> None:
        if len(self.task_file or ()) > 2:
            raise ValueError("--task_file takes a training file, and at most a test file after it.")
        if self.task_options and not self.task_file:
            raise ValueError("--task_options has no task to apply to. Add --task_file.")
        for name in ("lora_rank", "early_stopping_patience"):
            if getattr(self, name) is not None:
                integer(f"--{name}", getattr(self, name), 1)
        if not 0 <= self.term_weight < math.inf:
            raise ValueError("--term_weight must be a finite number of at least 0.")
        if not 0 <= self.rare_token_power <= 2:
            raise ValueError("--rare_token_power must be from 0 to 2. Try 0.5.")
        if self.max_tokens is not None and not self.token_budget:
            raise ValueError(
                f"--max_tokens takes a number above 0, such as 500k, 1.5M or 2B, got "
                f"{self.max_tokens!r}."
            )

    @property
    def token_budget(self) -> int:
        return token_count(self.max_tokens or "")


def token_count(text: str) -> int:
    """ "1.5M" -> 1500000. 0 if it is no such number."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?([kmb]?)", text.lower().replace("_", ""))
    return round(float(match[1]) * _TOKEN_UNITS[match[2]]) if match else 0


WEIGHT_FLAGS = {"weight_terms", "term_weight", "rare_token_power"}
DATA_FLAGS = {flag.name for flag in fields(DataArguments)}
MODEL_FLAGS = {flag.name for flag in fields(ModelArguments)}
