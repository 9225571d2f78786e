"""train.py under real launchers, on several ranks and on several machines."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import faults
import psutil
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from jobs import (  # noqa: F401
    TEXT,
    TINY,
    arguments,
    finish,
    free_port,
    launch,
    model_bytes,
    steps_saved,
    train,
    workplace,
)
from support import ROOT, environment, launch_command, run, toy_text, write_lines

from mlm_collator.corpus import prepare
from mlm_collator.pretrain import distributed as launching
from mlm_collator.pretrain import signals, threads
from mlm_collator.pretrain.arguments import parse
from mlm_collator.pretrain.setup import model
from mlm_collator.workers import cores

SCRIPT = Path(__file__).with_name("launched_script.py")
JOB = f"{TEXT} {TINY} --max_steps=20 --save_steps=4 --resume_from_checkpoint auto"


def report(rank, folder="."):
    return json.loads(Path(folder, f"rank-{rank}.json").read_text())


def two_machines():
    for name in "ab":
        Path(name).mkdir()
        shutil.copy("text.txt", name)
    return ["a", "b"]


def launchers(folders, **variables):
    """`accelerate launch` for each of two machines, which are folders and meet on loopback."""
    config = f"--config_file={ROOT / 'docs' / 'accelerate' / 'multi_node.yaml'}"
    meeting = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    command = [*launch_command(1)[:-1], config, "--num_processes=2", *meeting]
    processes = [
        subprocess.Popen(
            [*command, f"--machine_rank={rank}", SCRIPT, *arguments(f"{JOB} --packing")],
            cwd=folder,
            env=environment(**variables),
        )
        for rank, folder in enumerate(folders)
    ]
    try:
        return [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.terminate()


@pytest.mark.parametrize("shared", [True, False])
def test_two_machines_stop_and_resume_to_the_unbroken_weights(shared):
    folders = [".", "."] if shared else two_machines()
    assert all(launchers(folders, STOP_AT="10"))
    assert [steps_saved(f"{folder}/out") for folder in folders] == [[8, 10]] * 2
    first, second = (report(rank, folder)["calls"] for rank, folder in enumerate(folders))
    assert (first["train"], second.get("train")) == (1, None)
    assert first.get("_windows", 0) + second.get("_windows", 0) == (1 if shared else 2)
    assert first.get("_write", 0) + second.get("_write", 0) == (1 if shared else 2)

    assert launchers(folders) == [0, 0]
    first, second = (report(rank, folder) for rank, folder in enumerate(folders))
    assert first["weights"] == second["weights"]
    assert first["calls"].keys() | second["calls"].keys() == {"save_pretrained"}
    finish(f"{JOB} --packing --tokenizer_name={folders[0]}/out", "unbroken", ranks=2)
    assert {model_bytes(f"{folder}/out") for folder in folders} == {model_bytes("unbroken")}


def test_machines_resume_from_the_last_checkpoint_that_all_have():
    machines = two_machines()
    stop = partial(faults.signal_in_step, signal.SIGTERM, 10, 1)
    launch(JOB, ranks=2, machines=machines, before=stop)
    shutil.rmtree("b/out/checkpoint-10")
    printed = finish(JOB, ranks=2, machines=machines)
    assert "resuming after step 8" in printed[0]
    assert [text.count("after training") for text in printed] == [1, 0]
    assert model_bytes("a/out") == model_bytes("b/out")


def test_machines_with_different_corpora_are_refused():
    machines = two_machines()
    write_lines(Path("b/text.txt"), toy_text(200))
    codes, printed = launch(JOB, ranks=2, machines=machines)
    assert codes == [1, 1]
    assert all(text.startswith("error: The corpus differs between") for text in printed)


def prepare_slowly(rank):
    """For longer than the time-out of the ranks' collectives."""
    windows, begin = prepare._windows, torch.distributed.init_process_group
    prepare._windows = lambda *args: time.sleep(6) or windows(*args)
    torch.distributed.init_process_group = lambda **k: begin(
        **k | {"timeout": timedelta(seconds=4)}
    )


def test_a_long_preparation_runs_into_no_time_out():
    finish(JOB, ranks=2, before=prepare_slowly)


def write_program(name, script):
    Path(name).write_text(f"#!/bin/bash\n{script}\n")
    Path(name).chmod(0o755)


@pytest.mark.parametrize("event", ["the task is signalled", "all are signalled", "it fails"])
def test_the_slurm_script_requeues_after_sigterm_whatever_the_launcher_exits_with(event):
    """With stand-ins for Slurm, and torchrun, which exits with 1 when it gets SIGTERM."""
    (script,) = re.findall(
        r"```bash\n(.*?)```", (ROOT / "docs/guides/long_runs.md").read_text(), re.S
    )
    torchrun = f"{sys.executable} -m torch.distributed.run --master-port={free_port()} --no-python"
    write_program("srun", 'echo $$ > task; exec setsid "$@"')
    write_program("scontrol", 'echo "$@" >> scontrol.log')
    write_program("accelerate", "exit 1" if event == "it fails" else f"exec {torchrun} ./rank")
    save = "trap '' TERM; sleep 0.5; touch saved; exit 143"
    write_program("rank", f'trap "{save}" TERM; touch started; while :; do sleep 0.1; done')
    variables = environment(PATH=f"{Path.cwd()}:{os.environ['PATH']}", SLURM_JOB_ID="7")
    with subprocess.Popen(["bash", "-c", script], env=variables) as job:
        while job.poll() is None and not Path("started").exists():
            time.sleep(0.1)
        if event != "it fails":
            send = os.kill if "task" in event else os.killpg
            send(int(Path("task").read_text()), signal.SIGTERM)
    was_requeued = "requeue 7" in Path("scontrol.log").read_text()
    assert was_requeued == Path("saved").exists() == (event != "it fails")


