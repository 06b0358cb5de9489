"""Builds and loads one of this folder's C files."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC")


def c_library(name: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, f"{name}.so")
        subprocess.run(["cc", *_FLAGS, Path(__file__).with_name(f"{name}.c"), "-o", built], check=True)
        return ctypes.CDLL(str(built))
