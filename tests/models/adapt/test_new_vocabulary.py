"""Moving a model to another tokenizer, and giving it more positions."""

import copy
from functools import cache

import pytest
import torch
from support import HUB_NAMES, corpus_lines, load_tokenizer, tiny_model, toy_text, weights
from tokenizers.models import WordPiece
from transformers import AutoModelForMaskedLM, BartConfig, BartForConditionalGeneration

from mlm_collator import MLMCollator, fast_model, replace_vocabulary
from mlm_collator.models.adapt.resizing import extend_positions
from mlm_collator.models.scratch.count_init import log_frequencies
from mlm_collator.pretrain.setup.tokenizer import wrap
from mlm_collator.pretrain.setup.tokenizer_types import train
from mlm_collator.vocabulary.matching import match

TEXTS = [*toy_text(200), "foxes, owls and frogs are running (كتاب)."]
ROLES = ["pad_token_id", "mask_token_id", "unk_token_id", "cls_token_id", "sep_token_id"]


@cache
def small(name, texts=tuple(TEXTS), size=330):
    """A real tokenizer's kind, with few tokens."""
    return load_tokenizer(name).train_new_from_iterator(texts, size, show_progress=False)


def of_words(*tokens):
    trained = train(["a"], "wordpiece", 10)
    tokens = [*map(trained.id_to_token, range(5)), *tokens]
    trained.model = WordPiece({token: at for at, token in enumerate(tokens)}, unk_token="[UNK]")
    return wrap(trained, 128)


def model_for(tokenizer, family="bert", **settings):
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    if family == "esm":
        ids |= {"mask_token_id": tokenizer.mask_token_id, "position_embedding_type": "absolute"}
    return tiny_model(family, initializer_range=0.3, **ids | settings).eval()


@pytest.mark.parametrize(
    ("name", "same"),
    [
        ("bert", {"the": "the", "##ing": "##ing", ",": ",", "中": "中", "[MASK]": "[MASK]"}),
        ("roberta", {"the": "Ġthe", "##ing": "ing", ",": ",", "[MASK]": "<mask>", "[CLS]": "<s>"}),
        ("t5", {"the": "▁the", "##ing": "ing", ",": ",", "[SEP]": "</s>", "[UNK]": "<unk>"}),
    ],
)
@pytest.mark.slow
def test_tokens_match_however_a_words_start_is_marked(name, same):
    old, new = (
        load_tokenizer(name),
        of_words("the", "##ing", ",", "中", "guanaco", "##ingly", "##sthe"),
    )
    shared, pieces = match(old, new)
    for token, other in same.items():
        assert shared[new.convert_tokens_to_ids(token)] == old.convert_tokens_to_ids(other)
    assert pieces[9] == old(" guanaco", add_special_tokens=False)["input_ids"]
    assert "".join(old.convert_ids_to_tokens(pieces[11])).replace("#", "") == "sthe"
    back, _ = match(new, old)
    for token, other in same.items():
        assert back[old.convert_tokens_to_ids(other)] == new.convert_tokens_to_ids(token)


@pytest.mark.parametrize(
    ("family", "old", "new", "settings"),
    [
        ("bert", "bert", "roberta", {}),
        ("bert", "bert", "bert", {"tie_word_embeddings": False}),
        ("roberta", "roberta", "bert", {}),
        ("xlm-roberta", "xlm-r", "xlm-r", {}),
        ("modernbert", "roberta", "xlm-r", {}),
        ("esm", "bert", "roberta", {}),
        ("distilbert", "roberta", "bert", {}),
        ("albert", "bert", "xlm-r", {}),
    ],
)
@pytest.mark.slow
def test_shared_tokens_give_the_states_that_they_gave(family, old, new, settings, tmp_path):
    old, new = small(old), small(new, (*toy_text(50), "wolves and bears ran"), 340)
    model = fast_model(model_for(old, family, **settings))
    before = weights(model)
    replace_vocabulary(model, old, new, TEXTS).save_pretrained(tmp_path)
    assert weights(model).equal(before)
    moved, (shared, _) = AutoModelForMaskedLM.from_pretrained(tmp_path), match(old, new)
    assert (moved.config.vocab_size, moved.config.pad_token_id) == (len(new), new.pad_token_id)
    assert all(shared[getattr(new, role)] == getattr(old, role) for role in ROLES)
    output = moved.get_output_embeddings().weight
    assert (output is moved.get_input_embeddings().weight) == (not settings)
    assert output[list(shared)].equal(model.get_output_embeddings().weight[[*shared.values()]])

    row = [each for each in [*shared] * 9 if each != new.pad_token_id][:127]
    row.append(new.pad_token_id)
    mask = torch.tensor([[1] * 127 + [0]])
    then = model.base_model(torch.tensor([[shared[each] for each in row]]), mask)[0]
    live = replace_vocabulary(model, old, new, TEXTS)
    for each in (moved, live):
        torch.testing.assert_close(each.base_model(torch.tensor([row]), mask)[0], then)
    assert weights(live).equal(weights(moved))


