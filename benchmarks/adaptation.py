"""The figures of docs/guides/adaptation.md: `python -m benchmarks.adaptation --data FOLDER`."""

from __future__ import annotations

import argparse
import copy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from mlm_collator import MLMCollator, fast_model, replace_vocabulary
from mlm_collator.corpus.builtin import paragraphs
from mlm_collator.evaluation.compare import Difference, measure_per_byte
from mlm_collator.fast.batch_layout import batch_to
from mlm_collator.models.adapt.new_vocabulary import start_from_company
from mlm_collator.models.adapt.resizing import extend_positions
from mlm_collator.models.adapt.terms import add_tokens
from mlm_collator.models.loading import grow, load_masked_lm
from mlm_collator.models.predict import predicting
from mlm_collator.models.scratch.count_init import SAMPLE_TOKENS, log_frequencies, sample
from mlm_collator.pretrain import main as train

from .inputs import TOKENIZERS, Texts
from .results import Row, print_table

TINY = "google/bert_uncased_L-2_H-128_A-2"
TERMS = """tuple filename keyword args dict parser namespace subclass callable iterable iterator
timeout constructor callback coroutine traceback"""
ONLY_MASKS: dict[str, Any] = {"mask_replace_prob": 1, "random_replace_prob": 0}


def moves(texts: Texts) -> Iterator[Row]:
    """Base models, given 16,000 tokens from 20,000 lines of Arabic, and not trained."""
    lines, held = texts.lines("ar_train.txt")[:20_000], texts.lines("ar_valid.txt")
    for name in ("mBERT", "XLM-R", "RoBERTa"):
        old, model = (
            AutoTokenizer.from_pretrained(TOKENIZERS[name]),
            load_masked_lm(TOKENIZERS[name]),
        )
        began = time.process_time()
        new = old.train_new_from_iterator(lines, 16_000, show_progress=False)
        learned, wall = time.process_time(), time.perf_counter()
        model = replace_vocabulary(model, old, new, lines)
        seconds = f"{time.process_time() - learned:.0f} s ({time.perf_counter() - wall:.0f} s)"
        collator = MLMCollator(new, max_length=128, **ONLY_MASKS)
        counts = np.bincount(np.concatenate(_ids(new, lines)), minlength=len(new))
        losses, targets = _losses(model, collator, _ids(new, held[:: len(held) // 100]))
        guess = -log_frequencies(counts, collator)[targets].mean()
        before, after = (sum(map(len, _ids(each, held))) for each in (old, new))
        yield {
            "model": name,
            "text shorter by": f"{1 - after / before:.0%}",
            "masks": f"{len(targets)}",
            "by frequency": f"{guess:.2f}",
            "moved": f"{losses.mean():.2f}",
            "under it by": f"{guess - losses.mean():.2f}",
            "learning the tokenizer": f"{learned - began:.0f} s",
            "the move (wall)": seconds,
        }


def positions(texts: Texts) -> Iterator[Row]:
    """The loss in rows of 1,024 tokens, by how the new positions start."""
    for name, count, steps in ((TINY, 24, 0), (TINY, 24, 150), (TOKENIZERS["RoBERTa"], 4, 0)):
        tokenizer, model = AutoTokenizer.from_pretrained(name), load_masked_lm(name)
        short, long = (MLMCollator(tokenizer, max_length=n, **ONLY_MASKS) for n in (512, 1024))
        held = _long_rows(tokenizer, texts.lines("en_valid.txt"), count)
        losses = {"512 tokens, untrained": _losses(model, short, held)[0]}
        extend_positions(model, 1024)
        other = copy.deepcopy(model)
        table = other.base_model.embeddings.position_embeddings.weight.data[-1024:]
        table[512:] = table[:512]
        for start, each in {"repeated": other, "hierarchical": model}.items():
            torch.manual_seed(0)
            optimizer = torch.optim.AdamW(fast_model(each).train().parameters(), 5e-4)
            for row in _long_rows(tokenizer, texts.lines(), steps) if steps else ():
                each(**batch_to(long.fixed()([row]), each.device)).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            losses[start] = _losses(each, long, held)[0]
        cells = {title: f"{each.mean():.2f}" for title, each in losses.items()}
        yield {"model": name, "steps": f"{steps}"} | cells


def _long_rows(tokenizer: Any, lines: list[str], count: int) -> list[list[int]]:
    return _ids(tokenizer, [" ".join(lines[at : at + 40]) for at in range(0, 40 * count, 40)])


def terms(texts: Texts) -> Iterator[Row]:
    """The loss in paragraphs of Python's documentation that have a new token, untrained."""
    original, model = AutoTokenizer.from_pretrained(TINY), load_masked_lm(TINY)
    add_tokens(tokenizer := copy.deepcopy(original), TERMS.split())
    added = grow(model, tokenizer, original)
    collator = MLMCollator(tokenizer, max_length=64, **ONLY_MASKS)
    held, rest = _ids(tokenizer, paragraphs()[:1000]), _ids(tokenizer, paragraphs()[1000:])
    held = [row for row in held if max(row) >= added[0]]
    for start in ("pieces", "pieces and company"):
        if start != "pieces":
            known = sorted({*range(added[0])} - {*tokenizer.all_special_ids})
            start_from_company(model, added, known, sample(rest, collator, SAMPLE_TOKENS))
        losses, targets = _losses(model, collator, held, seeds=20)
        new = targets >= added[0]
        at = {f"{new.sum()} terms": new, f"{(~new).sum()} other tokens": ~new}
        yield {"start": start} | {title: f"{losses[each].mean():.3f}" for title, each in at.items()}


def choices(texts: Texts) -> Iterator[Row]:
    """A tiny BERT after 200 steps, by the loss per byte in the openings of held-out texts."""
    corpora = {
        "Python's documentation": (paragraphs()[1000:], paragraphs()[:1000]),
        "Arabic": (texts.lines("ar_train.txt")[:10_000], texts.lines("ar_valid.txt")[:1000]),
    }
    for corpus, (lines, held) in corpora.items():
        with TemporaryDirectory() as folder:
            for name, content in {"train": lines, "held": held, "terms": TERMS.split()}.items():
                Path(folder, f"{name}.txt").write_text("\n".join(content), encoding="utf-8")
            common = f"--train_file {folder}/train.txt --validation_file {folder}/held.txt"
            common += " --do_train --max_seq_length 64 --max_steps 200"
            adapt = f"--model_name_or_path {TINY} --learning_rate 5e-4"
            flags = {"keep": adapt, "add terms": f"{adapt} --add_tokens {folder}/terms.txt"}
            flags |= {"replace": f"{adapt} --new_vocabulary --vocab_size 8192", "from scratch": ""}
            if corpus == "Arabic":
                del flags["add terms"]
            yield from _per_byte(corpus, common, flags, held, Path(folder))


def _per_byte(
    corpus: str, common: str, flags: dict[str, str], held: list[str], folder: Path
) -> Iterator[Row]:
    tiny, first, words = AutoTokenizer.from_pretrained(TINY), None, len(" ".join(held).split())
    openings = dict.fromkeys(" ".join(text.split()[:10]) for text in held[::3])
    passages = [text for text in openings if tiny.unk_token_id not in tiny.encode(text)][:200]
    for number, (choice, own) in enumerate(flags.items()):
        out = str(folder / f"model-{number}")
        with redirect_stdout(sys.stderr):
            train(f"{common} {own} --output_dir {out} --disable_tqdm true".split())
        tokenizer = AutoTokenizer.from_pretrained(out)
        measured = measure_per_byte(load_masked_lm(out), tokenizer, passages, progress=False)
        first, tokens = first or measured, sum(map(len, map(tokenizer.tokenize, held)))
        yield {
            "corpus": corpus,
            "choice": choice,
            "tokens a word": f"{tokens / words:.2f}",
            "loss per byte": f"{measured.loss.value:.3f}",
            "against keeping": f"{Difference(('', ''), first, measured).loss:+.3f}",
        }


def _ids(tokenizer: Any, lines: list[str]) -> list[list[int]]:
    return tokenizer(lines, verbose=False)["input_ids"]


def _losses(
    model: Any, collator: MLMCollator, rows: list[Any], seeds: int = 1
) -> tuple[torch.Tensor, ...]:
    """Each target's loss, and its id."""
    parts = [rows[at : at + 4] for at in range(0, len(rows), 4)]
    batches = [fixed(part) for fixed in map(collator.fixed, range(seeds)) for part in parts]
    with predicting(model) as predictor:
        losses = torch.cat([predictor.scores(batch)[0] for batch in batches])
    return losses, torch.cat([batch["labels"][batch["labels"] >= 0] for batch in batches])


PARTS: dict[str, Callable[[Texts], Iterator[Row]]] = {
    each.__name__: each for each in (choices, terms, moves, positions)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The corpora.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    for part in arguments.only:
        print(f"\n## {part}\n")
        print_table(PARTS[part](Texts(arguments.data)))
