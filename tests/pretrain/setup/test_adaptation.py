"""Adapting a pretrained model: new tokens, weights, LoRA, early stopping and the verdict."""

import json
import shutil
from functools import cache
from pathlib import Path

import datasets
import pytest
import torch
from jobs import (  # noqa: F401
    TEXT,
    arguments,
    finish,
    model_bytes,
    prepared,
    saved,
    steps_saved,
    train,
    workplace,
)
from support import load_tokenizer, tiny_model, toy_text, write_lines
from tokenizers.models import WordPiece
from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

from mlm_collator import MLMTrainer
from mlm_collator.cli.main import main as mlm_collator
from mlm_collator.models.adapt.terms import add_tokens
from mlm_collator.models.loading import load_masked_lm
from mlm_collator.pretrain.arguments import parse
from mlm_collator.pretrain.report.plot import loss_figure
from mlm_collator.pretrain.setup.build import set_up
from mlm_collator.pretrain.setup.tokenizer import train as train_tokenizer
from mlm_collator.pretrain.setup.tokenizer import wrap

ADAPT = f"{TEXT} --model_name_or_path=base --validation_split_percentage=20"
RESUME = "--resume_from_checkpoint"


@cache
def toy_tokenizer():
    """With the same ids in every process, so that the losses below are always the same."""
    trained = train_tokenizer(toy_text(), "wordpiece", 200)
    words = {word for line in toy_text() for word in line.strip(".").split()}
    letters = {start + letter for start in ("", "##") for letter in "".join(words)}
    tokens = [*map(trained.id_to_token, range(5)), ".", *sorted(words | letters)]
    trained.model = WordPiece({token: at for at, token in enumerate(tokens)}, unk_token="[UNK]")
    return wrap(trained, 128)


def save_base(family="bert", tokenizer=None, folder="base", **settings):
    tokenizer = tokenizer or toy_tokenizer()
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    model = tiny_model(family, dropout=0.1, initializer_range=0.2, **ids, **settings)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@pytest.fixture(autouse=True)
def base(workplace):  # noqa: F811
    write_lines(Path("terms.txt"), ["\ufeffwoodbear", "", "foxowl\t9\r", "fox"])
    write_lines(Path("text.txt"), [line.replace("frog", "foxowl") for line in toy_text()])
    toy_tokenizer().save_pretrained("tokenizer")
    return save_base()


def cut_back_to(step):
    for path in Path("out").iterdir():
        if path.is_file():
            path.unlink()
        elif path.name == "adapter" or int(path.name.split("-")[1]) > step:
            shutil.rmtree(path)


@torch.no_grad()
def logits(model):
    return model.eval()(torch.tensor([[2, 7, 4, model.config.vocab_size - 1, 3]])).logits


# New tokens


@pytest.mark.parametrize(
    ("family", "name", "term", "text"),
    [
        ("bert", "bert", "Guanaco", "a guanaco ran by guanacos"),
        ("roberta", "roberta", "guanaco", "a guanaco ran by guanacos"),
        ("modernbert", "modernbert", "sys.path", "a sys.path ran by sys.paths"),
        ("bert", "bert", "中文", "大中文大"),
        ("esm", "esm", "MKT", "AAMKTGG"),
        ("bert", "mbert", "전기주전자", "전기주전자가 고장났다"),
    ],
)
def test_a_new_token_starts_from_its_pieces_and_is_found_in_text(family, name, term, text):
    original = load_tokenizer(name)
    before = save_base(family, original, name).get_input_embeddings().weight
    write_lines(Path("terms.txt"), [term, term])
    write_lines(Path("text.txt"), [text] * 40)
    flags = f"{TEXT} --model_name_or_path={name} --add_tokens=terms.txt --line_by_line"
    setup, new = set_up(parse(arguments(flags)), None), len(original)
    assert (setup.added_tokens, setup.model.config.vocab_size) == (1, new + 1)
    after = setup.model.get_input_embeddings().weight
    pieces = original(" " + term, add_special_tokens=False)["input_ids"]
    assert after[:new].equal(before)
    assert torch.cosine_similarity(after[new], before[pieces].mean(0), dim=0) > 0
    assert not torch.allclose(after[new], before[pieces].mean(0))  # its company counts too
    ids = setup.collator.tokenizer(text)["input_ids"]
    assert ids.count(new) == 1
    assert len(ids) < len(original(text)["input_ids"])
    assert setup.corpus.counts[new] == 40


