"""Files from other projects' packages, which are downloaded once into the tests' cache."""

import subprocess
import sys
import tempfile
from pathlib import Path

import filelock

from benchmarks.llama_cpp import SOURCE_PACKAGE, unpack_source
from tests.support import CACHE

_TEKKEN_PACKAGES = ("mistral-common==1.13.1", "tiktoken==0.14.0")
_AGENTS = ("@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.4")


def _kept(name, fill):
    folder = CACHE / "packages" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):  # The tests run in several processes.
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                made = Path(scratch, "made")
                made.mkdir()
                fill(made)
                made.rename(folder)
    return folder


def llama_cpp_tree():
    return _kept(f"{SOURCE_PACKAGE}-tree", lambda folder: unpack_source(folder.parent).replace(folder))


def llama_cpp_vocabularies():
    """A folder of GGUF files without tensors, each with texts (`.inp`) and their ids (`.out`)."""
    return llama_cpp_tree() / "models"


def tekken_packages():
    """A folder to import from, with Mistral's vocabulary and the library that Mistral runs it on."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *_TEKKEN_PACKAGES, "--target"]
    return _kept("+".join(_TEKKEN_PACKAGES), lambda folder: subprocess.run([*install, folder], check=True))


def coding_agents():
    """A folder with their `node_modules`. None of their scripts runs here, where it could reach the network."""
    install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-update-notifier", *_AGENTS, "--prefix"]
    name = "+".join(each.rpartition("/")[2] for each in _AGENTS)
    return _kept(name, lambda folder: subprocess.run([*install, folder], check=True))


def chat_template(name):
    """The path of a published model's template."""
    return llama_cpp_tree() / "models" / "templates" / f"{name}.jinja"
