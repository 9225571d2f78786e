"""The finished model's card: what it was trained on, how, and with what result."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from huggingface_hub import ModelCardData, metadata_load

from ..._version import __version__
from ...hub.card import code_block
from ...models.loading import find_file
from ...objectives.denoisers import SpanOptions
from .. import callbacks
from ..arguments import Job
from ..checkpoints.files import CARD, CARD_SIGN, PLOT
from ..checkpoints.publish import hub_name, public_name
from ..checkpoints.record import Record
from ..flags import WEIGHT_FLAGS
from ..setup import lora
from ..setup.build import Setup
from . import console, phases
from .scores import RunScores
from .usage import objective_and_call

_ALWAYS_TOLD = {"mlm_probability", "mask_replace_prob", "random_replace_prob", "strategy", "unit"}
_INHERITED = ("license", "license_name", "license_link", "language")
_SIZES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "attention heads": "num_attention_heads",
    "feed-forward width": "intermediate_size",
}
_WHERE = "In place of FOLDER, put this model's folder or its name on the Hub.\n\n"
_LAST_PHASE = "This is the last phase's. The recipe below lists every phase.\n\n"
_NEEDS_RESIZING = (
    "This adapter has more tokens than its base, so it does not load by itself. Use the merged "
    "model in the folder above, or give this folder to `train.py` or `mlm-collator`."
)


class Results(NamedTuple):
    """What a card tells beyond the flags and what was built from them."""

    record: Record
    state: transformers.TrainerState
    precision: str
    weight_decay: float | None
    scores: RunScores | None


def model_card(job: Job, setup: Setup, results: Results, *, of_adapter: bool = False) -> str:
    base, scores = job.model.model_name_or_path, results.scores
    if lora.is_adapted(setup.model):
        base = setup.model.peft_config["default"].base_model_name_or_path
    needs_resizing = of_adapter and lora.has_new_tokens(setup.model)
    metadata = ModelCardData(
        library_name="peft" if of_adapter else "transformers",
        pipeline_tag=None if needs_resizing else job.objective.pipeline,
        base_model=hub_name(base),
        datasets=[*filter(None, [hub_name(job.data.dataset_name)])] or None,
        tags=["masked-lm", "mlm_collator", job.model.objective],
        **_inherited_metadata(base, job),
    )
    start = {"started from": public_name(base) if base else "new weights"}
    repository = job.training.hub_model_id or ""  # to a bare name, the Hub adds the user's
    is_named = job.push and not of_adapter and "/" in repository
    objective, call = objective_and_call(setup.collator, repository if is_named else "FOLDER")
    where = "" if is_named else _WHERE
    masking = {"objective": job.model.objective} | _masking(setup, results.record)
    of_last_phase = _LAST_PHASE if len(results.record.phases) > 1 else ""
    sections = {
        "Use": _NEEDS_RESIZING if needs_resizing else where + code_block(call),
        "Model": _listed(_model(setup, results.record) | start),
        "Data": of_last_phase + _listed(_data(job, setup)),
        "Masking": of_last_phase + _listed(masking),
        "Recipe": _listed(_recipe(job, setup, results)),
        "Scores": "The model was not evaluated." if scores is None else _scores(job, scores),
    }
    parts = [f"---\n{metadata.to_yaml()}\n---", CARD_SIGN, f"# {_title(job, of_adapter)}"]
    parts += [f"This is {job.objective.kind}. It was trained by {objective}."]
    if not of_adapter:
        sections["Scores"] += f"\n\n![The loss at each step]({PLOT})"
    parts += [f"## {title}\n\n{text}" for title, text in sections.items()]
    return "\n\n".join(parts) + "\n"


def _title(job: Job, of_adapter: bool) -> str:
    name = job.training.hub_model_id or Path(job.training.output_dir).resolve().name
    as_text = re.sub(r"[^\w.-]+", " ", name.rpartition("/")[2]).replace("_", r"\_")
    return f"{as_text}: the adapter" if of_adapter else as_text


def _inherited_metadata(base: str | None, job: Job) -> dict[str, Any]:
    """The licence and the language in the starting model's card, if it has one that can be read."""
    path = base and find_file(base, CARD, **job.model.hub_arguments(base))
    try:
        metadata = metadata_load(path) if path else None
    except Exception:  # YAML has its own kinds of error, and a finished run must still be saved
        metadata = None
    return {key: value for key, value in (metadata or {}).items() if key in _INHERITED}


