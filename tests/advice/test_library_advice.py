"""Each error of the library that names a remedy: cause it, follow the remedy, and succeed."""

import copy
import json
import shutil

import datasets
import numpy as np
import pytest
import torch
import transformers
from support import (
    PAD,
    tiny_model,
    toy_collator,
    toy_rows,
    toy_spans,
    toy_text,
    toy_tokenizer,
    toy_trainer,
    training_arguments,
    write_lines,
)
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from transformers import BertForPreTraining, BertTokenizerFast, PreTrainedTokenizerFast, Trainer

import mlm_collator as mlm
from mlm_collator import DiffusionCollator, MLMCollator, MLMTrainer, fast_model, pack_dataset

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = datasets.Dataset.from_list(toy_rows(8, 5, 12))
PACKED = pack_dataset(ROWS, 32)
TEXTS = toy_text(12)
ONE_STEP = {"max_steps": 1}


def refused(words):
    return pytest.raises((ValueError, TypeError, OSError, AttributeError, LookupError), match=words)


def assert_masks(batch):
    assert (np.asarray(batch["labels"]) > PAD).any()


def assert_trains(trainer):
    assert 0 < trainer.train().training_loss < 1000


def stock_trainer(folder, model, collator, rows=ROWS, callbacks=None, **settings):
    args = training_arguments(folder, **ONE_STEP | settings)
    return Trainer(model, args, collator, rows, callbacks=callbacks)


