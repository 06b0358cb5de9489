"""More threads than this machine has cores."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def with_cores(count, folder):
    """The environment of a process that sees so many."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    library = folder / "fake_cores.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("fake_cores.c"), "-o", library], check=True)
    return os.environ | {"FAKE_CORES": str(count), "LD_PRELOAD": str(library)}
