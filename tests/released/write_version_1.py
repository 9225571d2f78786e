"""What wrote `version_1/`. It runs on commit cfd3461 only, and its results are never regenerated.

PYTHONPATH=CHECKOUT:CHECKOUT/tests python write_version_1.py FOLDER
"""

import inspect
import json
import os
import shutil
import sys
from itertools import product
from pathlib import Path

import datasets
from support import (
    toy_collator,
    toy_rows,
    toy_text,
    toy_tokenizer,
    unpadded,
    with_words,
    write_lines,
)

import mlm_collator
from mlm_collator import MLMCollator, pretrain

TRAINING = [
    "--train_file=text.txt",
    "--use_cpu",
    "--max_seq_length=16",
    "--per_device_train_batch_size=8",
    "--max_steps=8",
    "--save_steps=4",
    "--unit=span",
]
SMALL = "hidden_size=8,intermediate_size=16,num_hidden_layers=1,max_position_embeddings=16"


def write_json(path, content):
    Path(path).write_text(json.dumps(content) + "\n")


def collators():
    rows = with_words([*toy_rows(6, 3, 12), *toy_rows(2, 30, 50)])
    texts = toy_tokenizer()([*toy_text(6), " ".join(toy_text(5))])["input_ids"]
    saved = {
        f"{strategy}-{unit}": (toy_collator(strategy=strategy, unit=unit), rows)
        for strategy, unit in product(("exact", "independent", "labml"), ("token", "word", "span"))
    }
    saved["tokenizer"] = MLMCollator(toy_tokenizer(), unit="span").fixed(3), texts
    for name, (collator, examples) in saved.items():
        collator.save_pretrained(f"collators/{name}")
        by_epoch = collator.per_epoch(5)
        by_epoch.set_epoch(2)
        masks = {"fixed": collator.fixed(3), "epoch": by_epoch}
        masks = {key: unpadded(view(examples)) for key, view in masks.items()}
        write_json(f"collators/{name}/masks.json", {"examples": examples, **masks})


def packed():
    rows = datasets.Dataset.from_list(toy_rows(24, 3, 40))
    mlm_collator.pack_dataset(rows, 64).save_to_disk("packed")


def checkpoint():
    write_lines(Path("text.txt"), toy_text(100))
    pretrain.main([*TRAINING, f"--config_overrides={SMALL}", "--output_dir=run"])
    shutil.move("run/checkpoint-4", "checkpoint-4")
    results = json.loads(Path("run/all_results.json").read_text())
    kept = {name: results[name] for name in ("eval_targets", "baseline_loss")}
    write_json("run.json", {"flags": TRAINING, **kept})
    shutil.rmtree("run")


def interface():
    from mlm_collator.inspection.command import _parser as inspection_parser
    from mlm_collator.pretrain.arguments import _parser as training_parser

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [[p.name, p.kind.name, repr(p.default)] for p in found]

    def flags(parser):
        return {
            flag: {"nargs": action.nargs, "choices": action.choices and list(action.choices)}
            for group in parser._action_groups
            if group.title != "TrainingArguments"
            for action in group._group_actions
            for flag in action.option_strings or [action.dest]
        }

    def attributes(value):
        kinds = [kind for kind in type(value).__mro__ if kind.__module__.startswith("mlm_")]
        names = {name for owner in (value, *kinds) for name in getattr(owner, "__dict__", ())}
        return sorted(name for name in names if not name.startswith("_"))

    collator, rows = MLMCollator(toy_tokenizer()), toy_rows(4, vocab_size=50)
    report = mlm_collator.audit(collator, rows)
    values = {
        "collator": collator,
        "options": collator.options,
        "vocabulary": collator.vocabulary,
        "mlm": mlm_collator.MLM(padding_token=0, mask_token=1, no_mask_tokens=[], n_tokens=9),
        "audit": report,
        "estimate": report.rate,
        "comparison": mlm_collator.audit({"one": collator}, rows),
        "explanation": mlm_collator.explain(collator, rows[0]),
    }
    public = {name: getattr(mlm_collator, name) for name in mlm_collator.__all__}
    methods = {
        f"MLMCollator.{name}": getattr(MLMCollator, name)
        for name in [*attributes(collator), "__call__"]
        if inspect.isroutine(getattr(MLMCollator, name, None))
        and callable(getattr(MLMCollator, name))
    }
    content = {
        "homes": {name: value.__module__ for name, value in public.items()},
        "parameters": {name: parameters(value) for name, value in (public | methods).items()},
        "attributes": {name: attributes(value) for name, value in values.items()},
        "flags": {"train": flags(training_parser()[0]), "inspect": flags(inspection_parser())},
    }
    write_json("interface.json", content)


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    for write in (collators, packed, checkpoint, interface):
        write()
