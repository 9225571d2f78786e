import shutil
import sys

import fuzz
import pytest
from support import missing, run


@pytest.mark.skipif(sys.platform != "linux", reason="the sanitizers are preloaded as on Linux")
def test_a_short_fuzzing_run_finds_nothing():
    if not (shutil.which("gcc") and fuzz.library("libasan.so").is_absolute()):
        missing("needs gcc with AddressSanitizer")
    assert (
        "1000 cases: no difference" in run([sys.executable, fuzz.__file__, "--cases=1000"]).stdout
    )
