"""A second phase with longer rows, by optimizer and rate, against resuming the first."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from mlm_collator.pretrain import main as train

from .results import print_table

FIRST_STEPS, SECOND_STEPS = 600, 200
LONG_ROWS = "--max_seq_length 256 --per_device_train_batch_size 8"
SECOND_PHASES = {
    "AdamW at 5e-5, the default for any pretrained model": "",
    "Muon at a quarter of the first phase's rate, its default": "--optim muon",
    "Muon at half of it": "--optim muon --learning_rate 2e-3",
    "Muon at all of it": "--optim muon --learning_rate 4e-3",
}


def _rows(data: Path, folder: Path) -> Iterator[dict[str, str]]:
    def masked_loss(flags: str, output: Path, *more: str) -> str:
        text = [f"--train_file={data}/en_train.txt", f"--validation_file={data}/en_valid.txt"]
        quiet = ["--disable_tqdm=true", "--max_eval_samples=400", f"--output_dir={output}"]
        with contextlib.redirect_stdout(io.StringIO()):
            train([*flags.split(), *text, *quiet, *more])
        results = json.loads((output / "all_results.json").read_bytes())
        return f"{results['eval_masked_loss']:.3f}"

    first = folder / "first"
    masked_loss(f"--max_seq_length 64 --max_steps {FIRST_STEPS}", first)

    for number, (name, flags) in enumerate(SECOND_PHASES.items()):
        flags = f"{flags} {LONG_ROWS} --max_steps {SECOND_STEPS}"
        loss = masked_loss(flags, folder / str(number), f"--model_name_or_path={first}")
        yield {"second phase": name, "loss at the masks": loss}

    resumed = Path(shutil.copytree(first, folder / "resumed"))
    flags = f"{LONG_ROWS} --max_steps {FIRST_STEPS + SECOND_STEPS} --resume_from_checkpoint"
    loss = masked_loss(flags, resumed, "--overwrite_output_dir")
    yield {"second phase": "a resume with more steps", "loss at the masks": loss}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.phases", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The corpora.")
    flags = parser.parse_args()
    with TemporaryDirectory() as folder:
        print_table(_rows(flags.data, Path(folder)))


if __name__ == "__main__":
    main()