def test_a_token_that_the_text_lacks_is_the_mean_of_its_pieces_and_is_told(base, capsys):
    train(f"{ADAPT} --add_tokens=terms.txt --learning_rate=0")
    assert "1 of the new tokens were not seen" in capsys.readouterr().out
    rows = AutoModelForMaskedLM.from_pretrained("out").get_input_embeddings().weight
    pieces = toy_tokenizer()("woodbear", add_special_tokens=False)["input_ids"]
    assert torch.allclose(rows[-2], base.get_input_embeddings().weight[pieces].mean(0))


@pytest.mark.parametrize("name", ["roberta", "modernbert", "t5", "xlm-r"])
def test_text_with_new_tokens_decodes_as_it_was(name):
    lines = [*toy_text(), "guanaco cafétéria, (全球)"]
    tokenizer = load_tokenizer(name).train_new_from_iterator(lines, 290, show_progress=False)
    size, garbled = len(tokenizer), "cafétéria" if "bert" in name else "red fox"
    with pytest.warns(UserWarning, match=f"1 term.s., such as '{garbled}', stay in pieces"):
        assert add_tokens(tokenizer, ["guanaco", "cafétéria", "red fox", "全球"]) in (
            3,
            4,
        )  # or also "▁全球"
    tokenizer.save_pretrained(name)
    text = "guanaco and a guanaco, a red fox in a cafétéria (全球全球)"
    for each in (tokenizer, AutoTokenizer.from_pretrained(name)):
        ids = each(text, add_special_tokens=False)["input_ids"]
        assert each.decode(ids) == text
        assert sum(token >= size for token in ids) == 5


def test_added_tokens_train_resume_and_are_predicted(capsys):
    flags = f"{ADAPT} --add_tokens=terms.txt --max_steps=4 --save_steps=2"
    train(flags)
    assert "Added 2 token(s)" in capsys.readouterr().out
    (guess,) = pipeline("fill-mask", "out", device="cpu")("a wet [MASK].", targets="foxowl")
    assert guess["token"] == len(toy_tokenizer()) + 1
    finished = model_bytes()
    cut_back_to(2)
    train(f"{flags} {RESUME}")
    assert model_bytes() == finished


# Weights


@pytest.fixture
def targets(monkeypatch):
    """The ids that training predicts."""
    seen, step = [], MLMTrainer.training_step

    def noted(trainer, model, inputs, *args, **kwargs):
        seen.extend(inputs["labels"][inputs["labels"] != -100].tolist())
        return step(trainer, model, inputs, *args, **kwargs)

    monkeypatch.setattr(MLMTrainer, "training_step", noted)
    return seen


def test_terms_are_masked_more_often_and_evaluation_takes_no_notice(targets):
    write_lines(Path("terms.txt"), ["red fox", "the\t0"])
    plain = train(f"{ADAPT} --max_steps=20", "plain")
    red, the = toy_tokenizer().convert_tokens_to_ids(["red", "the"])
    usual = targets.count(red)
    targets.clear()
    weighted = train(f"{ADAPT} --max_steps=20 --weight_terms=terms.txt --term_weight=8")
    assert targets.count(red) > 3 * usual > 0
    assert the not in targets
    for name in ("before_loss", "baseline_loss", "eval_targets"):
        assert weighted[name] == plain[name]
    again = f"{ADAPT} --model_name_or_path=out --collator_name_or_path=out --do_eval"
    Path("scores").mkdir()
    assert train(again, "scores")["eval_loss"] == pytest.approx(weighted["eval_loss"])


def test_rare_tokens_weigh_by_the_corpus_counts_and_a_resume_keeps_them():
    setup = prepared(f"{TEXT} --rare_token_power=0.5")
    owl, the = toy_tokenizer().convert_tokens_to_ids(["owl", "the"])
    weights, counts = setup.collator.token_weights, setup.corpus.counts + 1
    assert weights[owl] / weights[the] == pytest.approx((counts[the] / counts[owl]) ** 0.5)
    flags = f"{ADAPT} --max_steps=4 --save_steps=2"
    train(f"{flags} --rare_token_power=0.5")
    finished = model_bytes()
    cut_back_to(2)
    train(f"{flags} {RESUME}")
    assert model_bytes() == finished
    cut_back_to(2)
    with pytest.warns(UserWarning, match="token weights are new"):
        train(f"{flags} {RESUME} --rare_token_power=1")
    assert model_bytes() != finished


