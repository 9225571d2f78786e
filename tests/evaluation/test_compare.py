"""Models on the same masks: the figures, the intervals' coverage, and what is refused."""

import io

import numpy as np
import pytest
import torch
from support import tiny_model, toy_collator, toy_rows, toy_text, toy_tokenizer, toy_trainer

from mlm_collator import MLMCollator, compare
from mlm_collator.stats import mean_per_token

ROWS = toy_rows(60, vocab_size=20)


def leaning(to, by):
    """A model that expects some ids more than the rest."""
    model = tiny_model(dropout=0.5)
    model.cls.predictions.bias.data[to] = by
    return model


@torch.no_grad()
def plain_scores(model, seeds):
    batches = [toy_collator().fixed(seed)(ROWS) for seed in range(seeds)]
    labels = torch.cat([batch["labels"] for batch in batches])
    logits = torch.cat([model.eval()(**batch).logits for batch in batches])[labels != -100]
    labels = labels[labels != -100]
    accuracy = (logits.argmax(1) == labels).double().mean()
    return torch.nn.functional.cross_entropy(logits, labels).item(), accuracy.item()


def test_the_figures_are_those_of_a_plain_loop_at_any_batch_size():
    models = {"flat": leaning(0, 0), "good": leaning(slice(4, 20), 3), "bad": leaning(50, 6)}
    report = compare(models, toy_collator(label_pad="pad"), ROWS, seeds=2, batch_size=7)
    assert all(model.training for model in models.values())
    again = compare(models, toy_collator(), ROWS[::-1], seeds=2, batch_size=64)
    for name, model in models.items():
        scores = report[name].loss.value, report[name].accuracy.value
        assert scores == pytest.approx(plain_scores(model, 2), abs=1e-5)
        assert again[name].loss == pytest.approx(report[name].loss, abs=1e-5)
    change = report.differences["good"].loss
    assert change.value == pytest.approx(report["good"].loss.value - report["flat"].loss.value)
    assert [each.winner for each in report.differences.values()] == ["good", "flat"]
    assert "good is better than flat" in report.verdict
    assert "bad is worse than flat" in report.verdict


def test_pairing_sees_a_difference_far_smaller_than_either_interval():
    uneven, other = leaning(slice(4, 12), 4), leaning(slice(4, 12), 4)
    other.cls.predictions.bias.data[20:] -= 0.1
    report = compare({"a": uneven, "b": other}, toy_collator(), ROWS)
    change = report.differences["b"].loss
    assert change.high < 0
    assert abs(change.value) < report["a"].loss.margin / 5


def test_a_tie_or_too_few_examples_give_no_verdict():
    models = {"a": leaning(slice(4, 12), 0.3), "b": leaning(slice(12, 20), 0.3)}
    assert "no clear difference" in compare(models, toy_collator(), ROWS).verdict
    models["b"] = leaning(slice(4, 20), 3)
    assert "no clear difference" in compare(models, toy_collator(), ROWS[:2] * 30).verdict


def test_the_tokens_that_moved_most_are_printed_and_drawn():
    report = compare({"a": leaning(9, 3), r"$\b": leaning(7, 3)}, toy_collator(), ROWS)
    (difference,) = report.differences.values()
    assert (difference.gained()[0].token, difference.lost()[0].token) == ("7", "9")
    assert difference.gained()[0].loss == pytest.approx(-3, abs=0.05)
    assert all(word in str(report) for word in ("gained most", "lost most", report.verdict))
    figure = report.plot()
    figure.savefig(io.BytesIO())
    labels = [label.get_text() for label in figure.axes[1].get_yticklabels()]
    assert (labels[0], labels[-1]) == ("7", "9")


@pytest.mark.parametrize("examples", [12, 100])
def test_the_intervals_cover_the_truth_95_times_in_100(examples):
    """Each example has a shift of its own, which resampled tokens would take for signal."""
    rng, trials, covered, by_tokens = np.random.default_rng(0), 1000, 0, 0
    for _ in range(trials):
        sizes = rng.integers(5, 60, examples)
        values = 0.3 + np.repeat(rng.normal(0, 0.5, examples), sizes) + rng.normal(size=sizes.sum())
        interval = mean_per_token(np.add.reduceat(values, sizes.cumsum() - sizes), sizes)
        covered += interval.low < 0.3 < interval.high
        by_tokens += abs(values.mean() - 0.3) < 1.96 * values.std() / len(values) ** 0.5
    assert covered / trials == pytest.approx(0.95, abs=0.02)
    assert by_tokens / trials < 0.6


def test_a_trainers_evaluation_is_the_same_measurement(tmp_path):
    trainer = toy_trainer(tmp_path, leaning(slice(4, 12), 4), rows=ROWS)
    loss = trainer.evaluate()["eval_loss"]
    report = compare({"a": trainer.model, "b": tiny_model()}, toy_collator(), ROWS, seeds=1)
    assert trainer.measurement.loss.value == pytest.approx(loss)
    assert trainer.measurement.loss == pytest.approx(report["a"].loss, abs=1e-5)


def test_another_tokenizer_is_refused_with_a_pointer_to_score(tmp_path):
    from mlm_collator.pretrain.setup.tokenizer import train, wrap

    tokenizer = toy_tokenizer()
    other = wrap(train([text[::-1] for text in toy_text()], "wordpiece", len(tokenizer)), 128)
    for name, words in {"own": tokenizer, "other": other}.items():
        words.save_pretrained(tmp_path / name)
        tiny_model(vocab_size=200).save_pretrained(tmp_path / name)
    own, collator, texts = tmp_path / "own", MLMCollator(tokenizer), toy_text(20)
    assert compare({"a": own, "b": own}, collator, texts).differences["b"].loss.value == 0
    loaded = type(tiny_model()).from_pretrained(tmp_path / "other")
    for stranger in (tmp_path / "other", loaded, tiny_model(vocab_size=30)):
        with pytest.raises(ValueError, match=r"Use score .* pseudo_perplexity_per_word"):
            compare({"a": own, "b": stranger}, collator, texts)


def test_bad_input_is_refused():
    models = {"a": tiny_model(), "b": tiny_model()}
    with pytest.raises(ValueError, match="two or more"):
        compare({"a": models["a"]}, toy_collator(), ROWS)
    with pytest.raises(ValueError, match="No example got a target"):
        compare(models, toy_collator(mlm_probability=0), ROWS)
    with pytest.raises(ValueError, match="takes 130 tokens"):
        compare(models, toy_collator(), toy_rows(2, 200, 200))
