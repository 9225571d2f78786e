"""A small run with dropout over several epochs, and a record of the batches that it saw."""

import datasets
from support import tiny_model, toy_collator, toy_rows, training_arguments, unpadded, with_words
from transformers import Trainer

from mlm_collator import MaskingCallback, MLMTrainer

ROWS = with_words(toy_rows(24))


def make_trainer(folder, *, stream=False, stock=False, options=None, dropout=0.1, **settings):
    """`trainer.seen` holds (step, inputs, labels) for each row trained on."""

    class Recording(Trainer if stock else MLMTrainer):
        def training_step(self, model, inputs, *rest):
            self.seen += [(self.state.global_step, *row) for row in unpadded(inputs)]
            return super().training_step(model, inputs, *rest)

    rows, collator = datasets.Dataset.from_list(ROWS), toy_collator(**options or {})
    if stream:  # three uneven shards, which two ranks cannot split between them
        rows = datasets.IterableDataset.from_generator(
            _shards, gen_kwargs={"parts": [(0, 4), (4, 12), (12, 24)]}
        )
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


def _shards(parts):
    for start, end in parts:
        yield from ROWS[start:end]
