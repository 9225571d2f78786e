"""For a model's card: its objective in words, and the call that uses such a model."""

from __future__ import annotations

from ...collators.base import Collator
from ...collators.diffusion import DiffusionCollator
from ...collators.span_corruption import SpanCorruptionCollator

_OPENING = "It is one of the"
_PRESETS: dict[object, str] = {"bart": "BART's denoising", "ul2": "UL2's mixture of denoisers"}

_FILL_MASK = """\
from transformers import pipeline

print(pipeline("fill-mask", model={name!r})({text!r}))"""

_LOADING = """\
name = {name!r}
tokenizer, model = AutoTokenizer.from_pretrained(name), {kind}.from_pretrained(name)"""

_UNMASK = f"""\
from mlm_collator import unmask
from transformers import {{kind}}, AutoTokenizer

{_LOADING}
print(unmask(model, tokenizer, [{{text!r}}, {_OPENING!r}], temperature=0.7))"""

_GENERATE = f"""\
import torch
from transformers import {{kind}}, AutoTokenizer

{_LOADING}
ids = tokenizer({{text!r}})["input_ids"]
ids.insert({{at}}, {{mark}})  # {{what}}, which stands for a span
print(tokenizer.decode(model.generate(torch.tensor([ids]), max_new_tokens=20)[0]))"""


def objective_and_call(collator: Collator, name: str) -> tuple[str, str]:
    """`name` is what `from_pretrained` gets."""
    if isinstance(collator, SpanCorruptionCollator):
        return _of_spans(collator, name)
    text = f"{_OPENING} {collator.tokenizer.mask_token}."
    if isinstance(collator, DiffusionCollator):
        call = _UNMASK.format(name=name, text=text, kind="AutoModelForMaskedLM")
        return "masked diffusion: it fills in any number of masks, and so writes text", call
    call = _FILL_MASK.format(name=name, text=text)
    return "masked language modelling: it predicts the token at a mask", call


def _of_spans(collator: SpanCorruptionCollator, name: str) -> tuple[str, str]:
    plan, options = collator.span_plan, collator.span_plan.options
    if options.infills:
        objective, result = "text infilling", "the whole text"
        mark, what = plan.vocabulary.mask_id, "the mask token"
    else:
        objective, result = "span corruption", "each sentinel and the span that it stands for"
        mark, what = int(plan.sentinels[0]), "the first sentinel"
    prefix = collator.tokenizer.decode(plan.prefixes.rows()[0].tolist())
    text = f"{prefix} {_OPENING}".strip()
    ids = collator.tokenizer(text)["input_ids"]
    at = -1 if plan.vocabulary.is_delimiter[ids[-1]] else len(ids)
    call = _GENERATE.format(
        name=name, text=text, kind="AutoModelForSeq2SeqLM", at=at, mark=mark, what=what
    )
    return f"{_PRESETS.get(options.denoisers, objective)}: its decoder writes {result}", call
