"""Identifies the code that graphs are compiled from, so that a stale MEF is never run."""

import functools
import hashlib
import re
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_SHAPING_GRAPHS = (
    "architectures/*.py",
    "architectures/backends/*.py",
    "architectures/families/**/*.py",
    "architectures/kernels/**/*.mojo",
    "architectures/layers/*.py",
    "architectures/weights/specs.py",
    "architectures/weights/types.py",
    "kvcache/params.py",
    "kvcache/types.py",
)
_PROSE_OR_STRING = re.compile(
    rb'"{3}[^"]*(?:"(?!"")[^"]*)*"{3}|#.*'  # A docstring, a comment
    rb'|"([^"\\\n]*(?:\\.[^"\\\n]*)*)"'
    rb"|'([^'\\\n]*(?:\\.[^'\\\n]*)*)'"
)


def without_comments(source: bytes) -> bytes:
    """Of Python or Mojo. Docstrings and empty lines go too; here no other string has three quotation marks."""
    code = _PROSE_OR_STRING.sub(lambda found: found[0] if found.lastindex else b"", source)
    return b"\n".join(filter(None, map(bytes.rstrip, code.splitlines())))


@functools.cache
def source_fingerprint(*others: Path) -> str:
    """`others` are the caller's own files that shape a graph."""
    files = [path for pattern in _SHAPING_GRAPHS for path in _ROOT.glob(pattern)]
    digest = hashlib.sha256()
    for path in sorted([*files, *others]):
        digest.update(path.relative_to(_ROOT).as_posix().encode())
        digest.update(hashlib.sha256(without_comments(path.read_bytes())).digest())
    return digest.hexdigest()
