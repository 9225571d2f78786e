"""train.py, with a note from each rank of what it trained, prepared and wrote."""

import json
import os
from collections import Counter
from pathlib import Path

from support import weights

from mlm_collator import MLMTrainer
from mlm_collator.commands.train import main, tokenizer

calls, trainers = Counter(), []


def count(owner, name):
    original = getattr(owner, name)

    def counted(*args, **kwargs):
        calls[name] += 1
        return original(*args, **kwargs)

    setattr(owner, name, counted)


if __name__ == "__main__":
    from datasets.arrow_writer import ArrowWriter
    from transformers import PreTrainedModel

    count(tokenizer, "train")
    count(ArrowWriter, "finalize")
    count(PreTrainedModel, "save_pretrained")
    train = MLMTrainer.train
    MLMTrainer.train = lambda self, **kwargs: trainers.append(self) or train(self, **kwargs)
    main()
    report = {"calls": calls, "weights": weights(trainers[0].model).tolist()}
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(report))
