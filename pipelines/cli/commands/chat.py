"""`pipelines chat`"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from pipelines.cli import flags as shared
from pipelines.cli.flags import flags, option_flags, take
from pipelines.cli.loading import load_generator
from pipelines.cli.terminal import ReplyWriter, explain, note, write
from pipelines.errors import ContextLengthError, OptionError, PipelinesError
from pipelines.options import GenerationOptions, LoadOptions

if TYPE_CHECKING:
    from pipelines.engine.request import Request
    from pipelines.runtime.generator import HostedGenerator

_ROOM_FOR_AN_ANSWER = 256
_HELP = """\
/clear     Forget the conversation
/help      Show this
/bye       Leave; so do /exit and Ctrl-D
Ctrl-C     Stop an answer
Alt-Enter  Start a new line. Pasted lines stay one message, which Enter sends."""
Messages = list[dict[str, str]]


@click.command("chat")
@flags(*option_flags(GenerationOptions, "chat"), *shared.MODEL)
def command(model: str | None, **given: Any) -> None:
    """Holds a conversation. Ctrl-C stops an answer, /help lists the commands, and /bye leaves.

    \b
    Examples:
      pipelines chat
      pipelines chat --model HuggingFaceTB/SmolLM2-1.7B-Instruct --quantization-encoding q8_0 --system "Be brief."
    """
    loading, options = take(LoadOptions, given), take(GenerationOptions, given)
    hosted = load_generator(model, loading)
    if not hosted.builder.has_template:
        raise PipelinesError(f"{model} has no chat template; use `pipelines generate`")
    history: Messages = []
    for line in _messages():
        if line.strip() in ("/help", "/?"):
            note(_HELP)
            continue
        if line.strip() == "/clear":
            history.clear()
            note("[The conversation is forgotten.]")
            continue
        turns = [*history, {"role": "user", "content": line}]
        try:
            request = _fit(hosted, turns, options)
            history = [*turns, {"role": "assistant", "content": _answer(hosted, request)}]
        except OptionError:
            raise
        except PipelinesError as error:
            note(f"Error: {explain(error)}")


def _messages() -> Iterator[str]:
    """On a terminal, a paste is one message however many lines it has. In a pipe, each line is one."""
    interactive = sys.stdin.isatty()
    read = _editor() if interactive else input
    if interactive:
        note("/help lists the commands, and /bye leaves.")
    while True:
        try:
            message = read()
        except KeyboardInterrupt:
            if not interactive:
                raise
            continue
        except EOFError:
            return
        if message.strip() in ("/bye", "/exit"):
            return
        if message.strip():
            yield message


def _editor() -> Callable[[], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.formatted_text import FormattedText
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")  # Not every terminal tells where its cursor is.
    # Without a style its space is not written, and scripts wait for that.
    sign = FormattedText([("fg:ansidefault", "> ")])
    return PromptSession[str](sign, key_bindings=keys, output=create_output(always_prefer_tty=True)).prompt


def _fit(hosted: "HostedGenerator", turns: Messages, options: GenerationOptions) -> "Request":
    """Once an answer has no room, drops the older half of the exchanges that would still fit.

    Any drop moves all later tokens, and so costs the prefix cache. A large one lasts for many turns.
    """
    build = hosted.builder.with_options(options)
    usual_length = hosted.builder.defaults.max_new_tokens(0) or sys.maxsize
    room = min(_ROOM_FOR_AN_ANSWER, hosted.model.max_length // 4, usual_length)
    shortest = build(turns[-1:])
    largest = None
    for dropped in range(0, len(turns), 2):
        try:
            request = build(turns[dropped:])
        except ContextLengthError:
            continue
        if options.max_new_tokens is None and request.sampling.max_new_tokens < room:
            continue
        largest = largest or request.prompt_tokens
        if not dropped or 2 * request.prompt_tokens <= largest + shortest.prompt_tokens:
            break
    if dropped:
        note(f"[The {dropped} oldest messages have left the context.]")
        del turns[:dropped]
    return request


def _answer(hosted: "HostedGenerator", request: "Request") -> str:
    from pipelines.runtime.replies import Reply, progress

    # An exception in the middle of a step would cost the cache, so Ctrl-C only sets a flag.
    stopped = threading.Event()
    usual = signal.signal(signal.SIGINT, lambda *_: stopped.set())
    steps, writer = progress(hosted, [request]), ReplyWriter()
    try:
        for reply, news, ended in steps:
            assert isinstance(reply, Reply)
            if reply.error:
                raise reply.error
            writer.update(news, ended=ended)
            text, reason = reply.text, reply.finish_reason
            if stopped.is_set():
                break
    finally:
        steps.close()
        signal.signal(signal.SIGINT, usual)
    write("\n")
    if reason is None:
        note("[Stopped.]")
    elif reason == "length":
        note("[The answer reached the length limit.]")
    return text
