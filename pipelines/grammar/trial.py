"""Compiles the schemas of a reply once in a process of its own, before this one trusts it.

Writing and compiling a grammar recurse over a schema and multiply its branches out, so a small one can overflow the
stack or take all memory, and no rule on a schema's shape finds every such case. A trial that ends within its limits
does.
"""

import contextlib
import functools
import json
import logging
import re
import resource
import subprocess
import sys
import threading
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import psutil
from llguidance import LLTokenizer

from pipelines.errors import OptionError
from pipelines.grammar.lark import new_matcher
from pipelines.grammar.replies import ReplyShape, write_grammar

MAX_SECONDS = 5
MAX_MEMORY = 256 * 2**20
_STACK = 2 * 2**20
"""A quarter of what threads usually have, so that the real compilation has room to spare."""
_DEEPEST_CALLS = 2500
_OVERHEAD = 2**20
"""What an ordinary grammar takes at most."""
_CHILD = """
import json, sys
sys.path[:] = json.loads(sys.stdin.buffer.readline())
from pipelines.grammar.trial import report
report(sys.stdin.buffer.read().decode())
"""
_log = logging.getLogger("pipelines")


@dataclass(frozen=True)
class Verdict:
    grammar: str
    """As llguidance takes it."""
    unenforced: tuple[str, ...]
    """The string formats that are not known, each as `format:NAME`."""
    size: int
    """About how many bytes the compiled grammar takes. 0 for an ordinary one."""


@functools.lru_cache(64)
def try_shape(shape: str, option: str) -> Verdict:
    """Takes a `ReplyShape` as JSON, and the option to blame."""
    job = f"{json.dumps(sys.path)}\n{shape}".encode()
    child = subprocess.run([sys.executable, "-P", "-c", _CHILD], input=job, capture_output=True, check=False)
    if child.returncode:
        raise OptionError(
            option,
            f"is too complex: its references or patterns go too deep, or it takes over {MAX_SECONDS} s "
            f"or {MAX_MEMORY >> 20} MiB to compile; simplify it",
        )
    found = json.loads(child.stdout)
    if found["error"]:
        raise OptionError(option, f"is not valid or not supported: {found['error']}")
    unenforced = tuple(f"format:{name}" for name in dict.fromkeys(found["unknown_formats"]))
    if unenforced:
        _log.warning(
            "The JSON schema has formats that are not known, and stand for any text: %.300s.", ", ".join(unenforced)
        )
    return Verdict(found["grammar"], unenforced, max(found["size"] - _OVERHEAD, 0))


def _fault(shape: ReplyShape) -> tuple[str, int]:
    """What llguidance finds wrong with it, if anything, and the memory that its grammar takes."""
    grammar, _ = write_grammar(shape, {})  # Bytes have no special tokens.
    before = psutil.Process().memory_info().rss
    matcher = new_matcher(LLTokenizer("byte"), grammar)
    matcher.compute_logit_bias()
    cause = matcher.get_error().partition("\n")[0]  # The rest is its inner state.
    cause = "no text fits it" if cause.startswith("NoExtensionBias") else re.sub(r"^at \d+\(\d+\): ", "", cause)
    return cause, psutil.Process().memory_info().rss - before


def _compile(shape: ReplyShape) -> dict[str, Any]:
    _fault(ReplyShape(schema={"type": "object"}))  # The first compilation takes memory of its own.
    try:
        cause, size = _fault(shape)
    except ValueError as error:
        return {"error": str(error)}
    if cause:
        for tool in shape.markup.tools:
            if _fault(ReplyShape(markup=replace(shape.markup, tools=(tool,))))[0]:
                return {"error": f"in the parameters of {tool.name}, {cause}"}
        return {"error": cause}
    grammar, unknown_formats = write_grammar(shape, shape.tokens)
    return {"error": "", "size": size, "grammar": grammar, "unknown_formats": unknown_formats}


def report(shape: str) -> None:
    """Runs in the child, and prints the grammar with its error or its warnings."""

    def compile_shape() -> None:
        found.update(_compile(msgspec.convert(json.loads(shape), ReplyShape)))

    found: dict[str, Any] = {}
    for kind, most in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, MAX_SECONDS),
        (resource.RLIMIT_DATA, MAX_MEMORY),
    ):
        with contextlib.suppress(ValueError, OSError):  # The system's own limit is lower, or it has none.
            resource.setrlimit(kind, (most, most))
    sys.setrecursionlimit(_DEEPEST_CALLS)
    threading.stack_size(_STACK)
    thread = threading.Thread(target=compile_shape)
    thread.start()
    thread.join()
    print(json.dumps(found))
    sys.exit(not found)
