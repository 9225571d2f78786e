"""`mlm-collator TOKENIZER FILE`: explain a file's first text, and audit the masking of all."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..checks import integer
from .flags import add_masking_flags, one_line_errors, print_any_text
from .judge import SUBCOMMANDS
from .texts import add_text_flags, take_texts


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlm-collator",
        description="Show how a text is masked, and measure the rates beside the stock collator's.",
        epilog="Models are measured by `mlm-collator score` and `mlm-collator compare`.",
    )
    parser.add_argument("tokenizer", help="A tokenizer's folder, or its name on the Hub.")
    add_text_flags(parser, lines=10_000)
    parser.add_argument("--max_length", type=int, default=512, help="Tokens to keep of each.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of the masks.")
    parser.add_argument("--html", type=Path, help="Also write the explanation as a page.")
    parser.add_argument("--plot", type=Path, help="Also draw the audit, as PNG, SVG or PDF.")
    add_masking_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    print_any_text()
    words = list(sys.argv[1:] if argv is None else argv)
    with one_line_errors():
        if _is_subcommand(words):
            SUBCOMMANDS[words[0]](words[1:])
        else:
            flags = vars(_parser().parse_args(words))
            _inspect(take_texts(flags), **flags)


def _is_subcommand(words: list[str]) -> bool:
    """A tokenizer's folder may have a subcommand's name. Then only one more path follows it."""
    if not words or words[0] not in SUBCOMMANDS:
        return False
    return not Path(words[0]).is_dir() or bool(_parser().parse_known_args(words)[1])


def _inspect(
    texts: list[str],
    *,
    tokenizer: str,
    max_length: int,
    seed: int,
    html: Path | None,
    plot: Path | None,
    **options: object,
) -> None:
    # These take seconds to import, which --help and a mistyped path should not wait for.
    import torch
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling

    from .. import MLMCollator, audit, explain

    torch.manual_seed(seed)
    loaded = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    ours = MLMCollator(loaded, seed=seed, **options)  # type: ignore[arg-type]
    shared = ("mlm_probability", "mask_replace_prob", "random_replace_prob")
    stock = DataCollatorForLanguageModeling(loaded, **{key: getattr(ours, key) for key in shared})
    rows = loaded(texts, truncation=True, max_length=integer("--max_length", max_length, 3))

    explanation = explain(ours, rows["input_ids"][0])
    report = audit({"MLMCollator": ours, "stock collator": stock}, rows)
    print(explanation, report, sep="\n\n")
    if html:
        html.write_text(explanation.html(), encoding="utf-8")
    if plot:
        report.plot().savefig(plot, dpi=120)
