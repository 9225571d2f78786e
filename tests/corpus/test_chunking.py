"""Texts -> rows, against the tokenizer's own call."""

import pytest
from support import HUB_NAMES, load_tokenizer, toy_tokenizer
from transformers import AutoTokenizer

from mlm_collator.corpus.chunking import RowFormat, cut
from mlm_collator.pretrain.setup.tokenizer import train, wrap

TEXTS = [
    "Hello,  wörld's 12th [MASK] <mask> été!",
    "    if x:\n\t\treturn 'ΟΔΟΣ' \u0301a",
    "كتاب 中文\u00a0字 \x1f end .",
    "MKTAYIAKQR" * 20,
    "\u200b",
]
NAMES = ["bert", "roberta", "xlm-r", "modernbert", "esm"]


def rows(layout, texts):
    pieces = [piece for text in texts for piece in layout.pieces(text)]
    return layout.tokenize(pieces).rows["input_ids"].to_pylist()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.slow
def test_lines_are_what_the_tokenizer_gives(name, side):
    tokenizer = load_tokenizer(name, truncation_side=side)
    assert rows(RowFormat(tokenizer, "packed", 9), TEXTS) == tokenizer(TEXTS)["input_ids"]
    expected = tokenizer(TEXTS, truncation=True, max_length=9)["input_ids"]
    assert rows(RowFormat(tokenizer, "lines", 9), TEXTS) == expected


@pytest.mark.parametrize("name", ["roberta", "modernbert", "new"])
def test_indentation_and_line_breaks_reach_the_model(name):
    lines = ["def f(x):", "    if x:", "\t\treturn " + "1 + " * 9000 + "1"]
    tokenizer = wrap(train(lines, "bpe", 300), 64) if name == "new" else load_tokenizer(name)
    ids = [token for row in rows(RowFormat(tokenizer, "blocks", 64), lines) for token in row[1:-1]]
    assert tokenizer.decode(ids, clean_up_tokenization_spaces=False) == "\n".join(lines) + "\n"


@pytest.mark.parametrize("name", ["bert", "xlm-r"])
@pytest.mark.slow
def test_a_tokenizer_with_no_line_breaks_gets_running_text(name):
    tokenizer, lines = load_tokenizer(name), ["One line.", "And another"]
    assert rows(RowFormat(tokenizer, "blocks", 64), lines) == [
        tokenizer(" ".join(lines))["input_ids"]
    ]


@pytest.mark.parametrize("text", ["some words " * 500 + "end", "x" * 5000])
def test_a_long_text_is_cut_before_a_space_and_nothing_is_lost(text):
    pieces = list(cut(text, 100))
    assert max(map(len, pieces)) <= 101
    assert "".join(pieces) == text
    assert {piece[0] for piece in pieces[1:]} == {" " if " " in text else "x"}


def test_a_long_line_is_one_row_if_lines_are_truncated():
    assert len(rows(RowFormat(toy_tokenizer(), "lines", 9), ["the fox " * 9000])) == 1


@pytest.mark.parametrize("name", ["bert", "roberta", "esm"])
@pytest.mark.slow
def test_a_tokenizer_is_known_by_what_it_does_and_not_by_where_it_lies(name, tmp_path):
    load_tokenizer(name)
    tokenizer = AutoTokenizer.from_pretrained(HUB_NAMES[name])
    before = RowFormat(tokenizer, "blocks", 9).identity()
    tokenizer.save_pretrained(tmp_path)
    assert RowFormat(AutoTokenizer.from_pretrained(tmp_path), "blocks", 9).identity() == before
    tokenizer.add_tokens(["guanaco"])
    assert RowFormat(tokenizer, "blocks", 9).identity() != before
