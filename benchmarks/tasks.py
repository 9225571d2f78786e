"""What pretraining and adaptation do for two tasks. All of it takes about 40 minutes."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoModel, AutoTokenizer, set_seed

from mlm_collator.corpus.readers.reading import Reading
from mlm_collator.evaluation.task import Task
from mlm_collator.evaluation.task_report import TaskDifference, TaskScore
from mlm_collator.pretrain import main as train

from .results import print_table

GOOGLE = "google/bert_uncased_L-2_H-128_A-2"
FINE_TUNING: dict[str, Any] = {"steps": 300, "learning_rates": [1.5e-3], "progress": False}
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
            data / "banking_train.csv", data / "banking_test.csv", Reading(), None, 10
        )
        tags = Task.read(data / "pos_train.jsonl", data / "pos_test.jsonl", Reading())
        self.tasks = {
            "intents": Task(intents.train, [], intents.test),
            "parts of speech": Task(tags.train[:500], [], tags.test),
        }

    def scratch(self) -> Rows:
        trained = self._pretrained("--max_steps 2000")
        results = json.loads(Path(trained, "all_results.json").read_bytes())
        gain = results["baseline_masked_loss"] - results["eval_masked_loss"]
        set_seed(0)
        untrained = AutoModel.from_config(AutoConfig.from_pretrained(trained))
        start = untrained, AutoTokenizer.from_pretrained(trained)
        return self._rows({"untrained": start, f"train.py, {gain:.2f} nats gained": trained})

    def adaptation(self) -> Rows:
        adapted = self._run(f"--model_name_or_path {GOOGLE}", self.data / "banking_train.csv")
        return self._rows({"Google's": GOOGLE, "adapted": adapted})

    def masking(self) -> Rows:
        steps = "--max_steps 500 --max_eval_samples 100"
        return self._rows(
            {name: self._pretrained(f"{steps} {flags}") for name, flags in MASKINGS.items()}
        )

    def honesty(self) -> Rows:
        """A model against itself, with three other seeds on each side in every trial."""
        settings: Any = FINE_TUNING | {"steps": 100, "learning_rates": [4.5e-3]}
        score = self.tasks["intents"].evaluate({"": GOOGLE}, seeds=60, **settings)[""]
        sides = [
            TaskScore(each, score.labels, score.sizes, 0)
            for each in np.split(score.predictions, 20)
        ]
        trials = [TaskDifference(("a", "b"), *sides[at : at + 2]) for at in range(0, 20, 2)]
        yield {"no clear difference": f"{sum(each.winner is None for each in trials)} of 10"}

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
        reports = {name: task.evaluate(models, **FINE_TUNING) for name, task in self.tasks.items()}
        for model in models:
            row = {"model": model}
            for name, report in reports.items():
                change = report.differences.get(model)
                row[name] = f"{report[model].accuracy:.1%}"
                row[f"{name}, against the first"] = f"{change.accuracy:+.1%}" if change else ""
            yield row


def main() -> None:
    parts = ["scratch", "adaptation", "masking", "honesty"]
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
