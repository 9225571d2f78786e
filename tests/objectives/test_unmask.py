"""`unmask`, beside a plain loop over the model."""

import io
import random
import string
from collections import Counter
from functools import cache

import pytest
import torch
from support import (
    HUB_NAMES,
    MASK,
    SEP,
    load_tokenizer,
    tiny_model,
    toy_tokenizer,
    training_arguments,
    weights,
)
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoModelForMaskedLM,
    BartConfig,
    BartForConditionalGeneration,
    PreTrainedTokenizerFast,
)

from mlm_collator import DiffusionCollator, MLMTrainer, fast_model, score, unmask
from mlm_collator.cli.main import main

LETTERS = string.ascii_lowercase
TEXTS = ["a _ c _ _ f", "_ b", "_ _ _ _ _ _ _ h i _ k l m n", "z y _ w", "q _ _ r"]
TEXTS = [text.replace("_", "[MASK]") for text in TEXTS]


@cache
def letters():
    special = {
        f"{name}_token": f"[{name.upper()}]" for name in ("pad", "mask", "cls", "sep", "unk")
    }
    ids = {token: number for number, token in enumerate([*special.values(), *LETTERS])}
    backend = Tokenizer(models.WordLevel(ids, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", 2))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def lively(family="bert", **settings):
    return tiny_model(family, initializer_range=0.5, **settings)


def saying(tokenizer, logits):
    """A model with these logits everywhere, and none for any other token."""
    model = tiny_model(vocab_size=len(tokenizer))
    head = model.get_output_embeddings()
    with torch.no_grad():
        head.weight.zero_(), head.bias.fill_(-100)
        head.bias[tokenizer.convert_tokens_to_ids([*logits])] = torch.tensor([*logits.values()])
    return model


@torch.no_grad()
def plain_loop(model, text, steps):
    ids = torch.tensor(letters()(text)["input_ids"])
    masks = int((ids == MASK).sum())
    for share in torch.arange(masks).tensor_split(steps or masks):
        chances, tokens = model.eval()(ids[None]).logits[0, :, 5:31].softmax(1).max(1)
        kept = chances.masked_fill(ids != MASK, -1).topk(len(share)).indices
        ids[kept] = tokens[kept] + 5
    return " ".join(letters().convert_ids_to_tokens(ids[1:-1].tolist()))


@pytest.mark.parametrize("steps", [None, 1, 3, 50])
@pytest.mark.parametrize(
    "family", ["bert", "roberta", "modernbert", "esm", "deberta-v2", "fnet", "convbert"]
)
def test_a_batch_gets_the_tokens_of_a_plain_loop_over_each_text(family, steps):
    model = lively(family, **{"embedding_size": 16} if family == "convbert" else {})
    expected = [plain_loop(model, text, steps) for text in TEXTS]
    assert unmask(model, letters(), TEXTS, steps=steps) == expected


@pytest.mark.parametrize("order", ["confidence", "random"])
def test_a_sample_depends_on_its_seed_and_text_alone(order):
    model, texts = lively(dropout=0.5), [*TEXTS, "a b"]
    before, state = weights(model).clone(), torch.get_rng_state()

    def sample(texts, seed=1, **options):
        return unmask(model, letters(), texts, temperature=1, seed=seed, order=order, **options)

    alone = [sample(text)[0] for text in texts]
    assert alone == sample(texts) == sample(texts[::-1], batch_tokens=30)[::-1] != sample(texts, 2)
    assert (model.training, "forward" in vars(model)) == (True, False)
    assert weights(model).equal(before)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_draws_follow_the_tempered_distribution_and_are_never_special(temperature):
    model = saying(letters(), {"a": 0.0, "b": 1.0, "z": 2.0, "[UNK]": 9.0, "[SEP]": 9.0})
    rng = random.Random(0)
    texts = ["[MASK] " * 100 + " ".join(rng.choices("cdefg", k=9)) for _ in range(200)]
    drawn = unmask(model, letters(), texts, steps=1, temperature=temperature)
    seen = Counter(token for text in drawn for token in text.split()[:100])
    expected = (torch.tensor([0, 1, 2]) / temperature).softmax(0).tolist()
    assert sum(seen[token] for token in "abz") == 20_000
    assert [seen[token] / 20_000 for token in "abz"] == pytest.approx(expected, abs=0.01)


def test_steps_share_the_masks_evenly_and_a_random_order_favours_none():
    model, steps = lively(), []
    texts = [f"{'[MASK] ' * 7}{a} {b}" for a in LETTERS for b in LETTERS]
    unmask(model, letters(), texts, steps=3, order="random", on_step=steps.append)
    assert [{text.count("[MASK]") for text in step} for step in steps] == [{4}, {2}, {0}]
    first = torch.tensor([[word != "[MASK]" for word in text.split()[:7]] for text in steps[0]])
    assert first.double().mean(0).tolist() == pytest.approx([3 / 7] * 7, abs=0.06)


def test_by_default_a_prompt_is_continued_only_to_the_length_that_was_trained(tmp_path):
    tokenizer = toy_tokenizer()
    tiny_model(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    DiffusionCollator(tokenizer, max_length=12).save_pretrained(tmp_path)
    model = AutoModelForMaskedLM.from_pretrained(tmp_path)
    model.cls.predictions.bias.data[tokenizer.sep_token_id] = -1e3  # so that it never stops early
    for options, masks in (({}, 12 - 4), ({"max_new_tokens": 20}, 20)):
        steps = []
        unmask(model, tokenizer, "the fox", on_step=steps.append, **options)
        assert len(steps) == masks


def test_logits_are_computed_only_at_the_masks(monkeypatch):
    model, rows, linear = lively(), [], torch.nn.functional.linear
    texts = [TEXTS[0], TEXTS[0].replace("a", "b")]
    unmask(model, letters(), texts)  # which checks the savings

    def counting(states, weight, bias=None):
        rows.extend([states.shape[:-1].numel()] * (len(weight) == model.config.vocab_size))
        return linear(states, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", counting)
    unmask(model, letters(), texts)
    unmask(model, letters(), texts, order="random")
    assert rows == [6, 4, 2, 2, 2, 2]


def test_only_the_room_at_a_texts_end_may_close():
    model = saying(letters(), {"[SEP]": 5.0, "x": 0.0})
    texts = ["a [MASK] [MASK] b", "a [MASK]", "a [MASK] [MASK] [MASK]", "a", ("[MASK] a", "b")]
    expected = ["a x x b", "a x", "a x", "a", ("x a", "b")]
    assert unmask(model, letters(), texts) == expected
    endless = saying(letters(), {"x": 0.0})
    assert unmask(endless, letters(), ["", ("a", "")], max_new_tokens=2) == ["x x", ("a", "x x")]
    assert unmask(endless, letters(), [("[MASK]", "")], max_new_tokens=1) == [("x", "x")]
    assert unmask(endless, letters(), "a", max_new_tokens=0) == ["a"]
    assert unmask(endless, letters(), "a " * 125) == ["a " * 125 + "x x x"]  # to the 130 positions


@pytest.mark.parametrize(
    ("name", "token", "text", "expected"),
    [
        (
            "bert",
            "tea",
            "Ünï 🫖  ([MASK]), I'd  say [MASK][MASK]!",
            "Ünï 🫖  (tea), I'd  say tea tea!",
        ),
        ("bert", "tea", "a [MASK]\n[MASK]\n\n\t[MASK] b", "a tea\ntea\n\n\ttea b"),
        ("roberta", "Ġtea", "def f():\n    <mask> x", "def f():\n    tea x"),
        ("roberta", "s", "Title\n\n<mask>", "Title\n\ns"),
        ("bert", "##s", "The Kettle [MASK] are", "The Kettles are"),
        ("bert", "的", "我[MASK]家", "我的家"),
        ("roberta", "Ġtea", "<mask> and\n\nmore <mask><mask>.", "tea and\n\nmore tea tea."),
        ("roberta", "s", "The kettle <mask> are", "The kettles are"),
        ("xlm-r", "▁tea", "No <mask> <mask> today", "No tea tea today"),
        ("esm", "K", "MA<mask><mask>T", "MAKKT"),
    ],
)
def test_only_the_masks_change_in_a_text(name, token, text, expected):
    tokenizer = load_tokenizer(name)
    assert unmask(saying(tokenizer, {token: 0.0}), tokenizer, text) == [expected]


def test_a_fast_model_and_an_adapter_give_the_same_texts():
    peft = pytest.importorskip("peft")
    expected = unmask(lively(), letters(), TEXTS)
    adapted = peft.get_peft_model(lively(), peft.LoraConfig(target_modules=["query"]))
    for model in (fast_model(lively()), fast_model(lively(), keep_logits=True), adapted):
        assert unmask(model, letters(), TEXTS) == expected


@pytest.mark.slow
@pytest.mark.parametrize("filled", [True, False])
def test_a_model_learns_where_to_stop_if_closing_tokens_fill_its_answers(filled, tmp_path):
    """The prompt names two letters, and the answer counts from one to the other."""
    spans = [LETTERS[at:end] for at in range(16) for end in range(at + 1, min(at + 8, 16) + 1)]
    pairs, room = [(f"{span[0]} {span[-1]}", " ".join(span)) for span in spans], 10

    def example(prompt, answer):
        row = letters()(prompt, answer + "[SEP]" * (room - len(answer.split())) * filled)
        return {**row, "labels": [-100] * 4 + row["input_ids"][4:]}

    model = tiny_model(hidden_size=64, intermediate_size=128, num_attention_heads=4)
    settings = {"max_steps": 900, "learning_rate": 2e-3, "warmup_steps": 30}
    arguments = training_arguments(tmp_path, per_device_train_batch_size=32, **settings)
    rows = [example(*pair) for pair in pairs] * 32
    MLMTrainer(model, arguments, DiffusionCollator(letters(), seed=0), rows).train()
    written = unmask(model, letters(), [(prompt, "") for prompt, _ in pairs], max_new_tokens=room)
    right = len({*written} & {*pairs})  # of 100
    assert right >= 95 if filled else right <= 25


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (("a", ""), {}, "in a list"),
        ({"text": ["a"]}, {}, "in a list"),
        ("a <mask>", {}, r"mask is \[MASK\], but a text has <mask>"),
        ([None], {}, "a string or a pair"),
        ([("a", "b", "c")], {}, "a string or a pair"),
        ("a " * 128 + "[MASK]", {}, "needs 131 tokens, and the model takes 130"),
        ("a " * 128, {}, "needs 131 tokens"),
        ("a", {"steps": 0}, "steps must be at least 1"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"order": "left"}, "order must be one of"),
    ],
)
def test_bad_input_is_refused(texts, options, cause):
    with pytest.raises(ValueError, match=cause):
        unmask(lively(), letters(), texts, **options)


@pytest.mark.parametrize("function", [unmask, score])
def test_a_model_with_a_decoder_is_refused(function):
    config = BartConfig(vocab_size=31, d_model=16, encoder_layers=1, decoder_layers=1)
    with pytest.raises(ValueError, match="does not predict a token at its own position"):
        function(BartForConditionalGeneration(config), letters(), "a [MASK]")


@pytest.mark.slow
def test_the_command_prints_a_line_for_each_text(capsys, monkeypatch):
    tokenizer, name = load_tokenizer("tiny-bert"), HUB_NAMES["tiny-bert"]
    model, texts = AutoModelForMaskedLM.from_pretrained(name), ["It is [MASK] [MASK].", "Tea is"]
    main(["unmask", name, *texts, "--temperature=1", "--seed=4", "--max_new_tokens=3"])
    expected = unmask(model, tokenizer, texts, temperature=1, seed=4, max_new_tokens=3)
    assert capsys.readouterr().out.splitlines() == expected
    monkeypatch.setattr("sys.stdin", io.StringIO("Why?\n\n"))
    main(["unmask", name, "-", "--pair", "--steps=2"])
    ((_, answer),) = unmask(model, tokenizer, [("Why?", "")], steps=2)
    assert capsys.readouterr().out == f"{answer}\n"
