"""Compiles a JSON schema once in a process of its own, before this one trusts it.

llguidance recurses over a schema and multiplies its branches out, so a small one can overflow the stack or take all
memory, and no rule on a schema's shape finds every such case. A trial that ends within its limits does.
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
from dataclasses import dataclass
from typing import Any

import psutil
from llguidance import LLMatcher, LLTokenizer

from pipelines.engine.schema import rewrite
from pipelines.errors import OptionError

MAX_SECONDS = 5
MAX_MEMORY = 256 * 2**20
_STACK = 2 * 2**20
"""A quarter of what threads usually have, so that the real compilation has room to spare."""
_OVERHEAD = 6 * 2**20
"""What the first compilation in a process takes, whatever the schema."""
# Given a free choice of whitespace, a small model never stops making it.
_OPTIONS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CHILD = """
import json, sys
sys.path[:] = json.loads(sys.stdin.buffer.readline())
from pipelines.engine.schema_trial import report
report(sys.stdin.buffer.read().decode())
"""
_log = logging.getLogger("pipelines")


@dataclass(frozen=True)
class Verdict:
    grammar: str
    """As llguidance takes it."""
    unenforced: tuple[str, ...]
    """The schema's keywords that the text may break."""
    size: int
    """About how many bytes the compiled grammar takes. 0 for an ordinary one."""


@functools.lru_cache(64)
def try_schema(schema: str) -> Verdict:
    job = f"{json.dumps(sys.path)}\n{schema}".encode()
    child = subprocess.run([sys.executable, "-P", "-c", _CHILD], input=job, capture_output=True, check=False)
    if child.returncode:
        raise OptionError(
            "json_schema",
            f"is too complex: its references or patterns go too deep, or it takes over {MAX_SECONDS} s "
            f"or {MAX_MEMORY >> 20} MiB to compile; simplify it",
        )
    found = json.loads(child.stdout)
    if found["error"]:
        raise OptionError("json_schema", f"is not valid or not supported: {_cause(found['error'])}")
    unenforced = tuple(dict.fromkeys(name for warning in found["warnings"] for name in _keywords(warning)))
    if unenforced:
        _log.warning("The JSON schema is followed, but this in it cannot be enforced: %.300s.", ", ".join(unenforced))
    return Verdict(found["grammar"], unenforced, max(found["size"] - _OVERHEAD, 0))


def _cause(error: str) -> str:
    """The first line, or what is wrong with a pattern. The rest is llguidance's inner state."""
    if error.startswith("NoExtensionBias"):
        return "no JSON text fits it"
    pattern = re.search(r"^error: (.*)", error, re.MULTILINE)
    return f"in a pattern, {pattern[1]}" if pattern else error.splitlines()[0]


def _keywords(warning: str) -> list[str]:
    """llguidance's own words would advise options of its own."""
    if "oneOf" in warning:
        return ["oneOf"]
    if name := re.search(r"Unknown format: ([\w.-]+)", warning):
        return [f"format:{name[1]}"]
    return re.findall(r'"([\w$]+)"', warning) or [warning.splitlines()[0]]


def report(schema: str) -> None:
    """Runs in the child, and prints the grammar with its error or its warnings."""

    def compile_schema() -> None:
        before = psutil.Process().memory_info().rss
        rewritten = json.dumps(rewrite(json.loads(schema)))
        for lenient in (False, True):  # Leniency warns even of a `oneOf` that could be enforced.
            grammar = LLMatcher.grammar_from_json_schema(rewritten, overrides=_OPTIONS | {"lenient": lenient})
            matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
            if not matcher.is_error():
                break
        matcher.compute_logit_bias()
        size = psutil.Process().memory_info().rss - before
        found.update(size=size, grammar=grammar, error=matcher.get_error(), warnings=matcher.get_grammar_warnings())

    found: dict[str, Any] = {}
    for kind, most in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, MAX_SECONDS),
        (resource.RLIMIT_DATA, MAX_MEMORY),
    ):
        with contextlib.suppress(ValueError, OSError):  # The system's own limit is lower, or it has none.
            resource.setrlimit(kind, (most, most))
    threading.stack_size(_STACK)
    thread = threading.Thread(target=compile_schema)
    thread.start()
    thread.join()
    print(json.dumps(found))
    sys.exit(not found)
