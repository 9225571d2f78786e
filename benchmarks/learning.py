"""How much a new model learns from the same text, by recipe. All of it takes two or three hours.

`python -m benchmarks.learning --help` can also run single rows, and draws loss against time.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import (
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

from mlm_collator import MLMTrainer, score
from mlm_collator.models.loading import load_masked_lm, tokenizer_of
from mlm_collator.models.scratch.attention_init import start_locally
from mlm_collator.pretrain import main as train
from mlm_collator.pretrain.arguments import parse
from mlm_collator.pretrain.report import scores
from mlm_collator.pretrain.setup.build import set_up

from .results import print_table
from .runs import in_new_process

ENGLISH, ARABIC = (
    f"--train_file {{data}}/{code}_train.txt --validation_file {{data}}/{code}_valid.txt"
    for code in ("en", "ar")
)
SCHEDULE = "--rate_schedule 0:0.4 1:0.2"
PAIRED = {
    "tiny": f"{ENGLISH} --max_steps 2000",
    "tiny, 8,000 steps": f"{ENGLISH} --max_steps 8000",
    "Arabic": f"{ARABIC} --max_steps 500",
    "no arguments": "",
    "RoBERTa": f"{ENGLISH} --max_steps 300 --model_type roberta",
    "ModernBERT": f"{ENGLISH} --max_steps 300 --model_type modernbert",
}
RUNS = {
    **PAIRED,
    **{f"{name}, classic": flags for name, flags in PAIRED.items()},
    **{f"tiny, seed {seed}": f"{PAIRED['tiny']} --seed {seed}" for seed in (1, 2)},
    "tiny, 400 steps": f"{ENGLISH} --max_steps 400",
    "tiny, schedule": f"{PAIRED['tiny']} {SCHEDULE}",
    "mini, schedule": f"{ENGLISH} --max_steps 1000 --model_size mini {SCHEDULE}",
    "stock": f"{ENGLISH} --max_steps 600",
}
DRAWN = {"stock": "stock BERT and Trainer", "tiny, classic": "classic recipe", "tiny": "default"}
ON_BLIMP = ("tiny", "tiny, classic", "mini, schedule")


def _run(name: str, data: Path) -> dict[str, Any]:
    """With a cache of its own, so that the time includes the tokenizer and the rows."""
    began = sum(os.times()[:4])
    times: dict[type, list[float]] = {}  # by optimizer, as ours steps others within it

    def note(optimizer: Any, *_: Any) -> None:
        times.setdefault(type(optimizer), []).append(sum(os.times()[:4]) - began)

    register_optimizer_step_post_hook(note)
    with TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        flags = [word.format(data=data) for word in RUNS[name].split()]
        flags += [f"--output_dir={folder}/out", f"--cache_dir={folder}", "--max_seq_length=64"]
        flags += ["--preprocessing_num_workers=1", "--save_strategy=no", "--disable_tqdm=true"]
        run = _stock if name == "stock" else _classic if name.endswith("classic") else _ours
        result = run(flags, Path(folder, "out"))
        if name in ON_BLIMP:
            result["blimp"] = _blimp(f"{folder}/out", data)
    seconds = min(times.values(), key=len)
    curve = [(seconds[e["step"] - 1], e["loss"]) for e in result.pop("history") if "loss" in e]
    return result | {"seconds": seconds[-1], "curve": curve}


def _ours(flags: list[str], out: Path) -> dict[str, Any]:
    train(flags)
    found, state = (
        json.loads((out / f"{n}.json").read_bytes()) for n in ("all_results", "trainer_state")
    )
    gain = found["baseline_masked_loss"] - found["eval_masked_loss"]
    return {"gain": gain, "history": state["log_history"]}


def _classic(flags: list[str], out: Path) -> dict[str, Any]:
    """The same rows, with random embeddings, attention that starts at the neighbours, and AdamW."""
    job = parse(flags)
    setup = set_up(job, None)
    set_seed(job.training.seed)
    model, rows = type(setup.model)(setup.model.config), setup.corpus
    assert setup.log_frequencies is not None
    start_locally(model, setup.log_frequencies)
    job.training.learning_rate = 2e-3
    trainer = MLMTrainer(model, job.training, setup.collator, rows.train, rows.validation)
    trainer.train()
    trainer.save_model(str(out))
    found = scores.score(trainer, setup).flat()
    gain = found["baseline_masked_loss"] - found["eval_masked_loss"]
    return {"gain": gain, "history": trainer.state.log_history}


def _stock(flags: list[str], out: Path) -> dict[str, Any]:
    """The same rows and sizes, with transformers' own starting weights, collator and Trainer."""
    job = parse(flags)
    setup = set_up(job, None)
    shared = (
        "max_steps",
        "per_device_train_batch_size",
        "logging_steps",
        "warmup_steps",
        "use_cpu",
    )
    args = TrainingArguments(
        str(out),
        learning_rate=2e-3,
        save_strategy="no",
        disable_tqdm=True,
        **{name: getattr(job.training, name) for name in shared},
    )
    collator = DataCollatorForLanguageModeling(setup.collator.tokenizer)
    trainer = Trainer(BertForMaskedLM(setup.model.config), args, collator, setup.corpus.train)
    trainer.train()
    return {"history": trainer.state.log_history}


def _blimp(model: str, data: Path) -> float:
    lines = (data / "blimp.tsv").read_text(encoding="utf-8").splitlines()[1::3]
    texts = [text for line in lines for text in line.split("\t")[1:]]
    scored = score(load_masked_lm(model), tokenizer_of(model), texts, progress=False)
    return float(np.greater(*scored.log_likelihoods.reshape(-1, 2).T).mean())


def _draw(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, label in DRAWN.items():
        axes.plot(*np.transpose(results[name]["curve"]), label=label)
    axes.set(xlabel="seconds on one CPU thread, preparation included", xlim=0)
    axes.set_ylabel("training loss (nats)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The corpora.")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), metavar="RUN")
    parser.add_argument("--keep", type=Path, help="A folder of results, which are not run again.")
    parser.add_argument("--chart", type=Path, help="Where to draw loss against time.")
    flags = parser.parse_args()
    results: dict[str, Any] = {}

    def row(name: str) -> dict[str, str]:
        file = flags.keep and flags.keep / f"{name}.json"
        kept = json.loads(file.read_bytes()) if file and file.exists() else None
        result = results[name] = kept or in_new_process(_run, name, flags.data.resolve())
        if file:
            file.write_text(json.dumps(result))
        styles = {"gain": ".2f", "seconds": ".0f", "blimp": ".1%"}
        return {"run": name} | {
            k: format(result[k], s) if k in result else "" for k, s in styles.items()
        }

    if flags.keep:
        flags.keep.mkdir(exist_ok=True)
    print_table(map(row, dict.fromkeys([*flags.only, *(DRAWN if flags.chart else ())])))
    if flags.chart:
        _draw(results, flags.chart)


if __name__ == "__main__":
    main()
