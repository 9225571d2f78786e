"""Pseudo-log-likelihood, against a plain loop and against published figures."""

import math

import numpy as np
import pytest
import torch
from support import HUB_NAMES, load_tokenizer, rows_through, tiny_model, weights
from transformers import AutoModelForMaskedLM, GPT2Config, GPT2LMHeadModel

from mlm_collator import score

TEXTS = ["The souvenir was unaffordable.", "Yes", "A kettle, a guanaco and a kettle.", "No"]


def model_for(tokenizer, family="bert", **settings):
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    return tiny_model(family, **ids, initializer_range=0.5, **settings)


@torch.no_grad()
def plain(model, tokenizer, text, within_word=False):
    row = tokenizer(text)
    ids, values = torch.tensor(row["input_ids"]), []
    for at in range(1, len(ids) - 1):
        words = row.word_ids() if within_word else range(len(ids))
        hidden = ids.clone()
        hidden[[i for i in range(at, len(ids)) if words[i] == words[at]]] = tokenizer.mask_token_id
        values.append(model.eval()(hidden[None]).logits[0, at].log_softmax(-1)[ids[at]].item())
    return values


@pytest.mark.parametrize("within_word", [False, True])
@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("bert", "bert"),
        ("bert", "distilbert"),
        ("bert", "convbert"),
        ("bert", "deberta-v2"),
        ("roberta", "roberta"),
        ("modernbert", "modernbert"),
    ],
)
@pytest.mark.slow
def test_each_token_scores_as_in_a_plain_loop(name, family, within_word):
    tokenizer = load_tokenizer(name)
    model = model_for(tokenizer, family, dropout=0.5)
    scores = score(model, tokenizer, TEXTS, within_word=within_word, batch_tokens=40)
    expected = [plain(model, tokenizer, text, within_word) for text in TEXTS]
    for ours, theirs in zip(scores.token_log_likelihoods, expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)
    total = sum(map(sum, expected))
    assert scores.log_likelihoods.sum() == pytest.approx(total, rel=1e-4)
    assert math.log(scores.pseudo_perplexity) == pytest.approx(
        -total / sum(map(len, expected)), 1e-4
    )
    assert math.log(scores.pseudo_perplexity_per_word) == pytest.approx(-total / 13, 1e-4)


def test_an_adapter_counts(bert):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model_for(bert), config)
    (values,) = score(model, bert, TEXTS[0]).token_log_likelihoods
    assert values == pytest.approx(plain(model, bert, TEXTS[0]), abs=1e-3)
    assert values != pytest.approx(plain(model_for(bert), bert, TEXTS[0]), abs=1e-2)


def test_batches_are_bounded_and_the_model_is_left_as_it_was(bert):
    model = model_for(bert).train()
    before, state = weights(model), torch.get_rng_state()
    score(model, bert, "warm up")
    assert model.training
    assert torch.get_rng_state().equal(state)
    layers = model.bert.encoder.layer[0].attention.self.query, model.cls.predictions.transform.dense
    with rows_through(*layers) as seen:
        scores = score(model, bert, ["one two three four five six"] * 50, batch_tokens=80)
    assert seen == [80, 10] * 30  # and the checks are not run again
    assert np.ptp(scores.log_likelihoods) < 1e-4
    assert weights(model).equal(before)
    assert model(torch.tensor([[5, 6]]), labels=torch.tensor([[5, 6]])).logits.shape[1] == 2


def test_a_long_text_is_scored_in_a_window_around_each_token(bert):
    model, words = model_for(bert, max_position_embeddings=9), [*"abcdefghijklmnopqrst"]
    (values,) = score(model, bert, " ".join(words)).token_log_likelihoods
    assert len(values) == 20
    for at, start in [(0, 0), (3, 0), (10, 7), (19, 13)]:
        window = plain(model, bert, " ".join(words[start : start + 7]))
        assert values[at] == pytest.approx(window[at - start], abs=1e-3)
    with pytest.raises(ValueError, match="max_length"):
        score(model, bert, "a", max_length=10)


def test_empty_texts_score_nothing_and_unknown_tokens_are_told(bert):
    model = model_for(bert)
    scores = score(model, bert, ["", "yes", "  "])
    assert scores.tokens == [[], ["yes"], []]
    assert scores.log_likelihoods.tolist() == [
        0,
        pytest.approx(plain(model, bert, "yes")[0], 1e-4),
        0,
    ]
    assert math.isnan(score(model, bert, []).pseudo_perplexity)
    with pytest.warns(UserWarning, match="1 token.s. are unknown"):
        score(model, bert, "yes \N{SNOWMAN}")


@pytest.mark.parametrize("name", ["bert", "t5", "esm"])
def test_a_text_with_no_known_token_has_no_score(name):
    tokenizer = load_tokenizer(name, **{"mask_token": "<extra_id_0>"} if name == "t5" else {})
    model = model_for(tokenizer, hidden_size=4)
    with pytest.warns(UserWarning, match="scores NaN"):
        scores = score(model, tokenizer, ["\N{LINEAR B SYLLABLE B008 A}", "A"])
    assert np.isnan(scores.log_likelihoods).tolist() == [True, False]
    alone = score(model, tokenizer, "A")
    assert scores.pseudo_perplexity == pytest.approx(alone.pseudo_perplexity, 1e-4)
    assert scores.pseudo_perplexity_per_word == pytest.approx(alone.pseudo_perplexity, 1e-4)


@pytest.mark.parametrize(
    ("name", "context", "text", "joined", "count"),
    [
        ("bert", "the kettle is broken", "so no tea", "the kettle is broken so no tea", 3),
        ("roberta", "It broke.", "No tea", "It broke. No tea", 2),
        ("roberta", "It broke. ", "No tea", "It broke. No tea", 2),
        ("roberta", "It broke.", " No tea", "It broke. No tea", 2),
        ("modernbert", "It broke.\n\n", "No tea", "It broke.\n\nNo tea", 2),
        ("esm", "MQIF", "VKT", "MQIFVKT", 3),
    ],
)
def test_only_the_tokens_after_a_context_count(name, context, text, joined, count):
    tokenizer = load_tokenizer(name)
    model = model_for(tokenizer)
    scores = score(model, tokenizer, [text, "", text], contexts=[context, context, ""])
    given, empty, alone = scores.token_log_likelihoods
    assert given == pytest.approx(plain(model, tokenizer, joined)[-count:], abs=1e-3)
    assert alone == pytest.approx(plain(model, tokenizer, text), abs=1e-3)
    assert (len(empty), scores.words) == (0, 2 * len(text.split()))


def test_what_cannot_be_scored_is_refused(bert):
    with pytest.raises(ValueError, match="number 1 is None"):
        score(model_for(bert), bert, ["a", None])
    with pytest.raises(ValueError, match="2 texts and 1 contexts"):
        score(model_for(bert), bert, ["a", "b"], contexts=["c"])
    with pytest.raises(ValueError, match="own tokenizer"):
        score(tiny_model(), bert, "a kettle")
    decoder = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
    with pytest.raises(ValueError, match="at its own position"):
        score(decoder, bert, "a kettle")


@pytest.fixture(scope="module")
def cased():
    tokenizer = load_tokenizer("bert-cased")
    return AutoModelForMaskedLM.from_pretrained(HUB_NAMES["bert-cased"]), tokenizer


@pytest.mark.slow
def test_the_published_figure(cased):
    scores = score(*cased, "Hello world!")
    assert scores.token_log_likelihoods[0] == pytest.approx([-6.127, -5.502, -0.782], abs=1e-3)
    assert scores.log_likelihoods == pytest.approx([-12.411], abs=1e-3)
