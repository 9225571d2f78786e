"""`mlm-collator score` and `mlm-collator compare`.

The libraries are imported late: --help and a mistyped path should not wait for them.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from ..checks import integer
from .flags import add_masking_flags, check_writable
from .texts import add_text_flags, take_texts

_MODEL = "A folder or a name on the Hub. It may be a peft adapter."


def score(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="mlm-collator score",
        description="Print each text's pseudo-log-likelihood, and then the pseudo-perplexity.",
    )
    parser.add_argument("model", help=_MODEL)
    add_text_flags(parser, lines=None)
    parser.add_argument("--tokenizer", help="Default: the model's.")
    parser.add_argument(
        "--within_word", action="store_true", help="Also mask the rest of a word, to the right."
    )
    parser.add_argument("--max_length", type=int, help="The window. Default: the model's limit.")
    parser.add_argument("--batch_tokens", type=int, default=4096, help="The tokens in a batch.")
    parser.add_argument(
        "--json", action="store_true", help="Print JSON Lines, with each token's value."
    )
    flags = vars(parser.parse_args(argv))
    texts, name, as_json = take_texts(flags), flags.pop("model"), flags.pop("json")

    from ..evaluation import score
    from ..models.loading import load_masked_lm, tokenizer_of

    tokenizer = tokenizer_of(flags.pop("tokenizer") or name)
    scores = score.score(load_masked_lm(name), tokenizer, texts, **flags)
    for text, tokens, values in zip(
        texts, scores.tokens, scores.token_log_likelihoods, strict=True
    ):
        fields = {"text": text, "log_likelihood": values.sum(), "tokens": tokens}
        fields["token_log_likelihoods"] = values.tolist()
        print(json.dumps(fields) if as_json else f"{values.sum():.3f}\t{' '.join(text.split())}")
    print(scores, file=sys.stderr)


def compare(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="mlm-collator compare",
        description="Measure models on the same masks, and hold each against the first.",
    )
    parser.add_argument("models", nargs="+", help=f"Two or more. {_MODEL}")
    add_text_flags(parser, lines=1000)
    parser.add_argument("--tokenizer", help="Default: the first model's.")
    parser.add_argument("--max_length", type=int, default=128, help="Tokens to keep of each text.")
    parser.add_argument("--seeds", type=int, default=3, help="The masks that each text gets.")
    parser.add_argument("--batch_size", type=int, default=16, help="The texts in a batch.")
    parser.add_argument("--plot", type=Path, help="Also draw the result, as PNG, SVG or PDF.")
    masking = add_masking_flags(parser)
    flags = vars(parser.parse_args(argv))
    models = {name: name for name in flags["models"]}
    if len(models) < 2:
        parser.error("name two different models or more, and then the file")
    check_writable(flags["plot"])
    texts, length = take_texts(flags), integer("--max_length", flags["max_length"], 3)

    from ..collators.mlm import MLMCollator
    from ..evaluation import compare
    from ..models.loading import tokenizer_of

    tokenizer = tokenizer_of(flags["tokenizer"] or flags["models"][0])
    collator = MLMCollator(tokenizer, **{name: flags[name] for name in masking if name in flags})
    rows = tokenizer(texts, truncation=True, max_length=length)
    report = compare.compare(
        models, collator, rows, seeds=flags["seeds"], batch_size=flags["batch_size"]
    )
    print(report)
    if flags["plot"]:
        report.plot().savefig(flags["plot"], dpi=120)


SUBCOMMANDS = {"score": score, "compare": compare}
