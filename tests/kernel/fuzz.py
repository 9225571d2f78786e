"""Builds the kernel with AddressSanitizer and UBSan, and compares it with NumPy on random input.

    python tests/kernel/fuzz.py --cases 100000 --seed 1

This needs Linux and gcc. The build goes to a temporary folder.
"""

import argparse
import ctypes
import gc
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[2]
SANITIZE = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-wrapv"
LEAK_CASES = 150


def library(name):
    """gcc repeats the bare name if it has no such library."""
    return Path(subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip())


def run_sanitized(folder):
    shutil.copytree(
        ROOT / "mlm_collator", folder / "mlm_collator", ignore=shutil.ignore_patterns("*.so")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    build = [sys.executable, "-c", "import setuptools; setuptools.setup()", "-q", "build_ext", "-i"]
    flags = {"CC": "gcc", "CFLAGS": f"{SANITIZE} -g1", "LDFLAGS": SANITIZE}
    subprocess.run(build, cwd=folder, env=os.environ | flags, check=True)
    variables = {
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so.6')}",
        # Python and torch free little at exit, so `check_for_leaks` watches for growth instead.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2:quarantine_size_mb=32",
        "PYTHONMALLOC": "malloc",
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT / "tests")]),
    }
    return subprocess.call([sys.executable, *sys.argv, "--built"], env=os.environ | variables)


def calls(seeds):
    from cases import hostile_call, span_call, stage_call, usual_call

    makers = (usual_call, hostile_call, hostile_call, stage_call, span_call)
    return ((seed, makers[seed % len(makers)](random.Random(seed))) for seed in seeds)


def compare(seeds):
    from cases import assert_alike

    for seed, call in calls(seeds):
        try:
            assert_alike(call)
        except AssertionError:
            sys.exit(f"The two paths differ. Repeat it with --cases 1 --seed {seed}")


def check_for_leaks(seeds):
    """A lost reference keeps its object allocated, so this finds those too."""
    from cases import outcome

    allocated = ctypes.CDLL(None)["__sanitizer_get_current_allocated_bytes"]
    allocated.restype = ctypes.c_size_t

    def growth():
        before = allocated()
        for _, call in calls(seeds):
            outcome(call, compiled=True)
        del call
        gc.collect()
        return allocated() - before

    # Caches fill and empty in the first rounds, and then settle. A leak never does.
    allowed = 16 * LEAK_CASES  # less than the smallest int for each call
    if not any(abs(grown := growth()) < allowed for _ in range(20)):
        sys.exit(f"{len(seeds)} calls leak {grown} bytes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="The first case's.")
    parser.add_argument("--built", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if not flags.built:
        with TemporaryDirectory() as folder:
            sys.exit(run_sanitized(Path(folder)))

    from mlm_collator import kernel

    if not kernel.enabled or b"__asan" not in Path(kernel.compiled.__file__).read_bytes():
        sys.exit(f"This is not the sanitized kernel ({kernel.status()}).")
    compare(range(flags.seed, flags.seed + flags.cases))
    check_for_leaks(range(flags.seed, flags.seed + LEAK_CASES))
    print(f"{flags.cases} cases: no difference, no memory error and no leak.")


if __name__ == "__main__":
    main()
