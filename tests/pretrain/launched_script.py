"""train.py, with a note from each rank of what it trained, prepared and wrote."""

import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import faults
import torch
from support import weights
from transformers import PreTrainedModel

from mlm_collator import MLMTrainer
from mlm_collator.corpus import prepare
from mlm_collator.pretrain import main
from mlm_collator.pretrain.setup import tokenizer

calls, trainers = Counter(), []


def count(owner, name):
    original = getattr(owner, name)

    def counted(*args, **kwargs):
        calls[name] += 1
        return original(*args, **kwargs)

    setattr(owner, name, counted)


if __name__ == "__main__":
    rank = int(os.environ.get("RANK", 0))
    count(tokenizer, "train")
    count(prepare, "_windows")
    count(prepare, "_write")
    count(PreTrainedModel, "save_pretrained")
    faults.signal_in_step(signal.SIGTERM, int(os.environ.get("STOP_AT", 0)), 1, rank)
    train = MLMTrainer.train
    MLMTrainer.train = lambda self, *args: trainers.append(self) or train(self, *args)
    try:
        main(sys.argv[1:])
    finally:
        report = {"calls": calls, "weights": weights(trainers[0].model).tolist()}
        report["threads"] = torch.get_num_threads()
        Path(f"rank-{rank}.json").write_text(json.dumps(report))
