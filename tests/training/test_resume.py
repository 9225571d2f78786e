"""A mask depends on seed, epoch and example, so a resumed run ends as an unbroken one."""

import signal

import datasets
import pytest
import transformers
from ranks import FORKS
from runs import ROWS, make_trainer, masks_of_epoch
from support import (
    tiny_model,
    toy_collator,
    toy_rows,
    toy_trainer,
    training_arguments,
    weights,
)
from transformers import Trainer

from mlm_collator import MaskingCallback

WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = WORKERS | {"dataloader_persistent_workers": True}
# Transformers 4 restores dropout's generator only within a stream's first pass.
STREAM = {"stream": True, "dropout": 0.0 if transformers.__version__ < "5" else 0.1}
SCHEDULE = {"rate_schedule": {0: 0.5, 1: 0.1}}


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, PERSISTENT, {"stream": True}, {"stream": True} | PERSISTENT]
)
def test_each_epoch_has_the_masks_of_its_seed_and_number(tmp_path, stock, settings):
    trainer = make_trainer(
        tmp_path, stock=stock, max_steps=18, seed=9, save_strategy="no", **settings
    )
    trainer.train()
    for epoch in range(3):
        seen = [row[1:] for row in trainer.seen[24 * epoch : 24 * epoch + 24]]
        assert sorted(seen) == masks_of_epoch(trainer, 9, epoch)


@pytest.mark.parametrize(
    ("stock", "form", "settings"),
    [
        (False, "list", {}),
        (False, "dataset", WORKERS),
        (False, "selected", {}),
        (False, "stream", WORKERS),
        (False, "dataset", {"options": {"rate_schedule": {0: 0.15}}}),
        (True, "dataset", {}),
        (True, "stream", {}),
    ],
    ids=str,
)
def test_each_copy_of_a_row_has_a_mask_of_its_own(tmp_path, stock, form, settings):
    trainer = make_trainer(tmp_path, stock=stock, max_steps=10, save_strategy="no", **settings)
    copies = toy_rows(1, 100, 100) * 40
    table = datasets.Dataset.from_list(copies)
    forms = {"list": copies, "selected": table.select([0] * 40), "dataset": table}
    trainer.train_dataset = (forms | {"stream": table.to_iterable_dataset(2)})[form]
    trainer.train()
    assert len({str(labels) for _, _, labels in trainer.seen}) == 40


@pytest.mark.parametrize(
    ("first", "changes"),
    [
        ({}, WORKERS),
        (PERSISTENT | {"eval_strategy": "steps", "eval_steps": 3}, {}),
        ({"gradient_accumulation_steps": 4}, {}),
        ({"stock": True}, PERSISTENT),
        ({"options": {"unit": "span", "strategy": "labml", "label_pad": "pad"}}, {}),
        ({"options": {"unit": "word"} | SCHEDULE} | WORKERS, {"dataloader_num_workers": 0}),
        (STREAM, {}),
        (STREAM | PERSISTENT, {}),
        (STREAM | {"gradient_accumulation_steps": 2, "options": SCHEDULE}, {}),
        (STREAM | {"gradient_accumulation_steps": 4}, {}),
        (STREAM | {"stock": True}, {}),
    ],
    ids=str,
)
def test_a_resumed_run_sees_the_same_masks_and_ends_with_the_same_bits(tmp_path, first, changes):
    whole = make_trainer(tmp_path / "whole", save_steps=2, **first)
    whole.train()
    for step in (4, 6, 8, 12):  # in the first epoch, at its end, in the second, and at its end
        resumed = make_trainer(tmp_path / f"from-{step}", save_steps=99, **first | changes)
        resumed.train(str(tmp_path / "whole" / f"checkpoint-{step}"))
        assert resumed.seen == [row for row in whole.seen if row[0] >= step], step
        assert weights(resumed.model).equal(weights(whole.model)), step


def test_a_stream_can_be_resumed_twice(tmp_path):
    whole, once, twice = (make_trainer(tmp_path / name, **STREAM) for name in "abc")
    whole.train()
    once.train(str(tmp_path / "a" / "checkpoint-7"))
    twice.train(str(tmp_path / "b" / "checkpoint-13"))
    assert weights(twice.model).equal(weights(whole.model))


def train_until_killed(folder):
    class Kill(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 10:
                signal.raise_signal(signal.SIGKILL)

    trainer = make_trainer(folder, save_steps=4)
    trainer.add_callback(Kill())
    trainer.train()


def test_a_killed_process_resumes_to_the_same_bits(tmp_path):
    killed = FORKS.Process(target=train_until_killed, args=[tmp_path / "killed"])
    killed.start()
    killed.join(300)
    assert killed.exitcode == -signal.SIGKILL
    whole, resumed = make_trainer(tmp_path / "whole"), make_trainer(tmp_path / "killed", **WORKERS)
    whole.train()
    resumed.train(resume_from_checkpoint=True)
    assert resumed.seen[0][0] == 8
    assert weights(resumed.model).equal(weights(whole.model))


def test_the_callback_refuses_what_only_mlm_trainer_can_do(tmp_path):
    collator = toy_collator(**SCHEDULE)
    callbacks = [MaskingCallback(collator)]
    with pytest.raises(ValueError, match="Only MLMTrainer follows"):
        Trainer(
            tiny_model(), training_arguments(tmp_path), collator, ROWS, callbacks=callbacks
        ).train()
    assert (
        toy_trainer(tmp_path, None, collator, ROWS, {"callbacks": callbacks}).train().global_step
        == 9
    )


def test_the_callback_must_be_given_the_trainers_collator(tmp_path):
    callbacks = [MaskingCallback(toy_collator())]
    with pytest.raises(ValueError, match="same object"):
        Trainer(
            tiny_model(), training_arguments(tmp_path), toy_collator(), ROWS, callbacks=callbacks
        ).train()


def test_mlm_trainer_leaves_the_users_collator_as_it_was(tmp_path):
    trainer = make_trainer(tmp_path, options={"seed": 1} | SCHEDULE, save_strategy="no")
    before = vars(trainer.data_collator).copy()
    trainer.train()
    trainer.evaluate()
    assert vars(trainer.data_collator) == before
    assert trainer.data_collator.randomness.calls == 0
