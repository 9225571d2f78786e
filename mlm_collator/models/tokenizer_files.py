"""Loads a tokenizer from the bare files that `tokenizers` and SentencePiece save.

Those do not say which tokens are special, or how a text is framed. The usual spellings tell.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tokenizers import (
    AddedToken,
    ByteLevelBPETokenizer,
    CharBPETokenizer,
    SentencePieceBPETokenizer,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..vocabulary.special import USUAL_SPELLINGS, spelling_in

# In the order of preference. `save_model` of `tokenizers` may put a prefix before a name.
_PATTERNS = ("*tokenizer.json", "*vocab.txt", "*vocab.json", "*.model")
_BRACKETED = re.compile(r"\[.+\]|<.+>")


def bare_file(name: str) -> Path | None:
    """The file that holds the tokenizer, unless `name` is a Hub name or transformers saved it."""
    path = Path(name)
    if path.is_file():
        is_merges = path.name.endswith("merges.txt")
        return _partner(path, "merges.txt", "vocab.json") if is_merges else path
    if not path.is_dir() or (path / "tokenizer_config.json").exists():
        return None
    for pattern in _PATTERNS:
        found = sorted(path.glob(pattern))
        if len(found) > 1:
            raise ValueError(f"{name} holds {found[0].name} and {found[1].name}. Name one of them.")
        if found:
            return found[0]
    return None


def load_bare(path: Path) -> PreTrainedTokenizerBase:
    try:
        backend = _reader(path)(path)
    except ImportError:
        raise ValueError(f"{path} needs two packages: pip install sentencepiece protobuf") from None
    except Exception as error:  # `tokenizers` raises no more particular kind
        raise ValueError(f"Cannot read {path} as a tokenizer. {error}") from None
    backend.no_padding()
    backend.no_truncation()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"]
    )


def _reader(path: Path) -> Callable[[Path], Tokenizer]:
    if path.suffix == ".model":
        return _sentencepiece
    if path.suffix == ".txt":
        return _wordpiece
    is_whole = isinstance(json.loads(path.read_bytes()).get("model"), dict)
    return (lambda file: Tokenizer.from_file(str(file))) if is_whole else _bpe


def _wordpiece(path: Path) -> Tokenizer:
    """As BERT's. If no entry has a capital or an accent, its training must have removed them."""
    ids = models.WordPiece.read_file(str(path))
    pieces = "".join(token for token in ids if not _BRACKETED.fullmatch(token))
    lowercase = pieces == pieces.lower()
    strip_accents = lowercase and unicodedata.is_normalized("NFD", pieces)
    if (unknown := spelling_in(ids, "unk")) is None:
        raise ValueError(f"It has no token for unknown words. {how_to_add(path, ['unk'])}")
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(True, True, strip_accents, lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _bpe(path: Path) -> Tokenizer:
    """The entries tell which of the three kinds in `tokenizers` wrote them."""
    ids, merges = models.BPE.read_file(str(path), str(_partner(path, "vocab.json", "merges.txt")))
    unknown = spelling_in(ids, "unk") or "<unk>"
    tokenizer: Any
    if ids.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
        tokenizer = ByteLevelBPETokenizer(ids, merges)
    elif any(token.endswith("</w>") for token in ids):
        tokenizer = CharBPETokenizer(ids, merges, unknown)
    elif any(token.startswith("▁") for token in ids):
        tokenizer = SentencePieceBPETokenizer(ids, merges, unknown)
    else:
        raise ValueError(
            'It does not tell how words were split. Save it whole: save("tokenizer.json").'
        )
    return Tokenizer.from_str(tokenizer.to_str())


def _partner(path: Path, own: str, other: str) -> Path:
    partner = path.with_name(path.name.removesuffix(own) + other)
    if not partner.is_file():
        raise ValueError(f"{path.name} needs its {other} beside it. Put that there.")
    return partner


def _sentencepiece(path: Path) -> Tokenizer:
    from transformers.convert_slow_tokenizer import SpmConverter, generate_merges

    def extract(scores: list[tuple[str, float]]) -> tuple[dict[str, int], Any]:
        ids = {piece: number for number, (piece, _) in enumerate(scores)}
        return ids, generate_merges(ids, scores)

    converter: Any = SpmConverter(SimpleNamespace(vocab_file=str(path)))
    converter.SpmExtractor = lambda _: SimpleNamespace(extract=extract)  # 5's own fails on BPE
    return converter.converted()


def how_to_add(path: Path | None, roles: list[str]) -> str:
    """A sentence on how to give the tokenizer in this file the special tokens that it lacks."""
    tokens = [USUAL_SPELLINGS[role][0] for role in roles]
    if path is None:
        named = {f"{role}_token": token for role, token in zip(roles, tokens, strict=True)}
        return f"Call tokenizer.add_special_tokens({named}), and save it again."
    if path.suffix == ".txt":
        return f"Add a line for {' and '.join(tokens)} at the end of {path.name}."
    if path.suffix == ".model":
        return f"Train it again with user_defined_symbols={tokens}."
    if path.name.endswith("vocab.json"):
        return f"Train it again with {tokens} among its special_tokens."
    return f"Call tokenizer.add_special_tokens({tokens}), and save it again."


def declare_special_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Declare those that it holds under their usual spellings, and return them."""
    ids, declared = tokenizer.get_vocab(), {}
    has_own_frame = tokenizer.bos_token is not None or tokenizer.eos_token is not None
    for role in USUAL_SPELLINGS:
        is_lacking = getattr(tokenizer, f"{role}_token") is None
        if role in ("cls", "sep") and has_own_frame:
            continue
        if is_lacking and (spelling := spelling_in(ids, role)) is not None:
            # A piece may hold the space before its word, so the mask must take that in too.
            token = AddedToken(spelling, lstrip=role == "mask", normalized=False, special=True)
            declared[f"{role}_token"] = token
    tokenizer.add_special_tokens(declared)
    return [token.content for token in declared.values()]


def frame(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Put its opening and closing tokens around each text, if it has both and adds neither."""
    opening = tokenizer.cls_token or tokenizer.bos_token
    closing = tokenizer.sep_token or tokenizer.eos_token
    has_both = None not in (opening, closing) and opening != closing
    if not (tokenizer.is_fast and has_both) or tokenizer.num_special_tokens_to_add():
        return False
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{opening} $A {closing}",
        pair=f"{opening} $A {closing} $B:1 {closing}:1",
        special_tokens=[
            (each, tokenizer.convert_tokens_to_ids(each)) for each in (opening, closing)
        ],
    )
    return True