def test_a_new_word_starts_near_the_word_whose_company_it_keeps():
    words = sorted({word for line in toy_text() for word in line.strip(".").split()})
    old, new = of_words(".", *words), of_words("renard", ".", *words)
    model = model_for(old, hidden_size=64)
    texts = [t.replace("fox", "renard") if n % 2 else t for n, t in enumerate(toy_text(400))]
    rows = replace_vocabulary(model, old, new, texts).get_input_embeddings().weight
    nearest = torch.cosine_similarity(rows[5], rows).topk(2).indices.tolist()
    assert new.convert_ids_to_tokens(nearest) == ["renard", "fox"]


@pytest.mark.slow
def test_a_moved_model_beats_the_frequencies_before_any_training():
    old, lines = load_tokenizer("tiny-bert"), corpus_lines("en_train.txt", 1500)
    new = small("roberta", tuple(map(str.lower, lines)), 4000)
    model = AutoModelForMaskedLM.from_pretrained(HUB_NAMES["tiny-bert"])
    moved = replace_vocabulary(model, old, new, map(str.lower, lines))
    collator = MLMCollator(new, max_length=64, mask_replace_prob=1, random_replace_prob=0).fixed()
    batch = collator(new([*map(str.lower, corpus_lines("en_valid.txt", 60))])["input_ids"])
    ids = [each for row in new([*map(str.lower, lines)])["input_ids"] for each in row]
    guess = log_frequencies(torch.tensor(ids).bincount(minlength=len(new)).numpy(), collator)
    assert moved(**batch).loss < -guess[batch["labels"][batch["labels"] >= 0]].mean() - 1


def test_what_cannot_be_moved_is_refused():
    old, new = small("roberta"), small("bert")
    model, maskless = model_for(old, "roberta"), copy.deepcopy(new)
    maskless.mask_token = None
    for arguments, cause in [
        ((model, old, new, "one text"), "list of strings"),
        ((model, old, new, ["a", None]), "one is None"),
        ((model, old, new, ["", " "]), "no tokens"),
        ((model, load_tokenizer("bert"), new, TEXTS), "the model's own"),
        ((model, old, maskless, TEXTS), "needs a mask_token"),
        ((model_for(old, "mpnet"), old, new, TEXTS), "needs the padding id 1"),
    ]:
        with pytest.raises(ValueError, match=cause):
            replace_vocabulary(*arguments)


def bart():
    sizes = {
        f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "ffn_dim")
    }
    config = BartConfig(vocab_size=100, d_model=16, max_position_embeddings=130, **sizes)
    return BartForConditionalGeneration(config)


BUCKETS = {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["c2p", "p2c"]}


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "distilbert", "albert", "esm", "modernbert", "deberta-v2", "bart"]
)
@torch.no_grad()
def test_with_more_positions_short_rows_give_exactly_the_old_outputs(family, tmp_path):
    settings = {"initializer_range": 0.3} | (BUCKETS if "deberta" in family else {})
    model = (bart() if family == "bart" else tiny_model(family, **settings)).eval()
    ids = torch.randint(4, 100, (1, 300), generator=torch.Generator().manual_seed(0))
    before = model(ids[:, :128]).logits
    extend_positions(model, 300)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert model(ids[:, :128]).logits.equal(before)
    torch.testing.assert_close(loaded(ids[:, :128]).logits, before)
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)


def test_new_positions_are_shifted_copies_of_the_old():
    extend_positions(model := tiny_model("roberta"), 300)  # whose positions count from 1
    table = model.roberta.embeddings.position_embeddings.weight[1:]
    for number, shifted in enumerate(table.split(129)):
        shift = (table[number] - table[0]) * 2 / 3
        torch.testing.assert_close(shifted, table[: len(shifted)] + shift)


def test_a_table_of_sines_is_not_repeated():
    with pytest.raises(ValueError, match="not learned"):
        extend_positions(tiny_model("roformer"), 300)
