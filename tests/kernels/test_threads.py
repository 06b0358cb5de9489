"""Every other test of this folder again, on more threads than there are cores."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.cores import with_cores


@pytest.mark.parametrize("counts", [[7], pytest.param([24, 64], marks=pytest.mark.slow)], ids=str)
def test_every_kernel_gives_the_same_bits(counts, tmp_path):
    environment = with_cores(max(counts), tmp_path) | {"KERNEL_THREADS": " ".join(map(str, counts))}
    command = [sys.executable, "-m", "pytest", "-qx", Path(__file__).parent, "--ignore", __file__]
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-3000:]
