"""What goes into a run comes out: every weight and file, and the same outputs in every class."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from jobs import TEXT, arguments, model_bytes, prepared, saved, train, workplace  # noqa: F401
from safetensors.torch import load_file, save_file
from support import HUB_NAMES, contents, missing, tiny_model, toy_tokenizer, write_lines
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForPreTraining,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    T5Config,
)

from mlm_collator.models.loading import stored_weights
from mlm_collator.objectives.denoisers import SpanOptions
from mlm_collator.pretrain.arguments import parse
from mlm_collator.pretrain.setup.build import set_up
from mlm_collator.pretrain.setup.model import checkpoint_model
from mlm_collator.pretrain.setup.tokenizer import add_span_tokens

ADAPT = f"{TEXT} --model_name_or_path=base --validation_split_percentage=20"
STILL = f"{ADAPT} --learning_rate=0 --max_steps=1"
SPANS = "--objective=span_corruption"
IDS = torch.tensor([[2, 7, 9, 4, 11, 3]])


def publish(kind=AutoModelForMaskedLM, family="bert", saving=None, **settings):
    """Save a model in which no weight has the value that a new one gets."""
    tokenizer = toy_tokenizer()
    config = tiny_model(family, vocab_size=len(tokenizer), **settings).config
    model = kind.from_config(config)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained("base", **saving or {})
    tokenizer.save_pretrained("base")
    return model


def rewrite(change):
    weights = change({k: v.clone() for k, v in load_file("base/model.safetensors").items()})
    save_file(weights, "base/model.safetensors", {"format": "pt"})


def googles_bert():
    """With a pooler, a next-sentence head and TensorFlow's names, in a pickle."""
    names = publish(AutoModelForPreTraining).state_dict().items()
    old = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in names
    }
    Path("base/model.safetensors").unlink()
    torch.save(old, "base/pytorch_model.bin")


def microsofts_deberta():
    model = publish(family="deberta-v2")

    def renamed(key):
        key = key.replace("cls.predictions.transform.", "lm_predictions.lm_head.")
        return key.replace("cls.predictions.bias", "lm_predictions.lm_head.bias")

    rewrite(lambda weights: {renamed(key): value for key, value in weights.items()})
    return model


def t5_with_its_own_head():
    toy_tokenizer().save_pretrained("base")
    add_span_tokens(tokenizer := AutoTokenizer.from_pretrained("base"), SpanOptions())
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    ids = {"vocab_size": len(tokenizer), "decoder_start_token_id": 0}
    config = T5Config(**sizes, **ids, tie_word_embeddings=False)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    rewrite(lambda weights: weights | {"lm_head.weight": 0.02 * torch.randn(len(tokenizer), 16)})
    untied = saved("config", "base") | {"tie_word_embeddings": False}
    Path("base/config.json").write_text(json.dumps(untied))


def sentence_encoder():
    library = pytest.importorskip("sentence_transformers")
    publish(AutoModel)
    parts = pytest.importorskip("sentence_transformers.models")
    modules = [parts.Transformer("base"), parts.Pooling(16, "cls"), parts.Dense(16, 5)]
    library.SentenceTransformer(modules=[*modules, parts.Normalize()], device="cpu").save("encoder")
    shutil.rmtree("base")
    Path("encoder").rename("base")


def sentence_vectors(name):
    library = pytest.importorskip("sentence_transformers")
    return library.SentenceTransformer(name, device="cpu").encode(["a red fox", "the owl"])


@torch.no_grad()
def outputs(kind, name):
    model = kind.from_pretrained(name)
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return [each for each in model(IDS, **decoder).values() if torch.is_tensor(each)]


def assert_nothing_is_lost(start, result, kinds):
    def plain(key):
        key = key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        return re.sub(r"^(bert|roberta|mpnet)\.", "", key)

    before, after = stored_weights(start), stored_weights(result)
    assert before
    by_name = {plain(key): value for key, value in after.items()}
    for key, value in before.items():
        # A tied weight is saved once.
        same = [by_name[plain(key)]] if plain(key) in by_name else after.values()
        assert any(each.equal(value.to(each.dtype)) for each in same), key
        assert plain(key) in by_name or key.endswith(("decoder.weight", "decoder.bias")), key
    for kind in kinds:
        torch.testing.assert_close(outputs(kind, result), outputs(kind, start))


