"""`--tokenizer_name` takes what `tokenizers` and SentencePiece save."""

import shutil
from pathlib import Path

import pytest
import tokenizers
from jobs import TEXT, TINY, batches, saved, train, workplace  # noqa: F401
from support import toy_text, write_lines
from transformers import AlbertConfig, AutoTokenizer, PreTrainedTokenizerFast

from mlm_collator.cli.main import main as tool

BERTS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTAS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
CASED = [line.replace("fox", "Fox").replace("owl", "café") for line in toy_text()]
SAMPLE = "the red Fox looks at a old café."


@pytest.fixture(autouse=True)
def _text(workplace):  # noqa: F811
    write_lines(Path("text.txt"), CASED)
    Path("own").mkdir()


def trained(kind, special, **settings):
    tokenizer = kind(**settings)
    tokenizer.train(["text.txt"], vocab_size=400, special_tokens=special, show_progress=False)
    return tokenizer


def as_files(kind, special, **settings):
    def save():
        (tokenizer := trained(kind, special, **settings)).save_model("own")
        return tokenizer.encode(SAMPLE, add_special_tokens=False).ids

    return save


def as_json():
    (tokenizer := trained(tokenizers.BertWordPieceTokenizer, BERTS)).save("own/tokenizer.json")
    return tokenizer.encode(SAMPLE, add_special_tokens=False).ids


def as_folder_of_transformers():
    """With declared tokens, but no post-processor to put them around a text."""
    ids = as_json()
    names = dict(
        zip(("pad_token", "unk_token", "cls_token", "sep_token", "mask_token"), BERTS, strict=True)
    )
    PreTrainedTokenizerFast(tokenizer_file="own/tokenizer.json", **names).save_pretrained("own")
    return ids


def by_sentencepiece(kind="unigram", symbols=("[PAD]", "[MASK]")):
    def save():
        spm = pytest.importorskip("sentencepiece")
        settings = {"vocab_size": 42, "model_type": kind, "user_defined_symbols": list(symbols)}
        spm.SentencePieceTrainer.train(
            input="text.txt", model_prefix="own/spiece", minloglevel=2, **settings
        )
        return spm.SentencePieceProcessor("own/spiece.model").encode(SAMPLE)

    return save


