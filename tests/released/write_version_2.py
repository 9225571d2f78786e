"""What wrote `version_2/`. It runs on commit a658a3e only, and its results are never regenerated.

PYTHONPATH=CHECKOUT:CHECKOUT/tests python write_version_2.py FOLDER
"""

import json
import os
import shutil
import sys
from pathlib import Path

import datasets
from support import toy_collator, toy_rows, toy_spans, toy_text, toy_tokenizer, unpadded, with_words

from mlm_collator import DiffusionCollator, MLMCollator, MLMTrainer, pack_dataset, pretrain

SMALL = "hidden_size=8,intermediate_size=16,num_hidden_layers=1,max_position_embeddings=16"
COMMON = "--train_file a.txt b.txt --use_cpu --max_seq_length=16 --max_steps=8 --save_steps=4"
RUNS = {
    "muon": f"{COMMON} --config_overrides={SMALL} --per_device_train_batch_size=4",
    "stream": f"{COMMON} --config_overrides={SMALL} --streaming --per_device_train_batch_size=34",
    "classic": f"{COMMON} --config_overrides={SMALL} --per_device_train_batch_size=4 "
    "--recipe=classic",
    "lora": f"{COMMON} --model_name_or_path=model --lora_rank=2 --per_device_train_batch_size=4",
}


def write_json(path, content):
    Path(path).write_text(json.dumps(content) + "\n")


def collators():
    rows = with_words([*toy_rows(6, 8, 12), *toy_rows(2, 30, 50)])
    texts = toy_tokenizer()([*toy_text(6), " ".join(toy_text(5))])["input_ids"]
    saved = {
        "mlm": (toy_collator(unit="span"), rows),
        "weighted": (toy_collator(token_weights={5: 9.0, (6, 7): 3.0}), rows),
        "tokenizer": (MLMCollator(toy_tokenizer(), unit="word").fixed(3), texts),
        "diffusion": (toy_collator(cls=DiffusionCollator), rows),
        "span_corruption": (toy_spans(), rows),
    }
    for name, (collator, examples) in saved.items():
        collator.save_pretrained(f"collators/{name}")
        by_epoch = collator.per_epoch(5)
        by_epoch.set_epoch(2)
        views = {"fixed": collator.fixed(3), "epoch": by_epoch}
        batches = {
            key: {column: values.tolist() for column, values in view(examples).items()}
            for key, view in views.items()
        }
        write_json(f"collators/{name}/batches.json", {"examples": examples, **batches})


def packed():
    rows = pack_dataset(datasets.Dataset.from_list(toy_rows(24, 3, 40)), 64)
    rows.save_to_disk("packed")
    write_json("packed.json", unpadded(toy_collator().fixed(3)(list(rows))))


def runs():
    """Each run's checkpoint of step 4, and what the unbroken run did after it."""
    from mlm_collator.commands.train.checkpoints import Record

    for name, lines in {"a.txt": toy_text(200), "b.txt": toy_text(100, seed=1)}.items():
        Path(name).write_text("\n".join(lines) + "\n")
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
        shutil.move("out", "model") if name == "muon" else shutil.rmtree("out")

    # An adapter names its base by an absolute path, which would lead nowhere on another machine.
    adapter = Path("lora/checkpoint-4")
    for file in (adapter / "adapter_config.json", adapter / "README.md"):
        file.write_text(file.read_text().replace(str(Path("model").resolve()), "model"))
    record = Record.read(adapter)
    (adapter / "mlm_run.json").unlink()
    record.write(adapter)


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    for write in (collators, packed, runs):
        write()
