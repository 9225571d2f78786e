"""Tokenizers that change after the collator was built, or that mark words in other ways."""

import copy

import numpy as np
import pytest
from support import load_tokenizer, outcome, same_batch
from transformers import BertweetTokenizer, EsmTokenizer

from mlm_collator import MLMCollator


def own_copy(name):
    return copy.deepcopy(load_tokenizer(name))


def groups(collator, row):
    """For each ordinary token, a number that the tokens of one word share."""
    target = outcome(collator([row] * 64))[0][:, 1:-1]
    return np.cumsum([0, *(target[:, 1:] != target[:, :-1]).any(0)]).tolist()


@pytest.mark.parametrize(("name", "unit"), [("bert", "token"), ("bert", "word"), ("esm", "token")])
def test_tokens_added_later_count_as_if_they_had_always_been_there(name, unit):
    tokenizer = own_copy(name)
    options = {"unit": unit, "mask_replace_prob": 0.1, "random_replace_prob": 0.9}
    early = MLMCollator(tokenizer, **options).fixed()
    for token in ("guanaco", "vicuna"):
        tokenizer.add_tokens([token])
        for text in ("A L " * 40, f"A {token} " * 40):
            rows = [tokenizer(text)]
            assert same_batch(early(rows), MLMCollator(tokenizer, **options).fixed()(rows))


def test_so_does_a_padding_token_set_later():
    tokenizer = own_copy("gpt2")
    collator = MLMCollator(tokenizer, mlm=False)
    tokenizer.pad_token = tokenizer.eos_token
    assert collator([[5], [5, 6]])["input_ids"].tolist() == [[5, tokenizer.eos_token_id], [5, 6]]


@pytest.mark.parametrize("name", ["bert", "roberta", "modernbert", "xlm-r"])
@pytest.mark.slow
def test_offsets_keep_a_word_whole_across_an_added_token(name):
    tokenizer = own_copy(name)
    tokenizer.add_tokens(["guanaco"])
    collator = MLMCollator(tokenizer, unit="word", mlm_probability=0.5, seed=0)
    text = "many guanacos saw a guanaco run, one superguanaco guanacoqz."
    row = tokenizer(text, return_offsets_mapping=True)
    numbers, offsets = np.array(groups(collator, row)), np.array(row["offset_mapping"][1:-1])
    spans = (offsets[numbers == number] for number in np.unique(numbers))
    words = "|".join(text[span.min() : span.max()].strip() for span in spans)
    assert words == "many|guanacos|saw|a|guanaco|run|,|one|superguanaco|guanacoqz|."


def test_pieces_that_end_in_two_at_signs_continue_a_word(tmp_path):
    pieces = ["un@@", "believ@@", "ably", "bro@@", "ken", "tea", ".", "##hashtag"]
    (tmp_path / "vocab.txt").write_text("".join(f"{piece} 1\n" for piece in pieces))
    (tmp_path / "bpe.codes").write_text("u n 1\n")
    tokenizer = BertweetTokenizer(str(tmp_path / "vocab.txt"), str(tmp_path / "bpe.codes"))
    tokenizer.add_tokens(["guanaco"])
    tokens = ["<s>", "un@@", "believ@@", "ably", "guanaco", "bro@@", "ken", "tea", ".", "</s>"]
    collator = MLMCollator(tokenizer, unit="word", mlm_probability=0.5, seed=0)
    assert groups(collator, tokenizer.convert_tokens_to_ids(tokens)) == [0, 0, 0, 1, 2, 2, 3, 4]


@pytest.mark.parametrize("stray", ["##x", "Ġx", "▁x", "x</w>", "x@@"])
def test_one_stray_token_decides_nothing(tmp_path, stray):
    tokens = ["<cls>", "<pad>", "<eos>", "<unk>", "A", "C", stray, "<mask>"]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
    with pytest.raises(ValueError, match="word_ids"):
        MLMCollator(EsmTokenizer(str(tmp_path / "vocab.txt")), unit="word")([[4, 5, 4]])
