"""What wrote `version_3/`. It runs on release 0.3.0 only, and its results are never regenerated.

PYTHONPATH=CHECKOUT:CHECKOUT/tests python write_version_3.py FOLDER
"""

import json
import os
import shutil
import sys
from pathlib import Path

from support import toy_rows, toy_spans, toy_text, write_lines

from mlm_collator import MLMTrainer, pretrain

SMALL = "hidden_size=8,intermediate_size=16,num_hidden_layers=1,max_position_embeddings=16"
COMMON = "--train_file a.txt b.txt --use_cpu --max_seq_length=16 --max_steps=8 --save_steps=4"
RUNS = {
    "muon": f"{COMMON} --config_overrides={SMALL} --per_device_train_batch_size=4",
    "stream": f"{COMMON} --config_overrides={SMALL} --streaming --per_device_train_batch_size=34",
    "adapted": f"{COMMON} --model_name_or_path=model --per_device_train_batch_size=4",
}
FINISHED = {"muon": "model", "adapted": "adapted_model"}
STOP = 9


def write_json(path, content):
    Path(path).write_text(json.dumps(content) + "\n")


def collators():
    examples = [*toy_rows(6, 8, 12), *toy_rows(4, 30, 50)]
    saved = {
        "ul2": toy_spans(denoisers="ul2", mode_prefixes={"R": [7, 8]}),
        "bart": toy_spans(denoisers="bart", full_stop_ids=[STOP]),
        "mixture": toy_spans(denoisers=[{"rate": 0.15, "weight": 3}, {"rate": 0.5}]),
    }
    for name, collator in saved.items():
        collator.save_pretrained(f"collators/{name}")
        by_epoch = collator.per_epoch(5)
        by_epoch.set_epoch(2)
        views = {"fixed": collator.fixed(3), "epoch": by_epoch}
        batches = {
            key: {column: values.tolist() for column, values in view(examples).items()}
            for key, view in views.items()
        }
        write_json(f"collators/{name}/batches.json", {"examples": examples, **batches})


def runs():
    """Each run's checkpoint of step 4, and what the unbroken run did after it."""
    write_lines(Path("a.txt"), toy_text(200))
    write_lines(Path("b.txt"), toy_text(100, seed=1))
    batches, step = [], MLMTrainer.training_step

    def noted(trainer, model, inputs, *args, **kwargs):
        batches.append(inputs["input_ids"].tolist())
        return step(trainer, model, inputs, *args, **kwargs)

    MLMTrainer.training_step = noted
    for name, flags in RUNS.items():
        pretrain.main([*flags.split(), "--output_dir=out"])
        results = json.loads(Path("out/all_results.json").read_text())
        scores = {key: value for key, value in results.items() if key.endswith(("loss", "targets"))}
        Path(name).mkdir()
        write_json(f"{name}/run.json", {"flags": flags, "batches": batches[-4:], "scores": scores})
        shutil.move("out/checkpoint-4", name)
        shutil.rmtree("out/checkpoint-8")
        if name in FINISHED:
            shutil.move("out", FINISHED[name])
        else:
            shutil.rmtree("out")


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    collators()
    runs()