def _model(setup: Setup, record: Record) -> dict[str, Any]:
    config, tokenizer = setup.model.config, setup.collator.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    algorithm = type(tokenizer if backend is None else backend.model).__name__
    name = record.settings.get("tokenizer_name")
    origin = f", from {public_name(name)}" if name else ""
    units = record.settings.get("tokenizer_type") or algorithm
    sizes = {title: getattr(config, attribute, None) for title, attribute in _SIZES.items()}
    return {
        "model": console.describe_model(setup.model),
        **sizes,
        "tokenizer": f"{units}, {len(tokenizer):,} tokens{origin}",
    }


def _data(job: Job, setup: Setup) -> dict[str, Any]:
    data = job.data
    validation = ", ".join(map(public_name, data.validation_file or ()))
    return {
        "text": ", ".join(map(public_name, data.train_names))
        or "the prose in Python's documentation",
        "configuration": data.dataset_config_name,
        "sampling weights": data.file_weights,
        "validation": validation or None,
        "size": console.describe_data(setup.corpus),
        "rows": f"{data.row_kind} of up to {setup.collator.options.max_length:,} tokens",
    }


def _masking(setup: Setup, record: Record) -> dict[str, Any]:
    told: dict[str, Any] = {}
    options, own = setup.collator.options, setup.collator.option_names()
    for option in (each for each in fields(options) if each.name in own):
        value = getattr(options, option.name)
        if option.name in _ALWAYS_TOLD or value != option.default:
            told[option.name] = value if isinstance(value, str) else reprlib.repr(value)
    if isinstance(options, SpanOptions) and options.denoisers:
        del told["mlm_probability"]
        told["denoisers"] = "; ".join(map(str, options.mixture))
        told["mode_prefixes"] = repr(dict(options.mode_prefixes)) if options.mode_prefixes else None
    if weights := options.token_weights:
        told["token_weights"] = f"{len(weights):,}, in mlm_collator.json"
    given = record.settings  # which a resumed run inherits
    return told | {
        flag: public_name(str(given[flag])) for flag in sorted(WEIGHT_FLAGS & given.keys())
    }


def _recipe(job: Job, setup: Setup, results: Results) -> dict[str, Any]:
    args, state, record = job.training, results.state, results.record
    kept, given = callbacks.kept_step(args, state), record.settings
    return {
        "steps": state.global_step,
        "real tokens": None if record.tokens is None else f"{record.tokens:,}",
        "best step, which was kept": kept if args.load_best_model_at_end else None,
        **phases.described(record.phases, state.global_step),
        "start": "from the corpus's co-occurrence counts" if record.counts else None,
        "optimizer": "Muon, and AdamW for the rest" if record.muon else args.optim.value,
        "weight_decay": results.weight_decay,
        "LoRA rank": lora.rank_of(setup.model),
        "added tokens": public_name(given["add_tokens"]) if given.get("add_tokens") else None,
        "vocabulary": "replaced" if given.get("new_vocabulary") else None,
        "positions": "extended" if given.get("extend_positions") else None,
        "precision": results.precision,
        "seed": args.seed,
        "software": f"mlm_collator {__version__}, transformers {transformers.__version__}",
    }


def _scores(job: Job, scores: RunScores) -> str:
    rows = "the training text" if job.data.evaluates_on_training_text else "held-out rows"
    method = f"On {rows}, with fixed and unweighted masks. Losses are in nats."
    method += " They do not tell how the model does on a task."
    by_name = {public_name(name): each for name, each in scores.by_source.items()}
    by_source = by_name if len(by_name) == len(scores.by_source) else {}
    table = replace(scores, by_source=by_source).table("this model")
    return "\n\n".join(filter(None, [method, code_block(table), scores.verdict()]))


def _listed(facts: Mapping[str, Any]) -> str:
    return code_block(
        "\n".join(f"{key}: {value}" for key, value in facts.items() if value is not None)
    )
