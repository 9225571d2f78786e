"""The usual spellings of special tokens, which a tokenizer may hold without declaring them."""

from __future__ import annotations

from collections.abc import Container

USUAL_SPELLINGS = {
    "pad": ("[PAD]", "<pad>", "<PAD>"),
    "unk": ("[UNK]", "<unk>", "<UNK>"),
    "mask": ("[MASK]", "<mask>", "<MASK>"),
    "cls": ("[CLS]", "<cls>", "<CLS>", "<s>", "[BOS]", "<bos>"),
    "sep": ("[SEP]", "<sep>", "<SEP>", "</s>", "[EOS]", "<eos>"),
}


def spelling_in(tokens: Container[str], role: str) -> str | None:
    return next((each for each in USUAL_SPELLINGS[role] if each in tokens), None)


def how_to_set(role: str, tokens: Container[str], has_eos: bool) -> str:
    """A sentence on how to give a tokenizer with these `tokens` its pad or mask token."""
    if (spelling := spelling_in(tokens, role)) is not None:
        return f'It holds {spelling}, so declare that: tokenizer.{role}_token = "{spelling}".'
    if role == "pad" and has_eos:
        return "Set one, as in tokenizer.pad_token = tokenizer.eos_token."
    return (
        f'Add one: tokenizer.add_special_tokens({{"{role}_token": "{USUAL_SPELLINGS[role][0]}"}}), '
        "and then model.resize_token_embeddings(len(tokenizer))."
    )
