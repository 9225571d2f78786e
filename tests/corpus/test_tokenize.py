"""Tokenizing each distinct word once gives what the tokenizer gives."""

from functools import cache
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import HUB_NAMES, corpus_lines, load_tokenizer, toy_text
from tokenizers import AddedToken
from transformers import AutoTokenizer

from mlm_collator.corpus.tokenize import Encoder
from mlm_collator.pretrain.setup.tokenizer import train, wrap

NEW = ["wordpiece", "bpe", "word"]
BY_WORD = ["bert", "mbert", "roberta", "modernbert", "gpt2", *NEW]
AWKWARD = [
    *" \t\n\r\x1c\x85\xa0\u1680\u2003\u2028\u202f\u3000\u200b\u0301´中ب",
    *("  ", "   ", "the", "fox", "'s", "'", ".", "12", "ΟΣ", "é", "[MASK]", "<mask>", "[SEP]"),
]
TEXTS = st.lists(
    st.lists(st.sampled_from(AWKWARD + [" "] * 12) | st.characters(codec="utf-8")).map("".join)
)


@cache
def pair(name):
    tokenizer = wrap(train(toy_text(), name, 300), 64) if name in NEW else load_tokenizer(name)
    return tokenizer, Encoder(tokenizer)


def check(tokenizer, encoder, texts):
    ids, sizes = encoder(texts)
    rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
    assert (ids.tolist(), sizes.tolist()) == (list(chain(*rows)), list(map(len, rows)))


@pytest.mark.parametrize("name", BY_WORD)
@pytest.mark.slow
def test_on_awkward_text(name):
    assert pair(name)[1]._by_word
    given(TEXTS)(lambda texts: check(*pair(name), texts))()


@pytest.mark.parametrize("name", ["mbert", "roberta", "modernbert"])
def test_on_real_text(name):
    files = ("en_valid.txt", "ar_valid.txt", "zh_pud.txt")
    check(*pair(name), [line for file in files for line in corpus_lines(file, 300)])


@pytest.mark.parametrize("added", ["new york", AddedToken("new", rstrip=True)])
def test_a_token_that_reaches_across_a_space_takes_the_ordinary_path(added):
    load_tokenizer("roberta")
    tokenizer = AutoTokenizer.from_pretrained(HUB_NAMES["roberta"])
    tokenizer.add_tokens([added])
    check(tokenizer, Encoder(tokenizer), ["in new york today"])
