"""train.py as real processes: on two ranks, on two machines, and interrupted."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, environment, launch_command, run, toy_text, write_lines

FLAGS = ["--train_file=text.txt", "--max_seq_length=16", "--per_device_train_batch_size=4"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(Path("text.txt"), toy_text())


@pytest.mark.parametrize("flags", [["--packing"], ["--streaming", "--dataloader_num_workers=1"]])
def test_two_ranks_prepare_once_stay_equal_and_have_one_writer(flags):
    script = Path(__file__).with_name("launched_script.py")
    printed = run([*launch_command(2), script, *FLAGS, "--max_steps=40", *flags]).stdout
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first["weights"] == second["weights"]
    assert (first["calls"]["train"], first["calls"]["save_pretrained"]) == (1, 2)
    assert second["calls"] == {}
    assert printed.count("after training") == 1


@pytest.mark.parametrize("config", ["multi_gpu.yaml", "multi_node.yaml"])
def test_the_accelerate_configs_start_two_ranks(config):
    """Without a GPU the ranks use gloo, and both "machines" are this one."""
    port = launch_command(2)[-1]
    launch = [*launch_command(1)[:-1], f"--config_file={ROOT}/docs/accelerate/{config}", port]
    launch += ["--num_processes=2", "--main_process_ip=127.0.0.1"]
    job = [ROOT / "train.py", *FLAGS, "--max_steps=2"]
    machines = range(2 if "node" in config else 1)
    commands = [[*launch, f"--machine_rank={rank}", *job] for rank in machines]
    processes = [subprocess.Popen(command, env=environment()) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.terminate()
    assert len(list(Path("mlm-output/checkpoint-2").glob("rng_state_*.pth"))) == 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes_to_the_same_model(stop):
    job = [sys.executable, ROOT / "train.py", *FLAGS, "--max_steps=60", "--save_steps=7"]
    with subprocess.Popen(
        job,
        env=environment(),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("mlm-output/checkpoint-21").exists() and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(stop)  # as the save begins
        assert "Traceback" not in process.communicate()[1]
    assert not Path("mlm-output/model.safetensors").exists()
    run([*job, "--resume_from_checkpoint"])
    run([*job, "--output_dir=unbroken", "--tokenizer_name=mlm-output"])
    resumed, unbroken = (Path(out, "model.safetensors") for out in ("mlm-output", "unbroken"))
    assert resumed.read_bytes() == unbroken.read_bytes()
