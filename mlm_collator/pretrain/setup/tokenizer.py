"""The tokenizer: a checkpoint's, one that was named, or a new one trained on the corpus."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tqdm.auto import tqdm
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ...checks import integer
from ...corpus.sources import sample
from ...models import tokenizer_files
from ...models.loading import own_tokenizer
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


def users_tokenizer(name: str, job: Job) -> tuple[PreTrainedTokenizerBase, str]:
    """Load --tokenizer_name, and complete it. Also returns what was found, to print."""
    path = tokenizer_files.bare_file(name)
    hub = job.model.hub_arguments(name)
    if path is None:
        tokenizer = load_tokenizer(name, job)
    elif Path(name, "config.json").exists() and (own := _whole_tokenizer(name, path, hub)):
        tokenizer, path = own, None
    else:
        tokenizer = tokenizer_files.load_bare(path)

    findings = [] if path is None else [f"{len(tokenizer):,} tokens from {path}"]
    if path is not None and path.suffix == ".txt":
        findings.append(
            "lower case" if tokenizer.tokenize("A") == tokenizer.tokenize("a") else "cased"
        )
    is_complete = None not in (tokenizer.mask_token, tokenizer.pad_token)
    needs_mask = job.model.objective != "span_corruption"
    if path is not None or (needs_mask and not is_complete):
        declared = tokenizer_files.declare_special_tokens(tokenizer)
        findings += [f"declared {' '.join(declared)}"] if declared else []
    # A pretrained model must get the rows that its own tokenizer has always made.
    is_pretrained = job.model.model_name_or_path and not job.adaptation.new_vocabulary
    if (path is not None or not is_pretrained) and tokenizer_files.frame(tokenizer):
        opening, closing = tokenizer.convert_ids_to_tokens(tokenizer.encode(""))
        findings.append(f"rows are framed by {opening} and {closing}")

    needed = ["pad", "mask"] if needs_mask else ["pad"]
    lacking = [role for role in needed if getattr(tokenizer, f"{role}_token") is None]
    if path is not None and lacking:
        raise ValueError(
            f"The tokenizer {path} has no {' token and no '.join(lacking)} token. "
            f"{tokenizer_files.how_to_add(path, lacking)}"
        )
    return tokenizer, "; ".join(findings)


def _whole_tokenizer(name: str, path: Path, hub: dict[str, Any]) -> PreTrainedTokenizerBase | None:
    """The one that a model's config.json implies, unless that makes up tokens beyond its file's."""
    own = own_tokenizer(name, **hub)
    has_weights = any(Path(name).glob("*.safetensors")) or any(Path(name).glob("*.bin"))
    if own is None or has_weights:
        return own
    return own if len(own) <= len(tokenizer_files.load_bare(path)) else None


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
        job.announce("Learning a vocabulary", has_bar=True)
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