@pytest.mark.parametrize("rows", ["", "--packing", "--streaming"])
def test_a_column_of_weights_guides_training_only(targets, rows):
    the = toy_tokenizer().convert_tokens_to_ids("the")
    ids = toy_tokenizer()(toy_text())["input_ids"]
    column = [[float(each == the) for each in row] for row in ids]
    datasets.Dataset.from_dict({"input_ids": ids, "mask_weights": column}).save_to_disk("rows")
    results = train(f"{ADAPT} --train_file rows {rows}")
    assert set(targets) == {the}
    assert results["eval_targets"] > 70  # of 60 sequences, in which "the" stands once


# LoRA


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("bert", ""),
        ("bert", "--add_tokens=terms.txt --gradient_checkpointing"),
        ("roberta", "--add_tokens=terms.txt --packing"),
        ("modernbert", "--add_tokens=terms.txt"),
    ],
)
def test_lora_gives_a_merged_model_and_an_adapter_that_agree(family, flags):
    before = save_base(family).state_dict()
    results = train(f"{ADAPT} --lora_rank=2 --max_steps=40 --learning_rate=1e-2 {flags}")
    assert results["change_loss"] < -results["change_loss_margin"]
    assert len(pipeline("fill-mask", "out", device="cpu")("the red [MASK]")) == 5
    merged = AutoModelForMaskedLM.from_pretrained("out")
    assert torch.allclose(logits(merged), logits(load_masked_lm("out/adapter")), atol=1e-4)
    after = merged.state_dict()
    changed = {name for name, old in before.items() if not after[name][: len(old)].equal(old)}
    assert len(changed) > 8
    assert not [name for name in changed if "embed" in name or "norm" in name.lower()]
    if "add_tokens" in flags:
        start = set_up(parse(arguments(f"{ADAPT} --add_tokens=terms.txt")), None)
        rows = (model.get_input_embeddings().weight[-1] for model in (start.model, merged))
        assert not torch.allclose(*rows)

    Path("scores").mkdir()
    for model in ("out", "out/adapter"):
        again = f"{ADAPT} --model_name_or_path={model} --do_eval {'--packing' * ('pack' in flags)}"
        assert train(again, "scores")["eval_loss"] == pytest.approx(results["eval_loss"], abs=1e-4)


@pytest.mark.parametrize("tokens", ["", "--add_tokens=terms.txt"])
def test_an_adapter_resumes_and_trains_further(tokens, tmp_path, monkeypatch):
    flags = f"{ADAPT} --lora_rank=2 --max_steps=4 --save_steps=2 {tokens}"
    first, finished = train(flags), model_bytes()
    assert not Path("out/checkpoint-2/model.safetensors").exists()
    cut_back_to(2)
    assert train(f"{flags} {RESUME}")["change_loss"] == first["change_loss"]
    assert model_bytes() == finished

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    further = f"{ADAPT} --train_file ../text.txt --model_name_or_path=../out/adapter"
    second = train(f"{further} --max_steps=10")
    assert second["before_loss"] == pytest.approx(first["eval_loss"], abs=1e-5)
    assert second["eval_loss"] < second["before_loss"]
    assert saved("adapter/adapter_config")["r"] == 2
    with pytest.raises(SystemExit, match="has the rank 2"):
        train(f"{further} --lora_rank=4", "other")
    write_lines(Path("more.txt"), ["owlfox"])
    with pytest.raises(SystemExit, match="cannot take other tokens"):
        train(f"{further} --add_tokens=more.txt", "other")


def test_an_adapter_loads_in_a_pipeline_by_itself():
    train(f"{ADAPT} --lora_rank=2 --learning_rate=0.1")
    scores = [
        pipeline("fill-mask", name, device="cpu")("the red [MASK]")[0]["score"]
        for name in ("out", "out/adapter", "base")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)
    assert scores[0] != pytest.approx(scores[2], abs=1e-3)
    assert "pipeline_tag: fill-mask" in Path("out/adapter/README.md").read_text()


def test_an_adapter_with_new_tokens_is_not_offered_to_pipelines():
    train(f"{ADAPT} --lora_rank=2 --add_tokens=terms.txt")
    card = Path("out/adapter/README.md").read_text()
    assert "does not load by itself" in card
    assert "pipeline_tag" not in card
    assert "pipeline_tag: fill-mask" in Path("out/README.md").read_text()


def test_a_full_run_removes_a_stale_adapter_and_no_run_touches_a_foreign_one():
    train(f"{ADAPT} --lora_rank=2")
    train(f"{ADAPT} --overwrite_output_dir")
    assert not Path("out/adapter").exists()
    Path("out/adapter").mkdir()
    with pytest.raises(SystemExit, match="in the way"):
        train(f"{ADAPT} --overwrite_output_dir --lora_rank=2")
    train(f"{ADAPT} --overwrite_output_dir")
    assert Path("out/adapter").exists()


