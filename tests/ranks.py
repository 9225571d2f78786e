"""Runs a function on several gloo ranks, forked from a server that has the libraries loaded."""

import gc
import io
import multiprocessing
import os
import runpy
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "mlm_collator.pretrain.run",
        "matplotlib.backends.backend_agg",
        "transformers.models.bert.modeling_bert",
        "pytest",
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def variables_of(rank, ranks, port):
    """What a launcher sets."""
    sizes = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    place = {"RANK": rank, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in (sizes | place).items()}


def on_ranks(ranks, function, *arguments):
    """Each rank's result."""
    port = free_port()
    with ProcessPoolExecutor(ranks, FORKS) as pool:
        calls = [
            pool.submit(_rank, variables_of(rank, ranks, port), function, arguments)
            for rank in range(ranks)
        ]
        return [call.result(600) for call in calls]


def run_script(path, *words, folder=".", ranks=1):
    """What the first rank prints, as with `python` or `accelerate launch` but without the wait."""
    return on_ranks(ranks, _script, str(path), list(map(str, words)), os.path.abspath(folder))[0]


def _rank(variables, function, arguments):
    from mlm_collator.pretrain import distributed

    gc.freeze()  # as in conftest.py
    if variables["WORLD_SIZE"] != "1":
        # transformers 4 cannot load an optimizer onto "cpu:0", which Accelerate calls a gloo rank.
        os.environ.update(variables, ACCELERATE_TORCH_DEVICE="cpu")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    multiprocessing.set_start_method("fork", force=True)
    result = function(*arguments)
    distributed.close()
    return result


def _script(path, words, folder):
    os.chdir(folder)
    sys.argv[1:] = words
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(path, run_name="__main__")
    return printed.getvalue()
