"""`SIGNAL FLAGS...`: train.py, which gets that signal halfway through its save at step 21."""

import signal
import sys

from mlm_collator import MLMTrainer
from mlm_collator.commands.train import main

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    save_optimizer = MLMTrainer._save_optimizer_and_scheduler

    def interrupted(trainer, folder):
        if trainer.state.global_step == 21:
            signal.raise_signal(int(sys.argv[1]))
        save_optimizer(trainer, folder)

    MLMTrainer._save_optimizer_and_scheduler = interrupted
    main(sys.argv[2:])
