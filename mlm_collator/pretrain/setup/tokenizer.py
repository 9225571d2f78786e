"""The tokenizer: a checkpoint's, one that was named, or a new one trained on the corpus."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path

from tokenizers import AddedToken, Tokenizer
from tqdm.auto import tqdm
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ...checks import integer
from ...corpus.sources import sample
from ...objectives.denoisers import SpanOptions
from ...objectives.sentinels import SENTINEL, SENTINEL_COUNT, sentinels_of
from ...vocabulary.scripts import is_turkic
from .. import distributed
from ..arguments import Job
from ..flags import LEARNED_TYPES
from .data import Data
from .tokenizer_types import SPECIAL, train

SAMPLE_SIZE = 2**27  # the characters that a new tokenizer learns from
_GLANCE = 2**18  # those that tell its language


def load_tokenizer(name: str, job: Job) -> PreTrainedTokenizerBase:
    fast = job.model.use_fast_tokenizer
    return AutoTokenizer.from_pretrained(name, use_fast=fast, **job.model.hub_arguments(name))


def new_tokenizer(data: Data, max_length: int) -> PreTrainedTokenizerBase:
    """Train once, cache the result and send it to every rank: two trainings give different ids."""
    job, split, passages = data.job, data.split, data.passages
    default_size = 4096 if job.data.is_builtin else 8192
    size = integer("--vocab_size", job.model.vocab_size or default_size, len(SPECIAL) + 1)
    weights, lowercase = job.data.file_weights, job.given.get("lowercase")

    def texts(characters: int) -> Iterator[str]:
        found = passages.of(sample(data.sources.train, weights, characters))
        return filterfalse(split.holds_out, found)

    def build(folder: Path) -> None:
        fitting = {each for source in data.sources.train for each in source.notations}
        only = next(iter(fitting)) if len(fitting) == 1 else None
        kind = job.model.tokenizer_type or only or "wordpiece"
        # Outside prose, case has a meaning: c1ccccc1 is benzene, and C1CCCCC1 cyclohexane.
        is_prose = kind in LEARNED_TYPES and not any(fitting)
        folds = is_prose if lowercase is None else lowercase
        quiet = job.training.disable_tqdm
        bar = tqdm(texts(SAMPLE_SIZE), "Learning a vocabulary", unit=" texts", disable=quiet)
        tokenizer = train(bar, kind, size, folds, folds and is_turkic(texts(_GLANCE)))
        tokenizer.save(str(folder / "tokenizer.json"))

    def trained() -> str:
        settings = job.model.tokenizer_type, size, lowercase
        key = data.training_text_key, settings, SAMPLE_SIZE
        entry = data.cache.entry("tokenizer", key, build)
        return (entry / "tokenizer.json").read_text(encoding="utf-8")

    (text,) = distributed.run_on(job.training.process_index == 0, trained)
    return wrap(Tokenizer.from_str(text), max_length)


def wrap(tokenizer: Tokenizer, max_length: int) -> PreTrainedTokenizerBase:
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        **SPECIAL,
    )


def add_span_tokens(tokenizer: PreTrainedTokenizerBase, options: SpanOptions) -> None:
    """Add T5's sentinels if they are needed, and each prefix that the tokenizer cannot spell."""
    has_sentinels = options.infills or options.sentinel_ids or sentinels_of(tokenizer)
    names = [] if has_sentinels else [*map(SENTINEL.format, range(SENTINEL_COUNT))]
    for prefix in dict(options.mode_prefixes or ()).values():
        if isinstance(prefix, str) and tokenizer.unk_token_id in tokenizer.encode(prefix):
            names.append(prefix)
    tokenizer.add_tokens([AddedToken(name, special=True) for name in names], special_tokens=True)


def make_portable(folder: Path) -> None:
    """Give a saved tokenizer's class the name that transformers 4 and 5 both know."""
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        path.write_text(json.dumps(settings, indent=2) + "\n")
