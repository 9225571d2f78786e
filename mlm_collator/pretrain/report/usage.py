"""For a model's card: its objective in words, and the call that uses such a model."""

from __future__ import annotations

from ...collators.base import Collator
from ...objectives.diffusion import DiffusionCollator
from ...objectives.span_corruption import SpanCorruptionCollator

# The calls have no words, as a card knows no language and quotes none of the user's text.
_PRESETS: dict[object, str] = {"bart": "BART's denoising", "ul2": "UL2's mixture of denoisers"}

_FILL_MASK = """\
from transformers import pipeline

text = {text!r}  # put text like the model's own around it
print(pipeline("fill-mask", model={name!r})(text))"""

_LOADING = """\
name = {name!r}
tokenizer, model = AutoTokenizer.from_pretrained(name), {kind}.from_pretrained(name)"""

_UNMASK = f"""\
from mlm_collator import unmask
from transformers import {{kind}}, AutoTokenizer

{_LOADING}
text = {{text!r}}  # put text like the model's own among the masks, or give a prompt with none
print(unmask(model, tokenizer, text, temperature=0.7))"""

_GENERATE = f"""\
import torch
from transformers import {{kind}}, AutoTokenizer

{_LOADING}
text = {{text!r}}  # add text like the model's own
ids = tokenizer(text)["input_ids"]
ids.insert({{at}}, {{mark}})  # {{what}}, which stands for a span
print(tokenizer.decode(model.generate(torch.tensor([ids]), max_new_tokens=20)[0]))"""


def objective_and_call(collator: Collator, name: str) -> tuple[str, str]:
    """`name` is what `from_pretrained` gets."""
    if isinstance(collator, SpanCorruptionCollator):
        return _of_spans(collator, name)
    mask = collator.tokenizer.mask_token
    if isinstance(collator, DiffusionCollator):
        call = _UNMASK.format(name=name, text=" ".join([mask] * 4), kind="AutoModelForMaskedLM")
        return "masked diffusion: it fills in any number of masks, and so writes text", call
    call = _FILL_MASK.format(name=name, text=mask)
    return "masked language modelling: it predicts the token at a mask", call


def _of_spans(collator: SpanCorruptionCollator, name: str) -> tuple[str, str]:
    plan, options = collator.span_plan, collator.span_plan.options
    if options.infills:
        objective, result = "text infilling", "the whole text"
        mark, what = plan.vocabulary.mask_id, "the mask token"
    else:
        objective, result = "span corruption", "each sentinel and the span that it stands for"
        mark, what = int(plan.sentinels[0]), "the first sentinel"
    text = collator.tokenizer.decode(plan.prefixes.rows()[0].tolist()).strip()
    ids = collator.tokenizer(text)["input_ids"]
    at = -1 if ids and plan.vocabulary.is_delimiter[ids[-1]] else len(ids)
    call = _GENERATE.format(
        name=name, text=text, kind="AutoModelForSeq2SeqLM", at=at, mark=mark, what=what
    )
    return f"{_PRESETS.get(options.denoisers, objective)}: its decoder writes {result}", call
