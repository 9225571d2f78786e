"""A stream resumes from its saved position, without reading what came before."""

import json

import datasets
import pytest
from runs import make_trainer
from support import toy_collator, toy_rows, toy_spans, weights

from mlm_collator import DiffusionCollator
from mlm_collator.collators.guards import unguarded
from mlm_collator.training import streaming
from mlm_collator.training.dataloader import EvaluationCollate

ROWS = toy_rows(400, 4, 8)


def counted_stream(read):
    def rows(parts):
        for part in parts:
            yield from ({"n": n} for n in range(50 * part, 50 * part + 50))

    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"parts": list(range(8))})
    return stream.map(lambda row: read.append(row["n"]) or ROWS[row["n"]], remove_columns="n")


def trainer_on(stream, folder, **settings):
    sizes = {"max_steps": 30, "per_device_train_batch_size": 16, "save_steps": 5}
    trainer = make_trainer(folder, **sizes | settings)
    trainer.train_dataset = stream
    return trainer


def resumed_like(whole, stream, folder, step, **settings):
    resumed = trainer_on(stream, folder / "resumed", **settings)
    resumed.train(str(folder / f"checkpoint-{step}"))
    assert resumed.seen == [row for row in whole.seen if row[0] >= step]
    assert weights(resumed.model).equal(weights(whole.model))


@pytest.mark.parametrize(
    "collator",
    [
        toy_collator(label_pad="pad"),
        toy_collator(cls=DiffusionCollator),
        toy_spans(),
        toy_spans(infilling=True),
    ],
)
def test_the_rows_that_fill_up_an_evaluation_have_no_target(collator):
    rows = [row | {"labels": row["input_ids"]} for row in ROWS[:3]]
    batch = EvaluationCollate(collator, None)(list(streaming.EvenStream(rows, 5)))
    assert (unguarded(batch)["labels"] != -100).any(1).tolist() == [True] * 3 + [False] * 2


@pytest.mark.slow
def test_a_resume_maps_a_bounded_number_of_rows_again(tmp_path):
    read = []
    whole = trainer_on(counted_stream(read), tmp_path)
    whole.train()
    for step in (10, 20, 25):  # the last is at the very end of a pass
        read.clear()
        resumed_like(whole, counted_stream(read), tmp_path, step)
        assert 64 <= len(read) - 16 * (30 - step) <= 128


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.slow
def test_workers_carry_on_in_their_turn(tmp_path):
    workers = {"dataloader_num_workers": 3, "max_steps": 28, "save_steps": 1}
    whole = trainer_on(counted_stream([]), tmp_path, **workers)
    whole.train()
    for step in (7, 23):
        resumed_like(whole, counted_stream([]), tmp_path, step, **workers)


@pytest.mark.slow
def test_a_shuffle_buffer_is_found_out_and_replayed(tmp_path):
    stream = counted_stream([]).shuffle(0, buffer_size=30)
    whole = trainer_on(stream, tmp_path)
    whole.train()
    with pytest.warns(UserWarning, match="shuffle buffer.*first 240 rows"):
        resumed_like(whole, stream, tmp_path, 15)


def test_other_readers_start_the_next_pass_and_say_so(tmp_path):
    trainer_on(counted_stream([]), tmp_path, max_steps=5).train()
    resumed = trainer_on(counted_stream([]), tmp_path, max_steps=10, dataloader_num_workers=2)
    with pytest.warns(UserWarning, match="now by 1 of 2. So it starts its next pass"):
        resumed.train(True)
    state = json.loads((tmp_path / "checkpoint-10" / "trainer_state.json").read_text())
    assert state["stateful_callbacks"][streaming.STREAM_STATE]["epoch"] == 1
    assert not resumed.args.ignore_data_skip


@pytest.mark.slow
def test_a_checkpoint_that_notes_no_place_is_replayed(tmp_path, monkeypatch):
    """As those of version 0.1 are."""
    whole = trainer_on(counted_stream([]), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(streaming, "can_shard", lambda *_: False)
        whole.train()
    assert not list(tmp_path.glob("*/stream_state*"))
    resumed_like(whole, counted_stream([]), tmp_path, 15)
