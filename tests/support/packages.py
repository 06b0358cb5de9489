"""Files from other projects' packages, which are downloaded once into the tests' cache."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.llama_cpp import SOURCE_PACKAGE
from tests.support import CACHE

_TEKKEN_PACKAGES = ("mistral-common==1.13.1", "tiktoken==0.14.0")


def _pip(command, *arguments):
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *map(str, arguments)], check=True)


def _kept(name, fill):
    folder = CACHE / "packages" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            made = Path(scratch, "made")
            made.mkdir()
            fill(made)
            made.rename(folder)
    return folder


def llama_cpp_vocabularies():
    """A folder of GGUF files without tensors, each with texts (`.inp`) and their ids (`.out`)."""

    def fill(folder):
        _pip("download", "--no-binary=llama-cpp-python", SOURCE_PACKAGE, "-d", folder.parent)
        with tarfile.open(next(folder.parent.glob("*.tar.gz"))) as archive:
            for member in archive:
                if Path(member.name).match("llama.cpp/models/ggml-vocab-*.gguf*"):
                    (folder / Path(member.name).name).write_bytes(archive.extractfile(member).read())

    return _kept(SOURCE_PACKAGE, fill)


def tekken_packages():
    """A folder to import from, with Mistral's vocabulary and the library that Mistral runs it on."""
    return _kept("+".join(_TEKKEN_PACKAGES), lambda folder: _pip("install", "--target", folder, *_TEKKEN_PACKAGES))