def test_everything_at_once_on_two_ranks():
    new = "--add_tokens=terms.txt --weight_terms=terms.txt --lora_rank=2"
    flags = f"{ADAPT} {new} --early_stopping_patience=2 --max_steps=6 --eval_steps=2"
    printed = finish(flags, ranks=2)
    assert "that of step 6" in printed[0]
    finished, results = model_bytes(), saved("all_results")
    Path("scores").mkdir()
    alone = train(f"{ADAPT} --model_name_or_path=out --do_eval", "scores")
    for name in ("eval_loss", "eval_loss_margin"):
        assert alone[name] == pytest.approx(results[name], abs=1e-4)
    cut_back_to(4)
    finish(f"{flags} {RESUME}", ranks=2)
    assert model_bytes() == finished


# Early stopping, the verdict and the card

OVERFIT = "--max_train_samples=8 --max_steps=400 --learning_rate=3e-2 --lr_scheduler_type=constant"


def evaluations():
    history = saved("trainer_state")["log_history"]
    return {e["step"]: e["eval_loss"] for e in reversed(history) if "eval_loss" in e}


@pytest.mark.parametrize(
    "more", ["--eval_steps=5", "--eval_strategy=epoch", "--eval_steps=5 --lora_rank=4"]
)
def test_early_stopping_keeps_the_best_and_a_resume_stops_there_too(more, capsys):
    flags = f"{ADAPT} {OVERFIT} --early_stopping_patience=3 {more}"
    results, losses, finished = train(flags), evaluations(), model_bytes()
    best, last = min(losses, key=losses.get), max(losses)
    assert len([step for step in losses if step > best]) == 3
    assert results["eval_loss"] == pytest.approx(losses[best], abs=1e-6)
    told = f"at step {last} of 400. The model is the best checkpoint, that of step {best}."
    assert told in capsys.readouterr().out
    assert steps_saved() == [best, last]
    for step in (last, best):
        cut_back_to(step)
        shutil.move("out", f"moved-{step}")
        train(f"{flags} {RESUME}", f"moved-{step}")
        shutil.move(f"moved-{step}", "out")
        assert (model_bytes(), evaluations()) == (finished, losses)


