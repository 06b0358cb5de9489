"""What the kernels become on Arm. Mojo can compile for it on any machine."""

import subprocess
import sys
from pathlib import Path

import pytest

from architectures.graphs import KERNELS

LINUX, MAC = "aarch64-linux-gnu", "arm64-apple-macosx"


@pytest.mark.parametrize(
    ("system", "processor", "has_i8mm"),
    [
        pytest.param(LINUX, "neoverse-n1", False, marks=pytest.mark.slow),
        pytest.param(LINUX, "neoverse-v2", True, marks=pytest.mark.slow),
        pytest.param(MAC, "apple-m1", False, marks=pytest.mark.slow),
        (MAC, "apple-m2", True),
    ],
)
def test_the_tiles_have_dot_products_and_waiting_threads_pause(system, processor, has_i8mm, tmp_path):
    command = [Path(sys.executable).with_name("mojo"), "build", "--emit", "asm", "-I", KERNELS.parent]
    command += ["--target-triple", system, "--target-cpu", processor, Path(__file__).with_name("tiles.mojo")]
    subprocess.run([*command, "-o", tmp_path / "tiles.s"], check=True)
    lines = (tmp_path / "tiles.s").read_text().splitlines()
    instructions = {line.split()[0].partition(".")[0] for line in lines if line.strip()}
    assert {"sdot", "fmla", "tbl", "isb"} <= instructions
    assert ("smmla" in instructions) == has_i8mm