def bare_tokenizer(*special, **declared):
    """As `PreTrainedTokenizerFast(tokenizer_file=...)` gives it: no token is declared."""
    tokens = [*special, "[UNK]", *"abcdefgh"]
    backend = Tokenizer(models.WordLevel({t: at for at, t in enumerate(tokens)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, **declared)


def code_in(error, start):
    """The line of Python that a message ends a sentence with."""
    return start + str(error.value).partition(start)[2].partition(". ")[0].removesuffix(".")


# Tokenizers and models that do not fit


@pytest.mark.parametrize("special", [("[PAD]", "[MASK]"), ("<pad>", "<mask>"), ()])
def test_a_tokenizer_with_no_declared_mask_or_padding(special):
    tokenizer, model = bare_tokenizer(*special), tiny_model(vocab_size=9 + len(special))
    rows = [tokenizer("a b c"), tokenizer("d e f g h")]
    for role in ("mask", "padding"):
        with refused(f"no {role} token") as error:
            MLMCollator(tokenizer)(rows)
        for line in code_in(error, "tokenizer.").split(", and then "):
            exec(line, {"tokenizer": tokenizer, "model": model})
    assert model(**MLMCollator(tokenizer)(rows)).loss.isfinite()


def test_a_causal_tokenizer():
    tokenizer = bare_tokenizer("</s>", eos_token="</s>")
    with refused("pass mlm=False"):
        MLMCollator(tokenizer)
    with refused("pad_token = tokenizer.eos_token"):
        MLMCollator(tokenizer, mlm=False)([[2, 3], [4]])
    tokenizer.pad_token = tokenizer.eos_token
    with refused("Use -100"):
        MLMCollator(tokenizer, mlm=False, label_pad="pad")
    assert_masks(MLMCollator(tokenizer, mlm=False)([[2, 3], [4]]))


def test_a_tokenizer_of_special_tokens_only(tmp_path):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    with refused("only special tokens.*from_pretrained"):
        MLMCollator(BertTokenizerFast(vocab_file=str(write_lines(tmp_path / "other.txt", special))))
    write_lines(tmp_path / "vocab.txt", [*special, "tea", "time"])
    tokenizer = BertTokenizerFast.from_pretrained(tmp_path)
    assert_masks(MLMCollator(tokenizer)([tokenizer("tea time")]))


@pytest.mark.parametrize("kind", [MLMCollator, transformers.DataCollatorForLanguageModeling])
@pytest.mark.parametrize("is_special", [False, True])
def test_added_tokens_with_no_embedding(tmp_path, kind, is_special):
    tokenizer = copy.deepcopy(toy_tokenizer())
    model = tiny_model(vocab_size=len(tokenizer))
    tokenizer.add_tokens(["guanaco"], special_tokens=is_special)
    rows = [dict(tokenizer(f"{text} guanaco")) for text in TEXTS]
    with refused(r"resize_token_embeddings\(len\(tokenizer\)\)"):
        toy_trainer(tmp_path, model, kind(tokenizer), rows, **ONE_STEP).train()
    with refused("resize_token_embeddings"):
        mlm.score(model, tokenizer, ["a guanaco"], progress=False)
    model.resize_token_embeddings(len(tokenizer))
    assert_trains(toy_trainer(tmp_path, model, kind(tokenizer), rows, **ONE_STEP))
    assert mlm.score(model, tokenizer, ["a guanaco"], progress=False).pseudo_perplexity > 1


@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.parametrize("cause", ["rate", "labels", "special tokens"])
def test_rows_that_never_have_a_target(tmp_path, cause, as_stream):
    rows = {
        "rate": ROWS,
        "labels": ROWS.map(lambda row: {"labels": [-100] * len(row["input_ids"])}),
        "special tokens": datasets.Dataset.from_dict({"input_ids": [[2, 3]] * 8}),
    }[cause]
    collator = toy_collator(mlm_probability=0 if cause == "rate" else 0.15)
    rows = rows.to_iterable_dataset() if as_stream else rows
    trainer = toy_trainer(tmp_path, None, collator, rows, **ONE_STEP)
    with refused("None of 8 training rows has a target"):
        trainer.train()
    assert trainer.state.global_step == 0
    with refused("evaluation rows have no target"):
        trainer.evaluate()
    assert_trains(toy_trainer(tmp_path, rows=ROWS, **ONE_STEP))


# The collator


@pytest.mark.parametrize(
    ("options", "words", "remedies"),
    [
        ({"mask_replace_prob": 0.95}, "Lower one", [{"random_replace_prob": 0.05}]),
        ({"label_pad": 9}, "Use -100", [{"label_pad": -100}]),
        (
            {"random_tokens": [2, 9]},
            "Leave it out",
            [{"random_tokens": [9]}, {"strategy": "labml"}],
        ),
        ({"whole_word_mask": True, "unit": "span"}, "Drop it", [{"unit": "token"}]),
        ({"packed": True}, "needs the position_ids", [{"packed": None}]),
        ({"no_mask_tokens": ["the"]}, "convert_tokens_to_ids", [{"no_mask_tokens": [9]}]),
    ],
)
def test_options_that_do_not_go_together(options, words, remedies):
    rows = [toy_tokenizer()(text) for text in TEXTS]
    with refused(words):
        MLMCollator(toy_tokenizer(), **options)(rows)
    for remedy in remedies:
        assert_masks(MLMCollator(toy_tokenizer(), **options | remedy)(rows))


def test_examples_that_are_not_tokenized():
    tokenizer, texts = toy_tokenizer(), datasets.Dataset.from_dict({"text": TEXTS})
    with refused("Tokenize them first") as error:
        MLMCollator(tokenizer)(texts[:])
    rows = eval(code_in(error, "dataset.map"), {"dataset": texts, "tokenizer": tokenizer})
    assert_masks(MLMCollator(tokenizer)(rows[:]))


@pytest.mark.parametrize(
    ("rows", "words", "mended"),
    [
        ([{"input_ids": []}], "Filter out empty rows", [{"input_ids": [5]}]),
        (
            [{"input_ids": [5], "ends": [1, 2]}, {"input_ids": [5], "ends": [1, 2, 3]}],
            "Remove it",
            [{"input_ids": [5]}] * 2,
        ),
    ],
)
def test_rows_that_cannot_be_batched(rows, words, mended):
    with refused(words):
        toy_collator()(rows)
    assert_masks(toy_collator()(mended))


def test_a_row_beyond_the_limit():
    rows = datasets.Dataset.from_dict({"input_ids": [np.full(2**20 + 1, 9)]})
    with refused("Set max_length .* or split it with pack_dataset"):
        toy_collator()(rows[:])
    assert_masks(toy_collator(max_length=64)(rows[:]))
    with refused("Pass tokenizer="):
        pack_dataset(rows, 2**19)
    assert_masks(toy_collator()(pack_dataset(rows, 2**19, toy_tokenizer())[:1]))


def test_what_is_no_tokenizer_or_the_wrong_one(tmp_path):
    toy_tokenizer().save_pretrained(tmp_path)
    with refused("AutoTokenizer.from_pretrained, or do without"):
        MLMCollator(str(tmp_path))
    rows = [toy_tokenizer()(text) for text in TEXTS]
    with refused("the tokenizer that made the data"):
        toy_collator(8)(rows)
    assert_masks(MLMCollator(transformers.AutoTokenizer.from_pretrained(tmp_path))(rows))


def test_options_are_set_on_the_collator():
    collator = toy_collator()
    with refused("Set mlm_probability on the collator"):
        collator.options.mlm_probability = 1
    collator.mlm_probability = 1
    assert (collator([[5, 6, 7]])["labels"] != -100).all()


def test_labmls_shares_with_exact_counts():
    ids = {"padding_token": 0, "mask_token": 1, "no_mask_tokens": [], "n_tokens": 50}
    with refused("Lower one"):
        mlm.MLM(**ids, randomize_prob=0.6, no_change_prob=0.6, strategy="exact")
    masker = mlm.MLM(**ids, randomize_prob=0.4, no_change_prob=0.6, strategy="exact")
    assert_masks({"labels": masker(torch.full((20, 2), 9))[1].numpy()})


@pytest.mark.parametrize(
    ("options", "words", "remedies"),
    [
        ({"denoisers": "ul2", "mlm_probability": 0.3}, "Drop it", [{"mlm_probability": 0.15}]),
        ({"denoisers": [{"spans": "poisson"}]}, "infilling=True", [{"infilling": True}]),
        (
            {"sentinel_ids": None},
            "no sentinels",
            [{"infilling": True}, {"sentinel_ids": [199, 198]}],
        ),
        ({"closing_token_id": None}, "Set closing_token_id", [{"closing_token_id": 3}]),
        ({"sentinel_ids": [0, 199, 198]}, "Drop it", [{"sentinel_ids": [199, 198]}]),
        (
            {"sentinel_ids": [199], "mlm_probability": 0.5, "mean_span_length": 1},
            "lower rate or a larger mean_span_length",
            [{"mlm_probability": 0.05}, {"mean_span_length": 9}],
        ),
    ],
)
def test_span_corruptions_options(options, words, remedies):
    with refused(words):
        toy_spans(**options)(ROWS[:])
    for remedy in remedies:
        assert_masks(toy_spans(**options | remedy)(ROWS[:]))


def test_diffusion_with_mask_weights():
    collator = toy_collator(cls=DiffusionCollator)
    with refused("Remove the column"):
        collator([{"input_ids": [5, 6], "mask_weights": [1.0, 2.0]}])
    assert_masks(collator([{"input_ids": [5, 6]}]))


# Training


def test_a_schedule_outside_mlm_trainer(tmp_path):
    collator = toy_collator(rate_schedule={0: 0.3, 1: 0.1})
    with refused("Only MLMTrainer follows rate_schedule, with"):
        collator(ROWS[:])
    with refused("Only MLMTrainer follows rate_schedule. Use it"):
        callbacks = [mlm.MaskingCallback(twin := copy.copy(collator))]
        stock_trainer(tmp_path, tiny_model(), twin, callbacks=callbacks).train()
    assert_masks(collator.fixed()(ROWS[:]))
    assert_trains(toy_trainer(tmp_path, None, collator, ROWS, **ONE_STEP))


def test_a_callback_with_another_collator(tmp_path):
    callbacks = [mlm.MaskingCallback(collator := toy_collator())]
    with refused("Pass the same object to both"):
        stock_trainer(tmp_path, tiny_model(), toy_collator(), callbacks=callbacks).train()
    assert_trains(stock_trainer(tmp_path, tiny_model(), collator, callbacks=callbacks))


def test_packed_rows_and_a_plain_model(tmp_path):
    with refused("Use fast_model.model. or MLMTrainer|unexpected keyword"):
        stock_trainer(tmp_path, tiny_model(), toy_collator(), PACKED).train()
    assert_trains(stock_trainer(tmp_path, fast_model(tiny_model()), toy_collator(), PACKED))
    assert_trains(toy_trainer(tmp_path, rows=PACKED, **ONE_STEP))
    own_positions = PACKED.remove_columns("packed")
    model = tiny_model(
        "modernbert"
    )  # in transformers 4, BERT takes no column that it does not name
    assert_trains(stock_trainer(tmp_path, model, toy_collator(packed=False), own_positions))
    with refused("Drop packed=False"):
        toy_collator(packed=False)(PACKED[:])


def test_packed_rows_and_a_model_that_cannot_take_them(tmp_path):
    with refused("Use the dataset without packing"):
        toy_trainer(tmp_path, tiny_model("deberta-v2"), rows=PACKED, **ONE_STEP).train()
    assert_trains(toy_trainer(tmp_path, tiny_model("deberta-v2"), rows=ROWS, **ONE_STEP))


def test_packed_rows_without_their_positions():
    batch, model = toy_collator()(PACKED[:]), fast_model(tiny_model())
    with refused("needs their position_ids"):
        model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"])
    assert model(**batch).loss > 0


@pytest.mark.parametrize(
    ("is_fast", "settings", "words"),
    [
        (False, {}, "MLMTrainer's own compute_loss|unexpected keyword"),
        (True, {"label_smoothing_factor": 0.1}, "set label_smoothing_factor=0|unexpected keyword"),
        (True, {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}, "MLMTrainer"),
    ],
)
def test_diffusion_in_a_stock_trainer(tmp_path, is_fast, settings, words):
    collator, model = toy_collator(cls=DiffusionCollator), tiny_model()
    with refused(words):
        stock_trainer(
            tmp_path, fast_model(model) if is_fast else model, collator, **settings
        ).train()
    assert_trains(toy_trainer(tmp_path, None, collator, ROWS, **ONE_STEP | settings))
    assert_trains(stock_trainer(tmp_path, fast_model(tiny_model()), collator))


class Penalised(transformers.BertForMaskedLM):
    def forward(self, input_ids, attention_mask, labels):
        outputs = super().forward(input_ids, attention_mask, labels=labels)
        return {"loss": outputs.loss + 1, "logits": outputs.logits}


class Weighing(transformers.BertForMaskedLM):
    def forward(self, input_ids, attention_mask, labels, loss_weights=None):
        logits = super().forward(input_ids, attention_mask).logits
        weights = labels != -100 if loss_weights is None else loss_weights
        losses = cross_entropy(logits.mT, labels, reduction="none")
        return {"loss": (losses * weights).sum() / weights.sum() + 1, "logits": logits}


def test_a_loss_that_is_more_than_the_cross_entropy(tmp_path):
    config, diffusion = tiny_model().config, toy_collator(cls=DiffusionCollator)
    with refused("Set label_smoothing_factor=0"):
        toy_trainer(tmp_path, Penalised(config), label_smoothing_factor=0.1).train()
    assert_trains(toy_trainer(tmp_path, Penalised(config), **ONE_STEP))
    with refused("Give its forward a loss_weights argument"):
        toy_trainer(tmp_path, Penalised(config), diffusion).train()
    assert_trains(toy_trainer(tmp_path, Weighing(config), diffusion, **ONE_STEP))


def test_a_loss_function_with_diffusion(tmp_path):
    class Overriding(MLMTrainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            labels, weights = inputs.pop("labels"), inputs.pop("loss_weights")
            losses = cross_entropy(model(**inputs).logits.mT, labels, reduction="none")
            return (losses * weights).sum() / num_items_in_batch

    collator, extra = toy_collator(cls=DiffusionCollator), {"compute_loss_func": cross_entropy}
    with refused("Override compute_loss"):
        toy_trainer(tmp_path, None, collator, ROWS, extra).train()
    assert_trains(
        Overriding(tiny_model(), training_arguments(tmp_path, **ONE_STEP), collator, ROWS)
    )


def test_logits_that_a_fast_model_does_not_return():
    batch, model = toy_collator()(ROWS[:]), fast_model(tiny_model())
    with refused("keep_logits=True"):
        model(**batch)["logits"]
    assert fast_model(model, keep_logits=True)(**batch)["logits"].ndim == 3


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: transformers.ElectraForPreTraining(tiny_model("electra").config),
            "masked-LM class",
        ),
        (lambda: tiny_model().bert, "masked-LM class"),
        (lambda: BertForPreTraining(tiny_model().config), "Add that column"),
    ],
)
def test_a_model_of_another_class(tmp_path, make, words):
    with refused(words):
        toy_trainer(tmp_path, model := make()).train()
    masked_lm = transformers.AutoModelForMaskedLM.from_config(model.config)
    assert_trains(toy_trainer(tmp_path, masked_lm, **ONE_STEP))
    if words == "Add that column":
        pairs = ROWS.add_column("next_sentence_label", [0, 1] * 4)
        assert_trains(toy_trainer(tmp_path, model, rows=pairs, **ONE_STEP))


