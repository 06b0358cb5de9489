"""Compiles the schemas of a reply once in a process of its own, before this one trusts it.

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
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import psutil
from llguidance import LLMatcher, LLTokenizer

from pipelines.engine.reply_grammar import ReplyShape, write_grammar
from pipelines.errors import OptionError

MAX_SECONDS = 5
MAX_MEMORY = 256 * 2**20
_STACK = 2 * 2**20
"""A quarter of what threads usually have, so that the real compilation has room to spare."""
_OVERHEAD = 6 * 2**20
"""What the first compilation in a process takes, whatever the schema."""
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
    unenforced = tuple(dict.fromkeys(found["unenforced"]))
    if unenforced:
        _log.warning("The JSON schema is followed, but this in it cannot be enforced: %.300s.", ", ".join(unenforced))
    return Verdict(found["grammar"], unenforced, max(found["size"] - _OVERHEAD, 0))


def _cause(error: str) -> str:
    """The first line, or what is wrong with a pattern. The rest is llguidance's inner state."""
    if error.startswith("NoExtensionBias"):
        return "no JSON text fits it"
    pattern = re.search(r"^error: (.*)", error, re.MULTILINE)
    return f"in a pattern, {pattern[1]}" if pattern else re.sub(r"^at \d+\(\d+\): ", "", error.splitlines()[0])


def _keywords(warning: str) -> list[str]:
    """llguidance's own words would advise options of its own."""
    if "oneOf" in warning:
        return ["oneOf"]
    if name := re.search(r"Unknown format: ([\w.-]+)", warning):
        return [f"format:{name[1]}"]
    return re.findall(r'"([\w$]+)"', warning) or [warning.splitlines()[0]]


def _compile(shape: ReplyShape) -> dict[str, Any]:
    before = psutil.Process().memory_info().rss
    for lenient in (False, True):  # Leniency warns even of a `oneOf` that could be enforced.
        try:
            grammar, unenforced = write_grammar(shape, {}, lenient=lenient)  # Bytes have no special tokens.
        except ValueError as error:
            return {"error": str(error)}
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
        if not matcher.is_error():
            break
    matcher.compute_logit_bias()
    if matcher.is_error():
        return {"error": _blame(shape, _cause(matcher.get_error()))}
    size = psutil.Process().memory_info().rss - before
    unenforced += [name for warning in matcher.get_grammar_warnings() for name in _keywords(warning)]
    grammar, _ = write_grammar(shape, shape.tokens, lenient=lenient)
    return {"error": "", "size": size, "grammar": grammar, "unenforced": unenforced}


def _blame(shape: ReplyShape, cause: str) -> str:
    """Names the tool whose schema is at fault."""
    for tool in shape.markup.tools:
        alone = ReplyShape(markup=replace(shape.markup, tools=(tool,)))
        if LLMatcher.validate_grammar(write_grammar(alone, {}, lenient=True)[0]):
            return f"in the parameters of {tool.name}, {cause}"
    return cause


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
    threading.stack_size(_STACK)
    thread = threading.Thread(target=compile_shape)
    thread.start()
    thread.join()
    print(json.dumps(found))
    sys.exit(not found)
