"""The rules by which a new tokenizer respects a script, as patterns for `tokenizers.Regex`."""

from __future__ import annotations

from collections.abc import Iterable

LONGEST_WORD = 100  # characters, beside the marks on the last one
MOST_MARKS = 20

# Combining marks, the joiners, the soft hyphen and Mongolian's vowel separator.
_MARKS = r"\p{M}\x{200C}\x{200D}\x{2060}\x{AD}\x{180E}"

# GPT-2's words, but with their marks. It cuts at each, and so at every vowel sign of Hindi.
WORD = (
    r"'(?:s|t|re|ve|m|ll|d)(?!\p{L})"
    rf"| ?\p{{L}}[\p{{L}}{_MARKS}]*| ?\p{{N}}[\p{{N}}{_MARKS}]*| ?[^\s\p{{L}}\p{{N}}]+"
    r"|\s+(?!\S)|\s+"
)
# WordPiece would turn a longer word, such as a sentence of Thai, into one unknown token.
BOUNDED = rf"[\s\S]{{1,{LONGEST_WORD}}}[{_MARKS}]{{0,{MOST_MARKS}}}"

FINAL_SIGMA = r"(?<=\p{L})Σ(?![\p{L}\p{M}])"  # which has a lower case of its own

# BERT's rules forget whether a space stood beside punctuation or a Chinese character. Decoding
# puts one between all words, and then takes out those that print does not have.
_CHINESE_OR_JAPANESE = r"\p{Han}\p{Hiragana}\p{Katakana}ー\x{3001}-\x{303F}\x{FF01}-\x{FF60}"
_INSIDE_WORDS = r"\-'’/_·・־׳״་՛՜՞፡" + _CHINESE_OR_JAPANESE
_CLOSING = r"\p{Pe}\p{Pf}.,;:!?%…،؛؟۔।॥։՝።፣፤፧၊။។៕།᠂᠃"
UNWRITTEN_SPACE = (
    rf" (?=[{_CLOSING}{_INSIDE_WORDS}\p{{M}}])|(?<=[\p{{Ps}}\p{{Pi}}¿¡{_INSIDE_WORDS}]) "
    rf"|(?<=\d [.,:]) (?=\d)|(?<=\S{{{LONGEST_WORD}}}) "
)


def is_turkic(texts: Iterable[str]) -> bool:
    """Whether I is the capital of the dotless i, which is common in Turkish and in Azeri."""
    text = "".join(texts)
    return 5 * text.count("ı") > text.count("i")
