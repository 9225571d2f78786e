"""What pretraining and adaptation do for some tasks. All of it takes about an hour."""

from __future__ import annotations

import argparse
import contextlib
import csv
import io
import json
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import pstdev
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig, AutoModel, AutoTokenizer, set_seed

from mlm_collator import evaluate_task
from mlm_collator.evaluation.tasks.evaluate import Tuning, judge
from mlm_collator.evaluation.tasks.task import Task
from mlm_collator.pretrain import main as train

from .results import print_table

GOOGLE = "google/bert_uncased_L-2_H-128_A-2"
DISTILBERT = "distilbert/distilbert-base-uncased"
FINE_TUNING = Tuning(steps=300, learning_rates=[1.5e-3], progress=False)
MASKINGS = {
    "exact counts, 15% of the tokens": "",
    "a draw for each token": "--strategy independent",
    "whole words": "--unit word",
    "spans": "--unit span",
    "40%": "--mlm_probability 0.4",
}
Rows = Iterator[dict[str, str]]


class Bench:
    def __init__(self, data: Path, folder: Path) -> None:
        self.data, self.folder = data, folder
        intents = Task.read(
            data / "banking_train.csv", data / "banking_test.csv", examples_per_label=10
        )
        tags = Task.read(data / "pos_train.jsonl", data / "pos_test.jsonl")
        self.tasks = {"intents": intents, "parts of speech": replace(tags, train=tags.train[:500])}

    def scratch(self) -> Rows:
        trained = self._pretrained("--max_steps 2000")
        results = json.loads(Path(trained, "all_results.json").read_bytes())
        gain = results["baseline_masked_loss"] - results["eval_masked_loss"]
        start = _untrained(trained)
        return self._rows({"untrained": start, f"train.py, {gain:.2f} nats gained": trained})

    def adaptation(self) -> Rows:
        adapted = self._run(f"--model_name_or_path {GOOGLE}", self.data / "banking_train.csv")
        return self._rows({"Google's": GOOGLE, "adapted": adapted})

    def masking(self) -> Rows:
        steps = "--max_steps 500 --max_eval_samples 100"
        return self._rows(
            {name: self._pretrained(f"{steps} {flags}") for name, flags in MASKINGS.items()}
        )

    def entities(self) -> Rows:
        task = Task.read(self.data / "entities_train.iob2", self.data / "entities_test.iob2")
        tiny = judge(task, {"untrained": _untrained(GOOGLE), "Google's": GOOGLE}, FINE_TUNING)
        once = Tuning(seeds=1, steps=180, learning_rates=[1e-4], progress=False)  # three epochs
        large = judge(task, {"DistilBERT": DISTILBERT}, once)
        for name, score in (*tiny.items(), *large.items()):
            yield {"model": name, "entity F1": f"{score.entity_f1:.1%}"}

    def pairs_and_numbers(self) -> Rows:
        """Tasks whose best possible score is known, made from the intents' texts."""
        rng = random.Random(0)
        texts = sorted({example.texts[0] for example in self.tasks["intents"].test})

        # Only the second text tells the label, and a tenth of the labels are flipped.
        pairs = []
        for text in texts:
            is_flipped = rng.random() < 0.1
            pairs.append((rng.choice(texts), text, ("card" in text.lower()) != is_flipped))
        report = self._judged(("text", "text_pair", "label"), pairs)
        yield {"task": "pairs", "best possible": "90%", "Google's": f"{report.accuracy:.1%}"}

        # The noise has a third of the variance of the signal, so no correlation passes √0.75.
        signals = [1.0 if "card" in text.lower() else 0.0 for text in texts]
        noise = pstdev(signals) / 3**0.5
        numbers = [(text, rng.gauss(s, noise)) for text, s in zip(texts, signals, strict=True)]
        report = self._judged(("text", "label"), numbers)
        yield {"task": "numbers", "best possible": "0.866", "Google's": f"{report.pearson:.3f}"}

    def _judged(self, header: tuple[str, ...], rows: list[Any]) -> Any:
        path = self.folder / "task.csv"
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        return evaluate_task({"": GOOGLE}, path, learning_rates=[5e-4], progress=False)[""]

    def _pretrained(self, flags: str) -> str:
        valid = f"--validation_file={self.data / 'en_valid.txt'}"
        return self._run(f"{flags} --max_seq_length 64", self.data / "en_train.txt", valid)

    def _run(self, flags: str, corpus: Path, *more: str) -> str:
        out = str(self.folder / str(len(list(self.folder.iterdir()))))
        quiet = ["--save_strategy=no", "--disable_tqdm=true", "--preprocessing_num_workers=1"]
        with contextlib.redirect_stdout(io.StringIO()):
            train([*flags.split(), f"--train_file={corpus}", f"--output_dir={out}", *quiet, *more])
        return out

    def _rows(self, models: dict[str, Any]) -> Rows:
        reports = {name: judge(task, models, FINE_TUNING) for name, task in self.tasks.items()}
        for model in models:
            row = {"model": model}
            for name, report in reports.items():
                change = report.differences.get(model)
                row[name] = f"{report[model].accuracy:.1%}"
                row[f"{name}, against the first"] = f"{change.accuracy:+.1%}" if change else ""
            yield row


def _untrained(like: str) -> tuple[Any, Any]:
    set_seed(0)
    model = AutoModel.from_config(AutoConfig.from_pretrained(like))
    return model, AutoTokenizer.from_pretrained(like)


def main() -> None:
    parts = ["scratch", "adaptation", "masking", "entities", "pairs_and_numbers"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The corpora and the tasks.")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    flags = parser.parse_args()
    with TemporaryDirectory() as folder:
        bench = Bench(flags.data, Path(folder))
        for part in flags.only:
            print(f"\n## {part}\n")
            print_table(getattr(bench, part)())


if __name__ == "__main__":
    main()
