"""What `train.py` and `python -m mlm_collator.pretrain` run. Start reading at `run.py`."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ..cli.flags import one_line_errors, print_any_text
from .help import short_help
from .signals import Terminated
from .threads import spin_briefly


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or "-h" in argv:
        print(short_help(Path(sys.argv[0]).name))
        sys.exit()
    spin_briefly()
    print_any_text()
    try:
        from .run import run  # this takes seconds, in which Ctrl-C may come

        with one_line_errors():
            run(argv)
    except KeyboardInterrupt:
        advice = "If a checkpoint was saved, --resume_from_checkpoint carries on from it."
        print(f"\nStopped. {advice}", file=sys.stderr)
        sys.exit(130)
    except Terminated as stop:
        print(f"\n{stop}", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)
