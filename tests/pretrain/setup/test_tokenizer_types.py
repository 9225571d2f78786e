"""A new tokenizer respects every script, and has the units of what is not prose."""

import random
import unicodedata
from functools import cache

import pytest
from transformers import AutoTokenizer

from mlm_collator.corpus.tokenize import Encoder
from mlm_collator.pretrain.setup.tokenizer import make_portable, train, wrap

SCRIPTS = {
    "Latin": "Don't go (yet), well-known café: 3.14!",
    "Vietnamese": "Cái ấm nước lại bị hỏng.",
    "Greek": "Ο βραστήρας χάλασε πάλι.",
    "Cyrillic": "Чайник опять «сломался», кто-то знает?",
    "Armenian": "Թեյնիկը փչացե՞լ է։",
    "Hebrew": "הַקּוּמְקוּם שׁוּב בֵּית־סֵפֶר.",
    "Arabic": "الغَلَّايَةُ مُعَطَّلَةٌ، أليس كذلك؟",
    "Persian": "کتاب\u200cها را می\u200cخوانم.",
    "Devanagari": "किताब मेज़ पर रखी है।",
    "Bengali": "বইটি টেবিলে আছে।",
    "Tamil": "புத்தகம் மேசையில் உள்ளது.",
    "Sinhala": "ශ්\u200dරී ලංකාව",
    "Thai": "กาต้มน้ำเสียอีกแล้ว" * 7 + " ใช่ไหม",
    "Khmer": "សៀវភៅ\u200bនៅលើតុ។",
    "Tibetan": "བོད་སྐད་ཡིན།",
    "Ethiopic": "መጽሐፉ ጠረጴዛ ላይ ነው።",
    "Chinese": "水壶又坏了，我们明天喝咖啡。",
    "Japanese": "やかんが、また「故障」したコーヒー。",
    "Korean": "주전자가 또 고장 났다.",
    "emoji": "👩\u200d🔬 ❤\ufe0f",
}
TYPES = ["wordpiece", "bpe", "word", "whitespace", "character", "3mer", "smiles"]


@cache
def trained(kind, lowercase=False):
    return wrap(train(list(SCRIPTS.values()) * 3, kind, 3000, lowercase), 512)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("lowercase", [False, True])
def test_every_script_decodes_to_its_text_after_saving(kind, lowercase, tmp_path):
    trained(kind, lowercase).save_pretrained(tmp_path)
    make_portable(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    texts = list(SCRIPTS.values())
    rows = tokenizer(texts, add_special_tokens=False)["input_ids"]
    expected = [unicodedata.normalize("NFC", t.lower() if lowercase else t) for t in texts]
    assert tokenizer.batch_decode(rows) == expected
    assert Encoder(tokenizer)(texts)[0].tolist() == [token for row in rows for token in row]
    assert tokenizer("[MASK]")["input_ids"] == [2, tokenizer.mask_token_id, 3]


@pytest.mark.parametrize("kind", TYPES[:4])
@pytest.mark.parametrize("script", ["Devanagari", "Bengali", "Tamil", "Sinhala", "Persian"])
def test_marks_and_joiners_stay_in_their_word(kind, script):
    text = SCRIPTS[script].rstrip("।.")
    assert len(wrap(train([text] * 9, kind, 999), 64).tokenize(text)) == len(text.split())


@pytest.mark.parametrize("kind", TYPES[:5])
def test_case_folds_as_the_language_does(kind):
    texts = ["iki ışık işik οδος οδοσ"] * 9
    other, turkic = (wrap(train(texts, kind, 999, True, each), 64).encode for each in (False, True))
    assert other("İki I\u0307ki IŞIK ΟΔΟΣ") == other("iki iki işik οδος")
    assert turkic("İKİ IŞIK") == turkic("iki ışık") != turkic("iki işik")


@pytest.mark.parametrize(
    "text",
    ["Bar_None Pitch_60 Duration_1.0.8", "E11.9 I10 J45.909 Z79.4", "我们 明天 喝 咖啡"],
)
def test_white_space_alone_parts_events_codes_and_words(text):
    assert wrap(train([text], "whitespace", 99, False), 64).tokenize(text) == text.split()


def test_a_k_mer_needs_no_sighting_and_what_is_left_over_is_spelled():
    rng = random.Random(0)
    reads = ["".join(rng.choices("ACGT", k=60)) for _ in range(20)]
    tokenizer = wrap(train([*reads, "N"], "6mer", 8192, False), 64)
    assert tokenizer.tokenize("TTTTTTGGGGGGACNGTAAC") == ["TTTTTT", "GGGGGG", *"ACNGTAAC"]
    assert len(tokenizer) == 4**6 + len("ACGTN\n") + 5
    with pytest.raises(ValueError, match="larger --vocab_size"):
        train(reads, "6mer", 99, False)


def test_smiles_is_cut_into_atoms():
    atoms = ["Cl", "C", "[C@@H]", "(", "Br", ")", "c", "%10", "=", "S", "c", ".", "[Na+]"]
    tokenizer = wrap(train(["".join(atoms)], "smiles", 99, False), 64)
    assert tokenizer.tokenize("".join(atoms)) == atoms
    assert tokenizer.tokenize("[CH]") == [*"[CH]"]
