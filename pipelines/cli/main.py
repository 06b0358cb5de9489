"""The command group, and how every command ends."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from pipelines.cli.commands import cache, chat, classify, doctor, embed, export, generate, listing, pull, score, serve
from pipelines.cli.terminal import explain, printable
from pipelines.errors import PipelinesError, user_errors
from pipelines.serve.settings import REQUEST_LOGGER
from pipelines.version import __version__

_INTERRUPTED, _PIPE_CLOSED, _TERMINATED = 130, 141, 143


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno == logging.WARNING and record.name != REQUEST_LOGGER
        prefix = "Warning: " if is_warning else ""
        print(prefix + printable(self.format(record)), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _unwinding_at_sigterm() -> Iterator[None]:
    """As at Ctrl-C, half-written downloads and builds are removed."""
    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        logger = logging.getLogger("pipelines")
        logger.handlers, logger.propagate = [_Messages()], False
        logger.setLevel(logging.INFO)
        # NumPy's BLAS does no work here, but its idle threads would spin on the kernels' cores at start.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        try:
            with _unwinding_at_sigterm(), user_errors():
                result = super().invoke(ctx)
                sys.stdout.flush()
                return result
        except PipelinesError as error:
            raise click.ClickException(printable(explain(error))) from error
        except MemoryError as error:
            raise click.ClickException("out of memory; try a smaller --kv-cache-tokens, or a q8_0 encoding") from error
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush it again at exit.
            sys.exit(_PIPE_CLOSED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, package_name="max-pipelines")
def main() -> None:
    """Runs language models as MAX graphs.

    \b
    Examples:
      pipelines generate "Why is the sky blue?"
      pipelines chat
      pipelines serve --model HuggingFaceTB/SmolLM2-135M-Instruct
      pipelines embed --input-file texts.csv --output-file vectors.npy

    \b
    Shell completion, for bash (zsh_source and fish_source work alike):
      eval "$(_PIPELINES_COMPLETE=bash_source pipelines)"
    """


for _module in (generate, chat, score, embed, classify, serve, pull, export, listing, cache, doctor):
    main.add_command(_module.command)
