"""What `train.py` and `python -m mlm_collator.pretrain` run. Start reading at `run.py`."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

from ..cli.flags import one_line_errors, print_any_text
from .signals import Terminated
from .threads import spin_briefly


def main(argv: Sequence[str] | None = None) -> None:
    spin_briefly()
    print_any_text()
    try:
        from .run import run  # this takes seconds, in which Ctrl-C may come

        with one_line_errors():
            run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        advice = "If a checkpoint was saved, --resume_from_checkpoint carries on from it."
        print(f"\nStopped. {advice}", file=sys.stderr)
        sys.exit(130)
    except Terminated as stop:
        print(f"\n{stop}", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)
