"""A loop on several ranks that resumes exactly. Stop it at any time, and start it again.

accelerate launch --config_file docs/accelerate/cpu.yaml accelerate_loop.py [FILE, a text a line]
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import AutoModelForMaskedLM, AutoTokenizer

from mlm_collator import MLMCollator, fast_model
from mlm_collator.corpus.builtin import paragraphs

NAME = "google/bert_uncased_L-2_H-128_A-2"
FOLDER = Path("loop")
STEPS, SAVE_EVERY, BATCH_SIZE = 100, 25, 16

# Ranks on a CPU would otherwise each train alone.
accelerator = Accelerator(cpu=not torch.accelerator.is_available())
set_seed(0, device_specific=True)

lines = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines() if sys.argv[1:] else paragraphs()
texts = [line for line in lines if line.strip()]
tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=128)))
rows = rows.add_column("example_number", range(len(rows)))  # so that copies get their own masks

# A mask now depends only on the seed, the epoch and the example, so there is no state to save.
collator = MLMCollator(tokenizer).per_epoch(seed=0)
model = fast_model(AutoModelForMaskedLM.from_pretrained(NAME)).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
model, optimizer = accelerator.prepare(model, optimizer)


def loader_for(epoch: int) -> DataLoader:
    collator.set_epoch(epoch)
    shuffled = rows.shuffle(seed=epoch, keep_in_memory=True)
    # With a generator of its own, starting the loader draws nothing from dropout's.
    loader = DataLoader(shuffled, BATCH_SIZE, collate_fn=collator, generator=torch.Generator())
    return accelerator.prepare(loader)


step = max((int(path.parent.name) for path in FOLDER.glob("*/complete")), default=0)
if step:
    accelerator.load_state(FOLDER / str(step))
    accelerator.print(f"Resuming after step {step}.")

steps_per_epoch = len(loader_for(0))
while step < STEPS:
    epoch, seen = divmod(step, steps_per_epoch)
    for batch in accelerator.skip_first_batches(loader_for(epoch), seen):
        # Ranks have different numbers of targets, and DDP will average their losses.
        targets_per_rank = accelerator.gather((batch["labels"] != -100).sum()).float().mean()
        loss = model(**batch, num_items_in_batch=targets_per_rank).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

        step += 1
        if step % SAVE_EVERY == 0:
            accelerator.save_state(FOLDER / str(step), safe_serialization=False)
            mean_loss = accelerator.reduce(loss, "mean")  # which waits for every rank's files
            accelerator.print(f"step {step}: loss {mean_loss:.6f}")
            (FOLDER / str(step) / "complete").touch()
        if step == STEPS:
            break

# DDP keeps the ranks' threads alive, and on a CPU those can abort the process as it exits.
model, optimizer = accelerator.free_memory(model, optimizer)
accelerator.end_training()