@pytest.mark.parametrize(
    ("collator", "words"),
    [
        (transformers.default_data_collator, "Pass data_collator=MLMCollator"),
        (toy_collator(return_tensors="np"), 'Set return_tensors="pt"'),
        (toy_collator(mlm=False), "Train a causal model with Trainer"),
    ],
)
def test_a_collator_that_mlm_trainer_cannot_use(tmp_path, collator, words):
    rows = toy_rows(8, 5, 5)
    with refused(words):
        toy_trainer(tmp_path, None, collator, rows).train()
    assert_trains(toy_trainer(tmp_path, None, toy_collator(), rows, **ONE_STEP))


def saving_trainer(folder, model=None):
    return toy_trainer(folder, model, max_steps=4, save_strategy="steps", save_steps=2)


@pytest.mark.parametrize(
    "harm",
    [
        lambda folder: (folder / "trainer_state.json").unlink(),
        lambda folder: (folder / "optimizer.pt").unlink(),
        lambda folder: (folder / "optimizer.pt").write_bytes(b"PK"),
        lambda folder: (folder / "model.safetensors").write_bytes(b""),
        lambda folder: (folder / "trainer_state.json").write_text("{"),
    ],
)
def test_a_half_written_last_checkpoint_gives_way_to_the_one_before(tmp_path, harm):
    whole = saving_trainer(tmp_path)
    whole.train()
    harm(tmp_path / "checkpoint-4")
    resumed = saving_trainer(tmp_path)
    with pytest.warns(UserWarning, match="checkpoint-4 is incomplete. Using .*checkpoint-2"):
        resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_checkpoints_that_cannot_be_resumed(tmp_path):
    with refused("start afresh without resume_from_checkpoint"):
        saving_trainer(tmp_path).train(resume_from_checkpoint=True)
    assert_trains(saving_trainer(tmp_path))
    shutil.rmtree(tmp_path / "checkpoint-4")
    with refused("Build the model as it was"):
        saving_trainer(tmp_path, tiny_model(num_hidden_layers=3)).train(True)
    assert saving_trainer(tmp_path).train(True).global_step == 4


