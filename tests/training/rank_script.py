"""What each rank of test_ranks.py runs. It writes what it saw, and the test judges."""

import json
import sys
from itertools import accumulate, pairwise
from pathlib import Path

import datasets
import torch
import transformers
from accelerate import Accelerator
from runs import ROWS, make_trainer
from support import toy_collator, weights
from torch.utils.data import DataLoader

from mlm_collator.pretrain import distributed


def fingerprint(trainer):
    return weights(trainer.model).tolist()


def matrix_cell(folder, ranks, **cell):
    cell |= {"per_device_train_batch_size": 4 // ranks, "per_device_eval_batch_size": 5}
    cell["dropout"] = 0.0 if cell["stream"] and transformers.__version__ < "5" else 0.1
    whole = make_trainer(folder, **cell)
    metrics = whole.evaluate()  # first, which leaves a stock Trainer's ranks unsynchronised
    whole.train()
    whole.accelerator.wait_for_everyone()
    resumed = make_trainer(folder / "resumed", **cell)
    resumed.train(str(folder / "checkpoint-8"))
    seen = {"seen": whole.seen, "weights": fingerprint(whole), "resumed": fingerprint(resumed)}
    return seen | {"loss": metrics["eval_loss"], "targets": metrics["eval_targets"]}


def one_step(folder, ranks):
    settings = {
        "max_steps": 1,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 1,
    }
    trainer = make_trainer(folder, dropout=0, per_device_train_batch_size=12 // ranks, **settings)
    return {"loss": trainer.train().training_loss, "weights": fingerprint(trainer)}


def uneven_shares(folder, sizes, **settings):
    """A stream of one shard for each rank, of these sizes, and the rows that this rank read."""
    read, bounds = [], [0, *accumulate(sizes)]

    def rows(spans):
        for start, end in spans:
            yield from (read.append(at) or ROWS[at] for at in range(start, end))

    spans = {"spans": list(pairwise(bounds))}
    settings |= {"per_device_train_batch_size": 2, "max_steps": 12, "save_steps": 4}
    whole, resumed = (make_trainer(place, **settings) for place in (folder, folder / "resumed"))
    whole.train_dataset = datasets.IterableDataset.from_generator(rows, gen_kwargs=spans)
    resumed.train_dataset = whole.train_dataset
    whole.train()
    whole.accelerator.wait_for_everyone()
    resumed.train(str(folder / "checkpoint-4"))
    ends = {"weights": fingerprint(whole), "resumed": fingerprint(resumed)}
    return ends | {"read": sorted(set(read)), "seen": whole.seen}


def hand_written_loop():
    masks = []
    for workers in (0, 2):
        torch.manual_seed(0)
        loader = DataLoader(
            [ROWS[0]["input_ids"] * 9] * 4, collate_fn=toy_collator(seed=7), num_workers=workers
        )
        masks += [batch["labels"].tolist() for batch in Accelerator(cpu=True).prepare(loader)]
    return masks


if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), int(sys.argv[2])
    results = {"step": one_step(folder / "step", ranks), "alone": hand_written_loop()}
    for stream in (False, True):
        for workers in (0, 2):
            name = f"{'stream' if stream else 'map'}-{workers}"
            results[name] = matrix_cell(
                folder / name, ranks, stream=stream, dataloader_num_workers=workers
            )
    if ranks == 2:
        schedule = {
            "options": {"rate_schedule": {0: 0.5, 1: 0.2}},
            "gradient_accumulation_steps": 2,
        }
        results["uneven"] = uneven_shares(folder / "uneven", [3, 17])
        results["empty"] = uneven_shares(folder / "empty", [20, 0], **schedule)
    (folder / f"rank-{Accelerator(cpu=True).process_index}.json").write_text(json.dumps(results))
    distributed.close()