def wait_as_a_worker(is_ready):
    signals.start_worker(None, 0)
    is_ready.set()
    time.sleep(60)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_loader_worker_ends_at_its_parents_sigterm_and_at_no_other(method):
    context = multiprocessing.get_context(method)
    worker = context.Process(target=wait_as_a_worker, args=[is_ready := context.Event()])
    worker.start()
    try:
        assert is_ready.wait(120)
        run(["bash", "-c", f"kill -TERM {worker.pid}"])
        worker.join(0.3)
        assert worker.is_alive()
        worker.terminate()
        worker.join(10)
        assert not worker.is_alive()
    finally:
        worker.kill()


def test_an_untied_bert_trains_on_two_ranks():
    finish(f"{JOB} {TINY},tie_word_embeddings=false", ranks=2)
    assert not json.loads(Path("out/config.json").read_text())["tie_word_embeddings"]


def test_one_launched_process_uses_every_core_and_gets_no_warning():
    variables = {name: value for name, value in environment().items() if "NUM_THREADS" not in name}
    variables["PYTHONWARNINGS"] = "ignore:Support for Transformers"  # peft's, when it is imported
    config = f"--config_file={ROOT / 'docs' / 'accelerate' / 'single.yaml'}"
    result = run([*launch_command(1)[:-1], config, SCRIPT, *arguments(TEXT)], env=variables)
    assert report(0)["threads"] == cores()
    assert "warn" not in result.stderr.lower()


@pytest.mark.parametrize(
    ("parent", "variables", "chosen"),
    [
        ("python .venv/bin/accelerate launch train.py", {}, False),
        ("python -m torch.distributed.run train.py", {}, False),
        ("python bin/accelerate launch --num_cpu_threads_per_process 1 train.py", {}, True),
        ("python bin/accelerate launch train.py", {"OMP_NUM_THREADS": "1"}, True),
        ("bash", {}, True),
    ],
)
def test_one_thread_stands_only_if_the_user_chose_it(parent, variables, chosen, monkeypatch):
    monkeypatch.setattr(psutil.Process, "cmdline", lambda _: parent.split())
    monkeypatch.setattr(psutil.Process, "environ", lambda _: variables)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    assert threads.count_was_chosen() == chosen


def test_one_process_on_several_gpus_takes_the_first_and_is_told_how_to_launch():
    job = parse(arguments(TEXT))
    job.training._n_gpu = 4
    with pytest.warns(UserWarning, match="first of 4 GPUs.*launch --multi_gpu --num_processes 4"):
        launching.check_launch(job)
    assert (job.training.n_gpu, job.training.train_batch_size) == (1, 8)


@pytest.mark.parametrize("name", ["single", "multi_gpu", "multi_node", "fsdp"])
def test_a_launch_file_keeps_the_users_choice_of_gpus(name, monkeypatch):
    from accelerate.commands import launch

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    config = f"--config_file={ROOT / 'docs' / 'accelerate' / name}.yaml"
    settings, *_ = launch._validate_launch_command(
        launch.launch_command_parser().parse_args([config, "train.py"])
    )
    if name == "single":
        _, variables = launch.prepare_simple_launcher_cmd_env(settings)
    else:
        variables = launch.prepare_multi_gpu_env(settings)
    assert variables["CUDA_VISIBLE_DEVICES"] == "3"


@pytest.mark.parametrize("name", ["FSDP", "DeepSpeed"])
def test_sharding_that_accelerate_would_ignore_is_refused(name, monkeypatch):
    job = parse(arguments(TEXT))
    monkeypatch.setenv(f"ACCELERATE_USE_{name.upper()}", "true")
    with pytest.raises(ValueError, match=f"Accelerate would ignore {name}"):
        launching.check_launch(job)


def test_a_new_model_under_zero_3_is_refused(monkeypatch):
    monkeypatch.setattr(model, "is_deepspeed_zero3_enabled", lambda: True)
    with pytest.raises(SystemExit, match="ZeRO stage 3 shards a new model"):
        train(TEXT)


@pytest.mark.parametrize(
    ("name", "kind", "machines"),
    [
        ("multi_gpu.yaml", "MULTI_GPU", 1),
        ("multi_node.yaml", "MULTI_GPU", 2),
        ("fsdp.yaml", "FSDP", 1),
    ],
)
def test_accelerate_reads_the_configs(name, kind, machines):
    config = load_config_from_file(str(ROOT / "docs" / "accelerate" / name))
    assert config.distributed_type == kind
    assert config.num_machines == machines
    assert config.num_processes % machines == 0