WORDPIECE, BYTES = tokenizers.BertWordPieceTokenizer, tokenizers.ByteLevelBPETokenizer
FORMS = {
    "a vocab.txt in a folder": (as_files(WORDPIECE, BERTS), "own", "lower case"),
    "a cased vocab.txt": (as_files(WORDPIECE, BERTS, lowercase=False), "own/vocab.txt", "cased"),
    "one with accents": (as_files(WORDPIECE, BERTS, strip_accents=False), "own", "lower case"),
    "byte-level BPE in a folder": (as_files(BYTES, ROBERTAS), "own", "vocab.json"),
    "its vocab.json": (as_files(BYTES, ROBERTAS), "own/vocab.json", "<mask>"),
    "its merges.txt": (as_files(BYTES, ROBERTAS), "own/merges.txt", "<s> and </s>"),
    "BPE of characters": (as_files(tokenizers.CharBPETokenizer, ROBERTAS), "own", "vocab.json"),
    "a tokenizer.json": (as_json, "own/tokenizer.json", "[MASK]"),
    "one in a folder": (as_json, "own", "tokenizer.json"),
    "one with no post-processor": (as_folder_of_transformers, "own", "[CLS] and [SEP]"),
    "SentencePiece's unigram": (by_sentencepiece(), "own/spiece.model", "spiece.model"),
    "SentencePiece's BPE": (by_sentencepiece("bpe"), "own", "spiece.model"),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_trains_on_framed_rows_and_is_saved_with_the_same_ids(form, batches, capsys):  # noqa: F811
    save, name, told = FORMS[form]
    expected = save()
    train(f"{TEXT} {TINY} --tokenizer_name={name} --line_by_line --max_steps=1 --do_train")
    (line,) = (
        each for each in capsys.readouterr().out.splitlines() if each.startswith("tokenizer")
    )
    assert told in line

    tokenizer = AutoTokenizer.from_pretrained("out")
    opening, *ids, closing = tokenizer.encode(SAMPLE)
    assert ids == expected
    assert (opening, closing) == (tokenizer.cls_token_id, tokenizer.sep_token_id)
    (batch,) = batches
    originals = batch["labels"].where(batch["labels"] != -100, batch["input_ids"])
    rows = [
        row[mask == 1].tolist()
        for row, mask in zip(originals, batch["attention_mask"], strict=True)
    ]
    assert all(row in tokenizer(CASED, truncation=True)["input_ids"] for row in rows)
    assert tokenizer.encode(f"a {tokenizer.mask_token}")[-2] == tokenizer.mask_token_id


@pytest.mark.parametrize("is_beside_a_config", [False, True])
def test_sentencepieces_defaults_lack_two_symbols_which_the_error_names(is_beside_a_config):
    by_sentencepiece(symbols=())()
    if is_beside_a_config:
        AlbertConfig().save_pretrained("own")
    with pytest.raises(SystemExit, match=r"user_defined_symbols=\['\[PAD\]', '\[MASK\]'\]"):
        train(f"{TEXT} {TINY} --tokenizer_name=own")
    by_sentencepiece(symbols=["[PAD]", "[MASK]"])()
    assert train(f"{TEXT} {TINY} --tokenizer_name=own")["eval_loss"] > 0


def test_a_missing_mask_is_added_as_each_error_says():
    tokenizer = trained(WORDPIECE, BERTS[:-1])
    tokenizer.save_model("own")
    with pytest.raises(SystemExit, match=r"no mask token. Add a line for \[MASK\] at the end"):
        train(f"{TEXT} {TINY} --tokenizer_name=own")
    with Path("own/vocab.txt").open("a") as file:
        file.write("[MASK]\n")
    assert train(f"{TEXT} {TINY} --tokenizer_name=own")["eval_loss"] > 0

    tokenizer.save("tokenizer.json")
    with pytest.raises(
        SystemExit, match=r"add_special_tokens\(\['\[MASK\]'\]\), and save it again"
    ):
        train(f"{TEXT} {TINY} --tokenizer_name=tokenizer.json", "second")
    tokenizer.add_special_tokens(["[MASK]"])
    tokenizer.save("tokenizer.json")
    assert train(f"{TEXT} {TINY} --tokenizer_name=tokenizer.json", "second")["eval_loss"] > 0


def test_files_that_are_lacking_or_damaged_are_named():
    as_files(BYTES, ROBERTAS)()
    shutil.move("own/merges.txt", "merges.txt")
    with pytest.raises(SystemExit, match=r"needs its merges\.txt beside it"):
        train(f"{TEXT} --tokenizer_name=own")
    Path("own/tokenizer.json").write_text("{")
    with pytest.raises(SystemExit, match=r"Cannot read own/tokenizer\.json"):
        train(f"{TEXT} --tokenizer_name=own")


def test_a_new_robertas_positions_follow_its_pad_id():
    as_files(BYTES, ["<s>", "</s>", "<unk>", "<pad>", "<mask>"])()
    flags = (
        "--model_type=roberta --max_seq_length=512 --max_steps=1 --per_device_train_batch_size=2"
    )
    train(f"{TEXT} {TINY} --tokenizer_name=own {flags} --do_train")
    assert (saved("config")["pad_token_id"], saved("config")["max_position_embeddings"]) == (3, 516)


def test_the_tools_take_such_files_too(capsys):
    as_files(WORDPIECE, BERTS)()
    tool(["audit", "own/vocab.txt", "text.txt", "--lines=50"])
    assert "[MASK]" in capsys.readouterr().out