# The tools, and saving


def test_starting_from_counts():
    collator, splits = toy_collator(), datasets.DatasetDict(train=ROWS)
    with refused("one split of a DatasetDict"):
        mlm.start_from_counts(tiny_model(), collator, splits)
    with refused("masked-LM class|Call it before wrapping"):
        mlm.start_from_counts(tiny_model().bert, collator, ROWS)
    with refused("Call it before wrapping"):
        mlm.start_from_counts(torch.nn.Sequential(tiny_model()), collator, ROWS)
    assert mlm.start_from_counts(tiny_model(), collator, splits["train"]) is not None


def test_another_optimizers_state():
    model = tiny_model()
    with refused("Load it into one of its kind"):
        mlm.muon_optimizer(model).load_state_dict(
            torch.optim.AdamW(model.parameters()).state_dict()
        )
    (optimizer := mlm.muon_optimizer(model)).load_state_dict(
        mlm.muon_optimizer(model, 1).state_dict()
    )
    assert optimizer.param_groups[0]["lr"] == 1


def test_explaining_and_auditing_without_a_tokenizer():
    with refused("as a list of ids"):
        mlm.explain(toy_collator(), "the red fox")
    assert "5" in str(mlm.explain(toy_collator(), [5, 6, 7]))
    with refused("Tokenize them, or pass texts together with tokenizer="):
        mlm.audit(toy_collator(), TEXTS)
    assert "%" in str(mlm.audit(toy_collator(), TEXTS, tokenizer=toy_tokenizer()))


