"""Small train.py jobs: in this process, or in real ones, forked with the libraries loaded."""

import gc
import json
import multiprocessing
import os
import sys
from multiprocessing.connection import wait
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from ranks import FORKS, free_port
from support import toy_text, toy_tokenizer, write_lines

from mlm_collator import MLMTrainer
from mlm_collator.pretrain import main
from mlm_collator.pretrain.arguments import parse
from mlm_collator.pretrain.setup.build import set_up

SMALL = "--use_cpu --max_seq_length=24 --max_steps=3 --per_device_train_batch_size=8"
TEXT = "--train_file text.txt"
TINY = "--config_overrides=hidden_size=16,intermediate_size=16,hidden_dropout_prob=0.1"


def arguments(flags, out="out"):
    return f"{SMALL} --cache_dir=cache --output_dir={out} {flags}".split()


def train(flags, out="out"):
    main(arguments(flags, out))
    return saved("all_results", out)


def prepared(flags):
    return set_up(parse(arguments(f"--tokenizer_name=tokenizer {flags}")), None)


def saved(name, folder="out"):
    return json.loads(Path(folder, f"{name}.json").read_text())


def model_bytes(out="out"):
    return Path(out, "model.safetensors").read_bytes()


def steps_saved(out="out"):
    return sorted(int(path.name.split("-")[1]) for path in Path(out).glob("checkpoint-*"))


def launch(flags, out="out", *, ranks=1, machines=None, before=None):
    """Run a job as a launcher would, and return each rank's exit code and output.

    `machines` has a working folder for each rank, and each rank first calls `before(rank)`.
    """
    port, here = free_port(), Path.cwd()
    logs = [here / f"rank-{rank}.log" for rank in range(ranks)]
    processes = []
    for rank, log in enumerate(logs):
        variables = {
            "RANK": rank,
            "WORLD_SIZE": ranks,
            "LOCAL_RANK": 0 if machines else rank,
            "LOCAL_WORLD_SIZE": 1 if machines else ranks,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        place = here / machines[rank] if machines else here
        settings = arguments(flags, out), variables if ranks > 1 else {}, place, log, before
        processes.append(FORKS.Process(target=_rank, args=settings))
        processes[-1].start()
    try:
        assert wait([process.sentinel for process in processes], 300), "the job hangs"
        for process in processes:
            process.join(60)
        assert not any(process.is_alive() for process in processes), "a rank waits for ever"
    finally:
        for process in processes:
            process.kill()
    return [process.exitcode for process in processes], [log.read_text() for log in logs]


def finish(flags, out="out", **settings):
    codes, printed = launch(flags, out, **settings)
    assert not any(codes), "\n".join(text[-1500:] for text in printed)
    return printed


def _rank(argv, variables, place, log, before):
    gc.freeze()  # as in conftest.py
    os.setsid()  # so that it can signal its workers, and nothing else
    os.chdir(place)
    multiprocessing.set_start_method("fork", force=True)
    os.environ.update({name: str(value) for name, value in variables.items()})
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if before is not None:
        before(variables.get("RANK", 0))
    main(argv)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, request):
    """A test that imports this works in a folder with text.txt and a tokenizer for it."""
    monkeypatch.chdir(tmp_path)
    write_lines(Path("text.txt"), toy_text())
    toy_tokenizer().save_pretrained("tokenizer")
    if not request.node.get_closest_marker("draws"):  # which takes a third of a small job's time
        monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: Path(path).write_text("plot"))


@pytest.fixture
def batches(monkeypatch):
    """Those that training is given."""
    seen, step = [], MLMTrainer.training_step

    def noted(trainer, model, inputs, *args, **kwargs):
        seen.append(dict(inputs))
        return step(trainer, model, inputs, *args, **kwargs)

    monkeypatch.setattr(MLMTrainer, "training_step", noted)
    return seen
