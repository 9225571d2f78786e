"""What wrote `version_4/`. It runs on release 0.4.0 only, and its results are never regenerated.

PYTHONPATH=CHECKOUT:CHECKOUT/tests python write_version_4.py FOLDER
"""

import json
import os
import shutil
import sys
from pathlib import Path

from support import toy_collator, toy_rows, toy_text, write_lines

from mlm_collator import MLMTrainer, pretrain

SMALL = "hidden_size=8,intermediate_size=16,num_hidden_layers=1,max_position_embeddings=16"
COMMON = "--train_file a.txt b.txt --use_cpu --max_seq_length=16 --max_steps=8 --save_steps=4"
NEW = f"{COMMON} --config_overrides={SMALL}"
RUNS = {
    "muon": f"{NEW} --per_device_train_batch_size=4",
    "stream": f"{NEW} --streaming --per_device_train_batch_size=34",
    "packed": f"{NEW} --packing --file_weights 0.7 0.3 --per_device_train_batch_size=4",
    "adapted": f"{COMMON} --model_name_or_path=model --per_device_train_batch_size=4",
}
FINISHED = {"muon": "model", "adapted": "adapted_model"}


def write_json(path, content):
    Path(path).write_text(json.dumps(content) + "\n")


def collators():
    """Its fixed masks depend on the protected text, which they did not in format 3."""
    examples = [*toy_rows(6, 8, 12), *toy_rows(4, 30, 50)]
    collator = toy_collator(no_mask_tokens=range(4, 30))
    collator.save_pretrained("collators/protected")
    by_epoch = collator.per_epoch(5)
    by_epoch.set_epoch(2)
    views = {"fixed": collator.fixed(3), "epoch": by_epoch}
    batches = {
        key: {column: values.tolist() for column, values in view(examples).items()}
        for key, view in views.items()
    }
    write_json("collators/protected/batches.json", {"examples": examples, **batches})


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
