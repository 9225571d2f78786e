"""A small run with dropout over several epochs, and a record of the batches that it saw."""

import datasets
from support import (
    numbered,
    tiny_model,
    toy_collator,
    toy_rows,
    training_arguments,
    unpadded,
    with_words,
)
from torch.utils.data import DataLoader
from transformers import Trainer

from mlm_collator import MaskingCallback, MLMTrainer
from mlm_collator.training.dataloader import NumberedStream

ROWS = with_words(toy_rows(24))


def make_trainer(folder, *, stream=False, stock=False, options=None, dropout=0.1, **settings):
    """`trainer.seen` holds (step, inputs, labels) for each row trained on."""

    class Recording(Trainer if stock else MLMTrainer):
        def training_step(self, model, inputs, *rest):
            self.seen += [(self.state.global_step, *row) for row in unpadded(inputs)]
            return super().training_step(model, inputs, *rest)

    rows, collator = datasets.Dataset.from_list(ROWS), toy_collator(**options or {})
    if stream:  # one shard, which two ranks must both read
        rows = datasets.IterableDataset.from_generator(_shards, gen_kwargs={"parts": [(0, 24)]})
        rows = rows.shuffle(0, buffer_size=4)
    defaults = {"max_steps": 14, "per_device_train_batch_size": 4, "learning_rate": 1e-2}
    args = training_arguments(
        folder, **defaults | {"save_strategy": "steps", "save_steps": 1} | settings
    )
    callbacks = [MaskingCallback(collator)] if stock else None
    trainer = Recording(
        tiny_model(dropout=dropout), args, collator, rows, rows, callbacks=callbacks
    )
    trainer.seen = []
    return trainer


def masks_of_epoch(trainer, seed, epoch):
    """What the rows should get. A stream's are numbered in the order that this epoch reads them."""
    rows, workers = ROWS, trainer.args.dataloader_num_workers
    if isinstance(trainer.train_dataset, datasets.IterableDataset):
        trainer.train_dataset.set_epoch(epoch)
        loader = DataLoader(NumberedStream(trainer.train_dataset), None, num_workers=workers)
        rows = [row | {"example_number": number} for number, row in loader]
    peer = toy_collator().per_epoch(seed)
    peer.set_epoch(epoch)
    return sorted(unpadded(peer(numbered(rows) if rows is ROWS else rows)))


def _shards(parts):
    for start, end in parts:
        yield from ROWS[start:end]
