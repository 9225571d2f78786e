"""Trains a tokenizer of each --tokenizer_type. Each is plain `tokenizers`, with no code of ours."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice, product
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)
from tokenizers.processors import TemplateProcessing

from ...corpus.readers.smiles import SMILES_UNIT
from ...vocabulary import scripts
from ..flags import LEARNED_TYPES

SPECIAL = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
_SPELLED_OUT = 0.05  # the share of the k-mers that may be missing from the vocabulary


def train(
    texts: Iterable[str], kind: str, size: int, lowercase: bool = True, turkic: bool = False
) -> Tokenizer:
    """`turkic` says that I folds to the dotless i, as in Turkish."""
    steps: list[Any] = [normalizers.NFC()]  # accents stay: they tell words apart
    if lowercase:  # by itself, Lowercase would leave the dot of İ behind as a second character
        folds: list[Any] = [("İ", "i"), (Regex(scripts.FINAL_SIGMA), "ς")]
        if turkic:
            folds.append(("I", "ı"))
        steps += [*(normalizers.Replace(*fold) for fold in folds), normalizers.Lowercase()]
    build = _learned if kind in (*LEARNED_TYPES, "whitespace") else _of_units
    tokenizer = build(texts, kind, size, steps)
    tokenizer.post_processor = TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]")],
    )
    return tokenizer


def _learned(texts: Iterable[str], kind: str, size: int, steps: list[Any]) -> Tokenizer:
    """A tokenizer of words, or of their pieces."""
    settings: Any = {
        "vocab_size": size,
        # A byte-level token holds the space before its word, so the mask must take that in too.
        "special_tokens": [AddedToken(t, lstrip=t == "[MASK]") for t in SPECIAL.values()],
        "show_progress": False,
    }
    bounded = _isolating(scripts.BOUNDED)
    trainer: Any
    if kind == "bpe":
        tokenizer = Tokenizer(models.BPE())
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        splits = [_isolating(scripts.WORD), bounded, to_bytes]
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=to_bytes.alphabet(), **settings)
    elif kind == "wordpiece":
        longest = scripts.LONGEST_WORD + scripts.MOST_MARKS
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]", max_input_chars_per_word=longest))
        # A letter takes two ids, one to open a word and one to continue it.
        trainer = trainers.WordPieceTrainer(limit_alphabet=max(size // 2, 30), **settings)
    else:
        tokenizer = Tokenizer(models.WordLevel(unk_token="[UNK]"))
        splits = [pre_tokenizers.WhitespaceSplit()]
        trainer = trainers.WordLevelTrainer(**settings)
    if kind in ("wordpiece", "word"):
        # It sets Chinese characters apart. Its cleaning would drop the joiners.
        steps = [*steps, normalizers.BertNormalizer(False, True, False, False)]
        splits = [pre_tokenizers.BertPreTokenizer(), bounded]
        unspacing = decoders.Replace(Regex(scripts.UNWRITTEN_SPACE), "")
        joining = [decoders.WordPiece(cleanup=False), decoders.Fuse(), unspacing]
        tokenizer.decoder = decoders.Sequence(joining)
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _of_units(texts: Iterable[str], kind: str, size: int, steps: list[Any]) -> Tokenizer:
    """A token for each character, k-mer or atom. A unit that it lacks is spelled in characters."""
    k = int(kind.removesuffix("mer")) if kind.endswith("mer") else 1
    pattern = SMILES_UNIT if kind == "smiles" else rf"\S{{{k}}}|[\s\S]"
    normalizer = normalizers.Sequence(steps)
    letters, units = Counter[str](), Counter[str]()
    for text in map(normalizer.normalize_str, texts):
        letters.update(text)
        units.update(re.findall(pattern, text) if kind != "character" else ())
    letters["\n"] += 1  # which parts the texts in a block

    # Held-out text has k-mers that training lacks, so add all those of the commonest letters.
    ranked = [letter for letter, _ in letters.most_common()]
    alphabet = [letter for letter in ranked if not letter.isspace()][: int(size ** (1 / k))]
    possible = map("".join, product(alphabet, repeat=k))
    tokens = chain(SPECIAL.values(), ranked, (unit for unit, _ in units.most_common()), possible)
    ids = {token: at for at, token in enumerate(islice(dict.fromkeys(tokens), size))}
    if sum(n for unit, n in units.items() if unit not in ids) > _SPELLED_OUT * units.total():
        raise ValueError(
            f"A vocabulary of {size:,} is too small for the {len(units):,} units that "
            f"--tokenizer_type {kind} finds. Pass a larger --vocab_size, shorter units or, for "
            "a soft-masked genome, --lowercase."
        )

    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]", continuing_subword_prefix=""))
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, _isolating(pattern)
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def _isolating(pattern: str) -> Any:
    return pre_tokenizers.Split(Regex(pattern), "isolated")
