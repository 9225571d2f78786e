"""`mlm-collator TOKENIZER FILE`: explain a file's first text, and audit the masking of all."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from ..checks import integer
from ..corpus import files
from ..corpus.formats import Reading
from .flags import add_masking_flags, one_line_errors, print_any_text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlm-collator",
        description="Show how a text is masked, and measure the rates beside the stock collator's.",
    )
    parser.add_argument("tokenizer", help="A tokenizer's folder, or its name on the Hub.")
    parser.add_argument("file", type=Path, help="A text a line, or any file that train.py reads.")
    parser.add_argument("--lines", type=int, default=10_000, help="How many texts to read.")
    parser.add_argument("--max_length", type=int, default=512, help="Tokens to keep of each.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of the masks.")
    parser.add_argument("--encoding", default="utf-8", help="The file's encoding.")
    parser.add_argument("--text_column", help="The column that holds the text, in a table.")
    parser.add_argument("--separator", help='The character between cells, or "tab".')
    parser.add_argument(
        "--no_quotes", action="store_false", dest="quotes", help="No cell is quoted."
    )
    parser.add_argument(
        "--sample_by",
        choices=["line", "paragraph", "document"],
        default="line",
        help="What a text is, in plain text.",
    )
    parser.add_argument("--html", type=Path, help="Also write the explanation as a page.")
    parser.add_argument("--plot", type=Path, help="Also draw the audit, as PNG, SVG or PDF.")
    add_masking_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    print_any_text()
    flags = vars(_parser().parse_args(argv))
    with one_line_errors():
        names = ("encoding", "text_column", "separator", "quotes", "sample_by")
        reading = Reading(*map(flags.pop, names))
        path, lines = flags.pop("file"), integer("--lines", flags.pop("lines"), 1)
        texts = list(islice(_texts(path, reading), lines))
        if not texts:
            raise ValueError(f"{path} holds no text. Name a file that does.")
        _inspect(texts, **flags)


def _texts(path: Path, reading: Reading) -> Iterator[str]:
    for found in files.find(path, reading):
        if found.is_dir():
            from ..corpus.sources import saved_texts  # `datasets` takes seconds to import

            yield from saved_texts(found, reading)
        else:
            yield from files.read(found, reading)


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
