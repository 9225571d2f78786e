"""train.py as real processes: on two ranks, and interrupted."""

import json
import signal
import sys
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from support import ROOT, launch_command, run, toy_text, write_lines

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


@pytest.mark.parametrize(("name", "machines"), [("multi_gpu.yaml", 1), ("multi_node.yaml", 2)])
def test_accelerate_reads_the_configs(name, machines):
    config = load_config_from_file(str(ROOT / "docs" / "accelerate" / name))
    assert config.distributed_type == "MULTI_GPU"
    assert config.num_machines == machines
    assert config.num_processes % machines == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes_to_the_same_model(stop):
    flags = [*FLAGS, "--max_steps=60", "--save_steps=7"]
    script = Path(__file__).with_name("interrupted_script.py")
    assert (
        "Traceback" not in run([sys.executable, script, int(stop), *flags], succeeds=False).stderr
    )
    assert Path("mlm-output/checkpoint-21/model.safetensors").exists()
    job = [sys.executable, ROOT / "train.py", *flags]
    assert not Path("mlm-output/model.safetensors").exists()
    run([*job, "--resume_from_checkpoint"])
    run([*job, "--output_dir=unbroken", "--tokenizer_name=mlm-output"])
    resumed, unbroken = (Path(out, "model.safetensors") for out in ("mlm-output", "unbroken"))
    assert resumed.read_bytes() == unbroken.read_bytes()