@pytest.mark.draws
def test_the_verdict_is_that_of_compare(capsys):
    write_lines(Path("held.txt"), toy_text(60, seed=1))
    flags = "--validation_file=held.txt --line_by_line --max_steps=20 --learning_rate=1e-2"
    results = train(f"{ADAPT} {flags}")
    printed = capsys.readouterr().out
    assert "The trained model is better than the starting model" in printed
    assert f"{results['eval_loss']:.3f} ± {results['eval_loss_margin']:.3f}" in printed
    assert results["change_loss"] == pytest.approx(results["eval_loss"] - results["before_loss"])
    mlm_collator(["compare", "base", "out", "held.txt", "--seeds=1", "--plot=change.png"])
    printed = capsys.readouterr().out
    assert f"{results['change_loss']:+.3f} ± {results['change_loss_margin']:.3f}" in printed
    assert "out is better than base" in printed
    assert Path("change.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_that_ends_worse_says_so(capsys):
    train(f"{ADAPT} --learning_rate=3 --max_steps=5")
    for text in (capsys.readouterr().out, Path("out/README.md").read_text()):
        assert "The trained model is worse than the starting model" in text
        assert "higher loss than it began" in text


def test_scores_on_other_rows_are_not_held_against_those_before(capsys):
    train(f"{ADAPT} --max_steps=4 --save_steps=2")
    cut_back_to(2)
    with pytest.warns(UserWarning, match="not held against"):
        results = train(f"{ADAPT} --max_steps=4 {RESUME} --max_eval_samples=9")
    assert not {"before_loss", "change_loss"} & results.keys()


def test_the_card_is_true_holds_no_path_and_spares_the_users_own(tmp_path):
    shutil.move("text.txt", odd := tmp_path / "<b>```.txt")
    flags = f"{ADAPT} --train_file {odd} --model_name_or_path={tmp_path}/base --unit=word"
    results = train(f"{flags} --weight_terms={tmp_path}/terms.txt --lora_rank=2")
    card = Path("out/README.md").read_text()
    facts = ["text: <b>```.txt", "started from: base", "unit: word", "weight_terms: terms.txt"]
    facts += ["steps: 3", "layers: 2", "width: 16", "LoRA rank: 2", "weight_decay: 0.01"]
    assert not [fact for fact in facts if f"\n    {fact}\n" not in card]
    assert "peak learning rate of 0.0005" in card
    assert "tokenizer: WordPiece" in card
    assert f"{results['eval_loss']:.3f} ±" in card
    assert str(tmp_path) not in card + Path("out/adapter/README.md").read_text()
    train(f"{flags} --overwrite_output_dir")
    assert "LoRA" not in Path("out/README.md").read_text()
    Path("out/README.md").write_text("mine")
    train(f"{flags} --overwrite_output_dir")
    assert Path("out/README.md").read_text() == "mine"


def test_the_plot_of_an_adaptation_starts_at_step_0_and_leaves_a_far_baseline_out():
    history = [
        {"step": 0, "eval_loss": 2.9},
        {"step": 5, "loss": 2.8},
        {"step": 5, "eval_loss": 2.7},
    ]
    (axes,) = loss_figure(history, 7.0, 5, [], []).axes
    assert axes.get_ylim()[0] < 2.7 < 2.9 < axes.get_ylim()[1] < 3
    assert axes.get_xlim()[0] <= 0
    assert loss_figure(history[1:], 7.0, 5, [], []).axes[0].get_ylim()[1] > 7


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{TEXT} --lora_rank=2", "Add --model_name_or_path"),
        (f"{ADAPT} --lora_rank=0", "--lora_rank"),
        (f"{ADAPT} --lora_rank=2 --model_name_or_path=headless", "with its masked-LM head"),
        (f"{ADAPT} --lora_rank=2 --output_dir=base --overwrite_output_dir", "of its inputs"),
        (f"{ADAPT} --add_tokens=absent.txt", "absent.txt"),
        (f"{ADAPT} --weight_terms=bad.txt", "Line 2 of bad.txt"),
        (f"{ADAPT} --term_weight=2", "Add --weight_terms"),
        (f"{ADAPT} --rare_token_power=nan", "--rare_token_power"),
        (f"{ADAPT} --rare_token_power=1 --token_weights 5:2", "both set the weights"),
        (f"{ADAPT} --early_stopping_patience=2 --save_strategy=no", "at each evaluation"),
        (f"{ADAPT} --early_stopping_patience=2 --validation_split_percentage=0", "to evaluate on"),
    ],
)
def test_what_cannot_work_is_refused(flags, cause, base):
    write_lines(Path("bad.txt"), ["fox\t2", "owl\t-1"])
    base.bert.save_pretrained("headless")
    toy_tokenizer().save_pretrained("headless")
    with pytest.raises(SystemExit, match=cause):
        train(flags)
    assert not Path("out").exists()


# The subcommands


def test_score_prints_a_line_for_each_text(base, capsys):
    from mlm_collator import score

    texts = toy_text(3)
    write_lines(Path("few.txt"), texts)
    expected = score(base, toy_tokenizer(), texts).log_likelihoods
    mlm_collator(["score", "base", "few.txt"])
    printed = capsys.readouterr()
    assert printed.out.splitlines() == [
        f"{v:.3f}\t{t}" for v, t in zip(expected, texts, strict=True)
    ]
    assert "pseudo-perplexity" in printed.err
    mlm_collator(["score", "base", "few.txt", "--json", "--lines=1"])
    line = json.loads(capsys.readouterr().out)
    assert sum(line["token_log_likelihoods"]) == pytest.approx(expected[texts.index(line["text"])])


def test_score_takes_contexts_from_a_flag_or_a_column(base, capsys):
    from mlm_collator import score

    expected = score(base, toy_tokenizer(), ["fox", "owl"], contexts=["a red", ""]).log_likelihoods
    write_lines(Path("pairs.csv"), ["Before;Text", "a red;fox", ";", ";owl", "a;\N{SNOWMAN}"])
    with pytest.warns(UserWarning, match="NaN"):
        mlm_collator(["score", "base", "pairs.csv", "--context_column=before", "--json"])
    values = [json.loads(line)["log_likelihood"] for line in capsys.readouterr().out.splitlines()]
    assert values == [pytest.approx(expected[0]), None, pytest.approx(expected[1]), None]
    mlm_collator(["score", "base", str(write_lines(Path("one.txt"), ["fox"])), "--context=a red"])
    assert capsys.readouterr().out == f"{expected[0]:.3f}\tfox\n"


def test_a_tokenizers_folder_may_be_called_score(capsys):
    shutil.copytree("tokenizer", "score")
    mlm_collator(["audit", "score", "text.txt", "--lines", "5"])
    assert "stock collator" in capsys.readouterr().out
    mlm_collator(["score", "base", "text.txt", "--lines", "5"])
    assert "pseudo-perplexity" in capsys.readouterr().err
