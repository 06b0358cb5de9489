"""`pipelines generate`"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipelines.cli import flags as shared
from pipelines.cli.file_jobs.identity import Identity
from pipelines.cli.file_jobs.job import FileJob, Record, requests_for
from pipelines.cli.flags import flag, flags, option_flags, take
from pipelines.cli.loading import load_generator, prepare_snapshots, save_snapshot
from pipelines.cli.terminal import ReplyWriter, note, write
from pipelines.errors import PipelinesError
from pipelines.options import GenerationOptions, LoadOptions

if TYPE_CHECKING:
    from pipelines.runtime.generator import HostedGenerator
    from pipelines.runtime.replies import Reply


@click.command("generate")
@click.argument("text", metavar="[PROMPT]", required=False)
@flags(
    flag("--prompt", str, "Repeatable; several run as one batch.", multiple=True),
    flag("--prompt-file", str, "A whole file as one prompt.", metavar="FILE"),
    *shared.FILES,
    *option_flags(GenerationOptions, "generate"),
    *shared.SNAPSHOTS,
    *shared.MODEL,
)
def command(
    text: str | None,
    model: str | None,
    prompt: tuple[str, ...],
    load_cache: Path | None,
    save_cache: Path | None,
    **given: Any,
) -> None:
    """Generates text. Options that are not set come from the model's generation config.

    \b
    Examples:
      pipelines generate "Why is the sky blue?"
      pipelines generate -m openai-community/gpt2 "Once upon" --max-new-tokens 40 --top-p 0.9
      pipelines generate --input-file questions.csv --output-file answers.jsonl
      pipelines generate --input-file reviews.csv --template "Good or bad? {review}" \\
          --choice good --choice bad --output-file labels.csv
    """
    loading, options = take(LoadOptions, given), take(GenerationOptions, given)
    if text is not None and prompt:
        raise click.UsageError(f"got {text!r} beside --prompt; put a prompt of several words in quotation marks")
    prompts = prompt if text is None else (text,)
    with FileJob(given, prompts, "--prompt") as job:
        if options.logprobs is not None and job.writes_table:
            raise click.UsageError("--logprobs needs an --output-file of JSON Lines")
        job.as_json |= options.logprobs is not None
        job.open(cells=["text", "finish_reason"], conversations=True)
        hosted = load_generator(model, loading)
        prepare_snapshots(hosted, load_cache, save_cache)
        run = _Run(hosted, options, streams=not job.as_json)
        ending = "\n" if job.count == 1 else "\n\n"
        identity = Identity("generate", hosted, options)
        failures = job.run(run.process, lambda _: write(ending), identity)
        run.report()
        save_snapshot(hosted, save_cache)
        job.conclude(failures)


class _Run:
    def __init__(self, hosted: "HostedGenerator", options: GenerationOptions, *, streams: bool) -> None:
        self._hosted, self._options, self._streams = hosted, options, streams
        self._build = hosted.builder.with_options(options)
        self._began = time.perf_counter()
        self._first_token: float | None = None
        self._prompt_tokens = self._cached = self._generated = self._requests = 0

    def process(self, texts: Iterator[str | Exception]) -> Iterator[Record | Exception]:
        from pipelines.runtime.replies import progress

        writer = ReplyWriter()
        for reply, news, ended in progress(self._hosted, requests_for(texts, self._build)):
            if isinstance(reply, Exception):
                yield reply
                continue
            if self._streams:
                writer.update(news, ended=ended)
            if ended:
                yield reply.error or self._cut_answer(reply.finish_reason) or self._record(reply)

    def _cut_answer(self, finish_reason: str | None) -> PipelinesError | None:
        """Half of an object is of no use. A choice is checked by its text."""
        if finish_reason != "length" or not self._options.answer_form or self._options.choices:
            return None
        return PipelinesError(
            f"the reply was cut before it completed {self._options.answer_form}; allow it more tokens"
        )

    def _record(self, reply: "Reply") -> Record:
        completion = reply.completion(0)
        self._first_token = self._first_token or reply.first_token
        self._requests += 1
        self._prompt_tokens += completion.usage.prompt_tokens
        self._cached += completion.usage.cached_tokens
        self._generated += completion.usage.completion_tokens
        left_out = {"index", "tool_calls"} | (set() if completion.reasoning_content else {"reasoning_content"})
        return {name: value for name, value in vars(completion).items() if name not in left_out}

    def report(self) -> None:
        ended = time.perf_counter()
        first = self._first_token or ended
        prompt = f"{self._prompt_tokens} prompt tokens"
        if self._cached:
            prompt += f" ({self._cached} cached)"
        line = f"{prompt}, {self._generated} generated in {ended - self._began:.2f} s"
        if self._requests == 1 and self._generated > 1 and self._streams_tokens(first, ended):
            speeds = (self._prompt_tokens / (first - self._began), (self._generated - 1) / (ended - first))
            line += f": prefill {speeds[0]:.0f} tokens/s, decode {speeds[1]:.0f} tokens/s"
        else:
            line += f": {self._generated / (ended - self._began):.0f} generated tokens/s"
        counts = self._hosted.statistics()
        if counts.guessed_tokens:
            line += f"; {counts.accepted_tokens} of {counts.guessed_tokens} guesses held"
        note(line)

    def _streams_tokens(self, first: float, ended: float) -> bool:
        """Beam search gives all its tokens at once, so it has no decode speed of its own."""
        return first < ended and self._hosted.builder.defaults.sampling(self._options, 1).num_beams == 1