BOTH = (AutoModel, AutoModelForMaskedLM)
CLASSIFIER = AutoModelForSequenceClassification
PUBLISHED = {
    "google": (googles_bert, (*BOTH, AutoModelForPreTraining), ""),
    "lora": (googles_bert, (*BOTH, AutoModelForPreTraining), "--lora_rank=2"),
    "sharded": (
        lambda: publish(AutoModelForPreTraining, saving={"max_shard_size": 9000}),
        BOTH,
        "",
    ),
    "untied": (lambda: publish(tie_word_embeddings=False), BOTH[1:], ""),
    "albert": (lambda: publish(AutoModelForPreTraining, "albert"), BOTH, ""),
    "electra": (
        lambda: publish(AutoModelForPreTraining, "electra"),
        (AutoModelForPreTraining,),
        "",
    ),
    "classifier": (lambda: publish(CLASSIFIER, "roberta", num_labels=3), (CLASSIFIER,), ""),
    "distilled": (lambda: publish(CLASSIFIER, "distilbert"), (AutoModel, CLASSIFIER), ""),
    "modern": (lambda: publish(CLASSIFIER, "modernbert"), (AutoModel, CLASSIFIER), ""),
    "encoder": (lambda: publish(AutoModel, "xlm-roberta"), (AutoModel,), ""),
    "deberta": (microsofts_deberta, (AutoModel,), ""),
    "t5": (t5_with_its_own_head, (AutoModel, AutoModelForSeq2SeqLM), SPANS),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_run_at_rate_0_gives_back_the_whole_model(name, recwarn):
    save, kinds, flags = PUBLISHED[name]
    save()
    train(f"{STILL} {flags}")
    assert not [each for each in recwarn if "lacks" in str(each.message)]
    assert_nothing_is_lost("base", "out", kinds)
    assert saved("config")["architectures"][0] == saved("config", "base")["architectures"][0]
    if name != "lora":
        assert_nothing_is_lost("base", "out/checkpoint-1", ())


@pytest.mark.parametrize(
    ("name", "kinds", "flags"),
    [
        (HUB_NAMES["tiny-bert"], (*BOTH, AutoModelForPreTraining), ""),
        (HUB_NAMES["esm"], BOTH[1:], ""),
        ("sentence-transformers/all-MiniLM-L6-v2", (AutoModel,), ""),
    ],
)
def test_so_does_one_from_a_published_model(name, kinds, flags):
    try:
        AutoConfig.from_pretrained(name)
    except OSError:
        missing(f"needs to download {name}")
    if "esm" in name:
        write_lines(Path("text.txt"), [f"MKT{'A' * n}YIAKQR" for n in range(40)])
    train(f"{STILL} --model_name_or_path={name} --max_eval_samples=4 {flags}")
    assert_nothing_is_lost(name, "out", kinds)
    if "sentence" in name:
        assert sentence_vectors("out") == pytest.approx(sentence_vectors(name), abs=1e-6)


def test_a_head_under_microsofts_names_is_used_and_follows_training():
    original = microsofts_deberta().eval()
    train(STILL)
    torch.testing.assert_close(outputs(AutoModelForMaskedLM, "out")[0], original(IDS).logits)
    train(f"{ADAPT} --learning_rate=0.01", "trained")
    weights, start = stored_weights("trained"), stored_weights("base")
    theirs = "lm_predictions.lm_head.dense.weight"
    assert weights[theirs].equal(weights["cls.predictions.transform.dense.weight"])
    assert not weights[theirs].equal(start[theirs])


def test_added_tokens_leave_a_t5_its_own_head():
    t5_with_its_own_head()
    write_lines(Path("terms.txt"), ["foxowl", "woodbear"])
    plain = train(f"{STILL} {SPANS}", "plain")
    grown = train(f"{STILL} {SPANS} --add_tokens=terms.txt")
    assert grown["eval_loss"] == pytest.approx(plain["eval_loss"], abs=0.02)
    model = AutoModelForSeq2SeqLM.from_pretrained("out")
    assert model.lm_head.weight[:-2].equal(stored_weights("base")["lm_head.weight"])
    assert saved("config")["tie_word_embeddings"] is False  # or transformers 4 would drop it


def test_a_sharded_checkpoint_keeps_the_carried_weights_and_a_head_of_its_own():
    t5_with_its_own_head()
    rewrite(lambda weights: weights | {"classifier.weight": torch.ones(2, 16)})
    job = parse(arguments(f"{STILL} {SPANS}"))
    setup = set_up(job, None)
    setup.model.config.save_pretrained("shards")
    setup.carried.add_to(Path("shards"))
    model, carried, *_ = checkpoint_model(Path("shards"), setup.collator.tokenizer, job)
    assert model.lm_head.weight is not model.shared.weight
    assert carried.weights["classifier.weight"].equal(torch.ones(2, 16))


@pytest.mark.parametrize("tied", [True, False])
def test_a_missing_head_is_tied_and_fitted_and_gets_no_verdict(tied, capsys):
    # A start from counts knows each word's neighbours.
    whole = prepared(TEXT).model
    whole.config.tie_word_embeddings = tied
    whole.bert.save_pretrained("base")
    toy_tokenizer().save_pretrained("base")
    results = train(f"{ADAPT} --max_steps=2 --learning_rate=1e-3")
    assert results["before_loss"] < results["baseline_loss"] - 0.3
    assert "change_loss" not in results
    for text in (capsys.readouterr().out, Path("out/README.md").read_text()):
        assert "had no masked-LM head" in text
        assert "better" not in text
    model = AutoModelForMaskedLM.from_pretrained("out")
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_a_resume_needs_no_starting_model_to_keep_its_parts(capsys):
    sentence_encoder()
    flags, vectors = (
        f"{ADAPT} --max_steps=4 --save_steps=2 --learning_rate=0",
        sentence_vectors("base"),
    )
    train(flags)
    finished = model_bytes()
    shutil.rmtree("base")
    train(f"{flags} --resume_from_checkpoint=out/checkpoint-2", "resumed")
    assert model_bytes("resumed") == finished
    assert sentence_vectors("resumed") == pytest.approx(vectors, abs=1e-6)
    assert capsys.readouterr().out.count("do not tell whether") == 2


def test_a_modules_folder_is_replaced_only_if_a_run_wrote_all_of_it():
    sentence_encoder()
    train(STILL)
    train(f"{STILL} --overwrite_output_dir --extend_positions --max_seq_length=200")
    assert contents(Path("out/2_Dense")) == contents(Path("base/2_Dense"))
    assert saved("sentence_bert_config")["max_seq_length"] == 200
    notes = write_lines(Path("out/1_Pooling/notes.txt"), ["mine"])
    with pytest.raises(SystemExit, match="1_Pooling is in the way"):
        train(f"{STILL} --overwrite_output_dir")
    notes.unlink()
    train(f"{TEXT} --tokenizer_name=tokenizer --overwrite_output_dir")
    assert not [*Path("out").glob("[0-9]_*"), *Path("out").glob("modules.json")]


def test_a_module_outside_the_models_folder_is_refused():
    publish()
    Path("base/modules.json").write_text(json.dumps([{"path": "../tokenizer"}]))
    with pytest.raises(SystemExit, match="Expected a name such as 1_Pooling"):
        train(STILL)


def test_weights_that_would_be_random_are_refused_unless_nothing_uses_them():
    publish(family="esm")
    rewrite(lambda weights: {k: v for k, v in weights.items() if "contact_head" not in k})
    assert "before_new_head" not in train(STILL, "unused")
    rewrite(lambda weights: {k: v for k, v in weights.items() if "layer.1.output" not in k})
    with pytest.raises(SystemExit, match="lacks 2 of the model's weights"):
        train(STILL)
    publish(AutoModel)
    with pytest.raises(SystemExit, match="with its masked-LM head"):
        train(f"{ADAPT} --do_eval")
