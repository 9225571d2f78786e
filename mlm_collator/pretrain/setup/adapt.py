"""Readies a pretrained model for its first step: new positions, tokens, vocabulary or head."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.integrations import is_deepspeed_zero3_enabled

from ...collators.base import Collator
from ...corpus.selection import Corpus
from ...evaluation.compare import measure_per_byte
from ...evaluation.metrics import Measurement
from ...fast.batch_layout import position_limit
from ...models.adapt.head import fit_head
from ...models.adapt.new_vocabulary import move, start_from_company
from ...models.adapt.resizing import extend_positions, tables
from ...models.loading import adapter_base, own_tokenizer
from ...models.scratch.count_init import SAMPLE_TOKENS, sample
from ...stats import FEWEST_EXAMPLES
from .. import distributed
from ..arguments import Job
from ..checkpoints.carried import Carried
from . import lora
from .data import Data
from .model import Loaded
from .vocabulary import held_out_passages

NEW_HEAD, NEW_VOCABULARY = "new_head", "new_vocabulary"


@dataclass
class Start:
    """What was done to the model. With any `facts`, its loss is not that of the one named."""

    notes: list[str] = field(default_factory=list)  # to print
    facts: dict[str, float] = field(default_factory=dict)  # kept with the scores before training
    per_byte: Measurement | None = None  # of the model with its old vocabulary


def check_flags(job: Job) -> None:
    name = job.model.model_name_or_path
    for flag in ("new_vocabulary", "extend_positions"):
        if not getattr(job.adaptation, flag):
            continue
        if not name:
            raise ValueError(f"--{flag} changes a pretrained model. Add --model_name_or_path.")
        if job.adaptation.lora_rank or adapter_base(name, **job.model.hub_arguments(name)):
            raise ValueError(
                f"--{flag} changes weights that an adapter takes from its base. Train a whole "
                "model, without --lora_rank."
            )
    if job.adaptation.extend_positions and job.data.max_seq_length is None:
        raise ValueError("--extend_positions needs the length to reach. Add --max_seq_length.")
    if job.adaptation.new_vocabulary and not job.do_train:
        raise ValueError("--new_vocabulary is made from the training text. Add --do_train.")


def tokenizer_to_replace(job: Job) -> PreTrainedTokenizerBase | None:
    if not (job.adaptation.new_vocabulary and (name := job.model.model_name_or_path)):
        return None
    if (old := own_tokenizer(name, **job.model.hub_arguments(name))) is None:
        raise ValueError(f"--new_vocabulary needs the old one, and found no tokenizer in {name}.")
    return old


def grows_freely(model: Any, length: int) -> bool:
    """Whether it needs more positions, and has no weight for each, as with rotary ones."""
    if lora.is_adapted(model) or length <= (position_limit(model) or length):
        return False
    return not tables(model, "max_position_embeddings")


def lengthen(loaded: Loaded, tokenizer: PreTrainedTokenizerBase, length: int) -> Carried:
    tokenizer.model_max_length = max(tokenizer.model_max_length, length)
    if length <= (position_limit(loaded.model) or length):
        return loaded.carried
    extend_positions(loaded.model, length)
    return loaded.carried.for_length(length)


def fit_new_parts(
    loaded: Loaded,
    old: PreTrainedTokenizerBase | None,
    collator: Collator,
    corpus: Corpus,
    data: Data,
) -> Start:
    """Set all that is new in the model from the training rows. `old` is a tokenizer to replace."""
    model, tokenizer, job, start = loaded.model, collator.tokenizer, data.job, Start()
    # An adapter's new tokens must start so that its base alone can rebuild them.
    new_ids = () if lora.is_adapted(model) or not job.do_train else loaded.new_ids
    if old is None and not (new_ids or loaded.new_head):
        return start
    if is_deepspeed_zero3_enabled():
        raise ValueError("ZeRO stage 3 shards a model before its new parts are set. Use stage 2.")
    assert tokenizer is not None
    model.eval().to(job.training.device)
    is_first = job.training.process_index == 0  # one rank takes the sample, so that all agree
    (rows,) = distributed.run_on(is_first, lambda: sample(corpus.train, collator, SAMPLE_TOKENS))

    if old is not None:
        if job.do_eval and not (loaded.new_head or model.config.is_encoder_decoder):
            texts = _spelled_by_both(held_out_passages(data), old, tokenizer)
            job.announce("Scoring the model with its old vocabulary", has_bar=True)
            shown = is_first and not job.training.disable_tqdm
            start.per_byte = measure_per_byte(model, old, texts, progress=shown) if texts else None
        job.announce("Moving the model to the new vocabulary")
        shared = move(model, old, tokenizer, rows)
        start.facts[NEW_VOCABULARY] = 1
        start.notes.append(
            f"The new vocabulary has {len(tokenizer):,} tokens, and the model knew {shared:,}. "
            "Every loss per token is of a model that has it."
        )
    if new_ids:
        job.announce("Starting the new tokens from the text")
        known = sorted({*range(new_ids[0])} - {*tokenizer.all_special_ids})
        start_from_company(model, new_ids, known, rows)
        if absent := len({*new_ids} - {*rows.values[rows.values >= new_ids[0]].tolist()}):
            start.notes.append(f"{absent:,} of the new tokens were not seen in the training text.")
    if loaded.new_head:
        job.announce("Fitting a masked-LM head")
        fit_head(model, tokenizer, rows, loaded.new_head)
        start.facts[NEW_HEAD] = 1
        start.notes.append("The model had no masked-LM head. One was fitted to its frozen encoder.")
    return start


def _spelled_by_both(texts: list[str], *tokenizers: PreTrainedTokenizerBase) -> list[str]:
    """Those with no unknown token, which would be cheap to predict. None if they are too few."""
    for each in tokenizers:
        texts = [t for t in texts if each.is_fast and each.unk_token_id not in each.encode(t)]
    return texts if len(texts) >= FEWEST_EXAMPLES else []
