"""`pipelines score`"""

import math
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from pipelines.cli import flags as shared
from pipelines.cli.file_jobs.identity import Identity
from pipelines.cli.file_jobs.job import FileJob, Record
from pipelines.cli.flags import flag, flags, option_flag, take
from pipelines.cli.loading import load_generator
from pipelines.cli.terminal import printable, write
from pipelines.options import GenerationOptions, LoadOptions

if TYPE_CHECKING:
    from pipelines.runtime.results import Logprobs

# The least probability of each colour, and its number among a terminal's 256.
_SHADES = ((0.5, 120, "over 50%"), (0.1, 193, "over 10%"), (0.01, 222, "over 1%"), (0.0, 210, "less"))


@click.command("score")
@flags(
    flag("--text", str, "Repeatable.", multiple=True),
    flag("--prompt-file", str, "A whole file as one text.", metavar="FILE"),
    *shared.FILES,
    flag("--source", str, "For an encoder-decoder: the input whose target the text is."),
    flag("--stride", int, "How far the window moves over a long text. [default: half the context]"),
    option_flag("logprobs", dict(GenerationOptions.declared())["logprobs"]),
    *shared.MODEL,
)
def command(
    model: str | None, text: tuple[str, ...], source: str | None, stride: int | None, logprobs: int | None, **given: Any
) -> None:
    """Gives a text's log-likelihood and perplexity. On a terminal, colours each token by its probability.

    \b
    Examples:
      pipelines score --text "The capital of France is Paris."
      pipelines score --prompt-file chapter.txt --max-length 1024 --json
      pipelines score --model google-t5/t5-small --source "translate English to German: Hello" --text "Hallo"
    """
    loading = take(LoadOptions, given)
    with FileJob(given, text, "--text") as job:
        job.as_json |= logprobs is not None
        job.open()
        if loading.draft == "auto":  # Nothing is generated, so none is worth building.
            loading = replace(loading, draft="none")
        hosted = load_generator(model, loading)
        from pipelines.runtime.scoring import score_texts

        def process(texts: Iterator[str | Exception]) -> Iterator[Record | Exception]:
            pairs = (each if isinstance(each, Exception) else (each, source) for each in texts)
            shows_tokens = logprobs is not None or (not job.as_json and _has_colours())
            scores = score_texts(
                hosted, hosted.builder, pairs, stride=stride, logprobs=logprobs or 0, keeps_tokens=shows_tokens
            )
            for score in scores:
                if isinstance(score, Exception):
                    yield score
                    continue
                record = dict(vars(score))
                if job.as_json and logprobs is None:
                    del record["logprobs"]
                yield record

        identity = Identity("score", hosted, flags={"source": source, "stride": stride, "logprobs": logprobs})
        job.conclude(job.run(process, _show, identity))


def _has_colours() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def _show(record: Record) -> None:
    if "error" in record:
        write("failed\n")
        return
    if _has_colours():
        legend = " ".join(_paint(f" {label} ", colour) for _, colour, label in _SHADES)
        click.echo(f"{_coloured(record['logprobs'])}\n{legend}")
    perplexity = "undefined" if record["perplexity"] is None else f"{record['perplexity']:.3f}"
    write(f"{record['tokens']} tokens, log-probability {record['logprob']:.3f}, perplexity {perplexity}\n")


def _paint(text: str, colour: int) -> str:
    return "\n".join(click.style(line, fg=16, bg=colour) for line in text.split("\n"))


def _coloured(logprobs: "Logprobs") -> str:
    """Tokens that are parts of one character share it, and their probabilities multiply."""
    painted, pending, total = [], b"", 0.0
    for label, logprob in zip(logprobs.tokens, logprobs.token_logprobs, strict=True):
        if label.startswith("bytes:\\x"):
            pending += bytes.fromhex(label.removeprefix("bytes:").replace("\\x", ""))
        else:
            pending += label.encode()
        total += logprob or 0
        try:
            text = printable(pending.decode())
        except UnicodeDecodeError:
            continue
        colour = next(colour for floor, colour, _ in _SHADES if math.exp(total) >= floor)
        painted.append(text if logprob is None else _paint(text, colour))
        pending, total = b"", 0.0
    return "".join(painted)
