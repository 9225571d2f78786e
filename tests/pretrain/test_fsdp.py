"""FSDP on two gloo ranks. torch can shard on the CPU, once Accelerate is talked into it."""

import os
import signal
from functools import partial

import faults
import pytest
import torch
from accelerate import DistributedType, PartialState
from jobs import TEXT, TINY, finish, launch, model_bytes, saved, steps_saved, workplace  # noqa: F401
from support import toy_text, write_lines
from torch.distributed.tensor import DTensor
from transformers import AutoModelForMaskedLM

from mlm_collator import MLMTrainer

pytestmark = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="This torch cannot shard on the CPU."
)
JOB = f"{TEXT} --max_steps=8 --save_steps=3 --adam_epsilon=1e-5 --resume_from_checkpoint auto"


def with_fsdp(states, stop_at, rank):
    os.environ.update(
        ACCELERATE_USE_FSDP="true",
        FSDP_VERSION="2",
        FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP",
        FSDP_STATE_DICT_TYPE=states,
    )
    start, step = PartialState.__init__, MLMTrainer.training_step

    def as_on_gpus(state, *args, **kwargs):
        start(state, *args, **kwargs)
        if state.distributed_type == DistributedType.MULTI_CPU:
            state.distributed_type = DistributedType.MULTI_GPU

    def sharded_step(trainer, model, *args, **kwargs):
        assert any(isinstance(weight, DTensor) for weight in model.parameters())
        return step(trainer, model, *args, **kwargs)

    PartialState.__init__, MLMTrainer.training_step = as_on_gpus, sharded_step
    faults.signal_in_step(signal.SIGTERM, stop_at, 1, rank)


@pytest.mark.parametrize(
    ("states", "flags"),
    [
        ("FULL_STATE_DICT", f"{TINY} --packing"),
        ("SHARDED_STATE_DICT", f"{TINY} --packing --no_fast_model --eval_on_start"),
        ("SHARDED_STATE_DICT", "--model_name_or_path=first --gradient_accumulation_steps=2"),
    ],
)
def test_it_trains_saves_and_resumes_to_what_plain_ranks_get(states, flags, tmp_path):
    # Most rows hold one text, so a batch is often packed on one rank and not on the other.
    write_lines(
        tmp_path / "text.txt", toy_text(40) + [" ".join(toy_text(2, n)) for n in range(200)]
    )
    if "first" in flags:
        finish(f"{JOB} {TINY}", "first")
    job = f"{JOB} {flags} --per_device_train_batch_size=2"
    printed = finish(job, "unbroken", ranks=2, before=partial(with_fsdp, states, 0))
    assert printed[0].count("guesses:") == 4

    codes, _ = launch(job, ranks=2, before=partial(with_fsdp, states, 5))
    assert (codes, steps_saved()) == ([143, 143], [3, 5])
    assert "after step 5" in finish(job, ranks=2, before=partial(with_fsdp, states, 0))[0]
    assert model_bytes() == model_bytes("unbroken")

    finish(f"{job} --optim=adamw_torch", "plain", ranks=2)  # as Muon is not used under FSDP
    ours, plain = (AutoModelForMaskedLM.from_pretrained(f).state_dict() for f in ("out", "plain"))
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
    assert saved("all_results")["eval_loss"] == pytest.approx(
        saved("all_results", "plain")["eval_loss"], 1e-4
    )
    assert saved("config")["architectures"] == ["BertForMaskedLM"]
    assert ours["cls.predictions.decoder.weight"].is_set_to(
        ours["bert.embeddings.word_embeddings.weight"]
    )
