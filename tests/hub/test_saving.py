import json
import shutil
from pathlib import Path

import pytest
from support import (
    contents,
    load_tokenizer,
    same_batch,
    tiny_model,
    toy_collator,
    toy_rows,
    toy_tokenizer,
    with_words,
)  # fmt: skip

from mlm_collator import MaskingCallback, MLMCollator

VERSION_1 = Path(__file__).with_name("version_1.json")
OPTIONS = json.loads(VERSION_1.read_text())["options"]
ROWS = with_words(toy_rows(8, 30, 80))


def test_a_version_1_file_opens_whole(tmp_path):
    shutil.copy(VERSION_1, tmp_path / "mlm_collator.json")
    loaded, built = MLMCollator.from_pretrained(tmp_path), toy_collator(**OPTIONS).fixed(6)
    assert (loaded.options, loaded.vocabulary) == (built.options, built.vocabulary)
    assert same_batch(loaded(ROWS), built(ROWS))
    loaded.save_pretrained(tmp_path / "again")
    old, new = (json.loads(path.read_text()) for path in (VERSION_1, *tmp_path.glob("again/*")))
    assert old.pop("options").items() <= new.pop("options").items()
    assert new == old | {"format_version": 2, "classes": ["MLMCollator"]}


@pytest.mark.parametrize("name", ["bert", "roberta", "esm"])
def test_a_loaded_collator_gives_the_same_fixed_masks(tmp_path, name):
    tokenizer = load_tokenizer(name, padding_side="left")
    collator = MLMCollator(
        tokenizer, unit="token" if name == "esm" else "word", mlm_probability=0.4
    )
    collator.save_pretrained(tmp_path / "new" / "folder")
    loaded = MLMCollator.from_pretrained(tmp_path / "new", subfolder="folder")
    rows = tokenizer(["MKTAYIAKQR unbelievably broken kettles", "MKV"])
    assert same_batch(loaded.fixed(3)(rows), collator.fixed(3)(rows))


def test_arguments_override_what_was_saved(tmp_path):
    toy_collator(unit="word", mlm_probability=0.3).save_pretrained(tmp_path)
    loaded = MLMCollator.from_pretrained(tmp_path, strategy="labml", whole_word_mask=False)
    assert loaded.options == toy_collator(mlm_probability=0.3, strategy="labml").options
    assert (
        MLMCollator.from_pretrained(tmp_path, tokenizer=toy_tokenizer()).tokenizer
        is toy_tokenizer()
    )


def test_a_callback_does_not_make_the_saved_collator_fixed(tmp_path):
    MaskingCallback(toy_collator()).collator.save_pretrained(tmp_path)
    loaded = MLMCollator.from_pretrained(tmp_path)
    assert not same_batch(loaded(ROWS), loaded(ROWS))


def test_the_seed_of_a_per_epoch_copy_is_saved(tmp_path):
    (original := toy_collator().per_epoch(5)).save_pretrained(tmp_path)
    assert same_batch(MLMCollator.from_pretrained(tmp_path).per_epoch()(ROWS), original(ROWS))


def test_so_is_a_seed_that_is_set_on_it_later(tmp_path):
    changed = toy_collator().per_epoch(5)
    changed.seed = 6
    changed.save_pretrained(tmp_path)
    assert same_batch(changed(ROWS), toy_collator().per_epoch(6)(ROWS))
    assert same_batch(changed(ROWS), MLMCollator.from_pretrained(tmp_path).per_epoch()(ROWS))


def test_only_an_earlier_collators_tokenizer_is_replaced(tmp_path):
    other = MLMCollator(toy_tokenizer(-30))
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    with pytest.raises(ValueError, match="another tokenizer"):
        other.save_pretrained(tmp_path / "tokenizer")
    MLMCollator(toy_tokenizer()).save_pretrained(tmp_path / "collator")
    other.save_pretrained(tmp_path / "collator")
    assert MLMCollator.from_pretrained(tmp_path / "collator").vocabulary == other.vocabulary


@pytest.fixture
def model_folder(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    toy_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text("My model")
    (tmp_path / "pyproject.toml").write_text("# mine")
    return tmp_path


def test_saving_beside_a_model_adds_one_file(model_folder):
    before = contents(model_folder)
    MLMCollator(toy_tokenizer()).save_pretrained(model_folder)
    after = contents(model_folder)
    assert after.pop("mlm_collator.json")
    assert after == before


@pytest.mark.parametrize(
    ("shift", "include_code", "message"),
    [(-30, False, "another tokenizer"), (0, True, "pyproject.toml")],
)
def test_a_save_that_would_replace_a_models_file_changes_nothing(
    model_folder, shift, include_code, message
):
    before = contents(model_folder)
    with pytest.raises(ValueError, match=message):
        MLMCollator(toy_tokenizer(shift)).save_pretrained(model_folder, include_code=include_code)
    assert contents(model_folder) == before


def test_loading_runs_no_code_from_the_folder(tmp_path):
    MLMCollator(toy_tokenizer()).save_pretrained(tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Mine: pass")
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": ["custom.Mine", "custom.Mine"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert MLMCollator.from_pretrained(tmp_path).vocabulary.size == len(toy_tokenizer())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"fixed_seed": 6\n}', '"fixed', "damaged: it is not valid JSON"),
        ('"format_version": 1', '"format_version": 3', "format version 3.*Upgrade"),
        ('"format_version": 1,', "", "format_version must be an integer"),
        ('"span_p"', '"span_q"', "unknown key 'span_q'"),
        ('"padding_side"', '"side"', "unknown key 'side'"),
        ('"vocab_size": 100, ', "", "'vocab_size' is missing"),
        ('"mlm_probability": 0.3', '"mlm_probability": "lots"', "mlm_probability must be a number"),
    ],
)
def test_a_bad_file_gets_an_error_that_names_it(tmp_path, old, new, message):
    (tmp_path / "mlm_collator.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"mlm_collator.json.*{message}"):
        MLMCollator.from_pretrained(tmp_path)


def test_missing_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no mlm_collator\.json"):
        MLMCollator.from_pretrained(tmp_path)
    MLMCollator(toy_tokenizer()).save_pretrained(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(FileNotFoundError, match="lacks the collator's tokenizer"):
        MLMCollator.from_pretrained(tmp_path)