def test_comparing_on_rows_that_are_too_long():
    models, rows = {"a": tiny_model(), "b": tiny_model("albert")}, toy_rows(3, 200, 200)
    with refused("Set max_length"):
        mlm.compare(models, toy_collator(), rows, progress=False)
    assert "b" in str(mlm.compare(models, toy_collator(max_length=64), rows, progress=False))


def test_scoring_with_a_model_that_is_no_masked_lm():
    with refused("AutoModelForMaskedLM"):
        mlm.score("bert", toy_tokenizer(), TEXTS)
    with refused("masked-LM class"):
        mlm.score(tiny_model().bert, toy_tokenizer(), TEXTS, progress=False)
    assert mlm.score(tiny_model(), toy_tokenizer(), TEXTS, progress=False).pseudo_perplexity > 1


def test_loading_a_collator(tmp_path):
    with refused("Name a folder or repository that save_pretrained"):
        MLMCollator.from_pretrained(tmp_path)
    DiffusionCollator(toy_tokenizer()).save_pretrained(tmp_path)
    with refused("Load it as that"):
        MLMCollator.from_pretrained(tmp_path)
    toy_tokenizer().save_pretrained(tmp_path / "model")
    with refused("a folder of its own"):
        MLMCollator(toy_tokenizer(-20)).save_pretrained(tmp_path / "model")
    MLMCollator(toy_tokenizer(-20)).save_pretrained(tmp_path / "own")

    for path in tmp_path.glob("*token*"):
        path.unlink()
    with refused("Pass tokenizer="):
        DiffusionCollator.from_pretrained(tmp_path)
    assert_masks(DiffusionCollator.from_pretrained(tmp_path, tokenizer=toy_tokenizer())([[9, 10]]))

    file = tmp_path / "own" / "mlm_collator.json"
    stored = json.loads(file.read_bytes())
    file.write_text(json.dumps(stored | {"options": {"mlm_probabilty": 1}}))
    with refused("Correct it"):
        MLMCollator.from_pretrained(file.parent)
    file.write_text(json.dumps(stored | {"options": {"mlm_probability": 1}}))
    assert MLMCollator.from_pretrained(file.parent).mlm_probability == 1
