"""`pipelines generate`"""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dataprocessing.files.decoding import read_text
from pipelines.cli import flags as shared
from pipelines.cli.batch import Batch, Record
from pipelines.cli.flags import FILE, flag, flags, take
from pipelines.cli.terminal import note, write
from pipelines.errors import PipelinesError
from pipelines.options import GenerationOptions, LoadOptions

if TYPE_CHECKING:
    from pipelines.engine.request import Request
    from pipelines.library.driver import Progress
    from pipelines.library.language_model import LanguageModel

_EARLY_STOPPING = {None: None, "true": True, "false": False, "never": "never"}


@click.command("generate")
@flags(
    flag("--prompt", str, "Repeatable; several run as one batch.", multiple=True),
    flag("--prompt-file", str, "A whole file as one prompt.", metavar="FILE"),
    *shared.FILES,
    flag("--raw", bool, "Skip the chat template."),
    flag("--suffix", str, "Fill in the middle, between the prompt and this text."),
    flag("--json-schema", FILE, "Generate JSON that follows this schema."),
    *shared.SAMPLING,
    flag("--min-new-tokens", int, "Ban the end-of-sequence token until then."),
    flag("--ignore-eos", bool, "Carry on past an end-of-sequence token."),
    flag("--no-repeat-ngram-size", int, "Never repeat a run of this many tokens."),
    flag("--echo", bool, "Start the text, and its log-probabilities, with the prompt."),
    flag("--logprobs", int, "Report log-probabilities with this many alternatives (0 to 20). Implies --json."),
    flag("--num-beams", int, "Above 1, beam search."),
    flag("--length-penalty", float, "A beam's score is divided by its length to this power."),
    flag("--early-stopping", click.Choice(["true", "false", "never"]), "When beam search ends, as in transformers."),
    flag("--decoder-start-token-id", int, "An encoder-decoder's first token."),
    flag("--forced-bos-token-id", int, "The first generated token; -1 for none."),
    flag("--forced-eos-token-id", int, "The last token, if the length limit is reached; -1 for none."),
    flag("--truncate", bool, "Cut an encoder-decoder's over-long input, rather than refuse it."),
    *shared.SNAPSHOTS,
    *shared.MODEL,
)
def command(
    model: str | None, prompt: tuple[str, ...], load_cache: Path | None, save_cache: Path | None, **given: Any
) -> None:
    """Generates text. Options that are not set come from the model's generation config.

    \b
    Examples:
      pipelines generate --prompt "Why is the sky blue?"
      pipelines generate --model openai-community/gpt2 --prompt "Once upon" --max-new-tokens 40 --top-p 0.9
      pipelines generate --input-file questions.csv --output-file answers.jsonl
    """
    given["early_stopping"] = _EARLY_STOPPING[given["early_stopping"]]
    given["json_schema"] = given["json_schema"] and _read_schema(given["json_schema"])
    loading, options = take(LoadOptions, given), take(GenerationOptions, given)
    with Batch(given, prompt, "--prompt") as batch:
        batch.as_json |= options.logprobs is not None
        batch.open()
        loaded = shared.load_language_model(model, loading)
        shared.prepare_snapshots(loaded, load_cache, save_cache)
        run = _Run(loaded, options, streams=not batch.as_json)
        ending = "\n" if batch.count == 1 else "\n\n"
        identity = ("generate", loaded._weights.fingerprint, loaded.max_length, options)
        failures = batch.run(run.process, lambda _: write(ending), identity)
        run.report()
        if save_cache:
            note(f"Saved {loaded.cache_dump(save_cache)} tokens to {save_cache}.")
        batch.conclude(failures)


def _read_schema(path: Path) -> Any:
    text = read_text(path, str(path))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PipelinesError(f"{path} is not valid JSON: {error}") from error


class _Run:
    def __init__(self, model: "LanguageModel", options: GenerationOptions, *, streams: bool) -> None:
        self._model, self._options, self._streams = model, options, streams
        self._build = model._builder.with_options(options)
        self._began = time.perf_counter()
        self._first_token: float | None = None
        self._prompt_tokens = self._cached = self._generated = self._requests = 0

    def process(self, texts: Iterator[str | Exception]) -> Iterator[Record | Exception]:
        shown = 0
        for progress, ended in self._model._driver.run(map(self._request, texts)):
            if isinstance(progress, Exception):
                yield progress
                continue
            if self._streams:
                write(progress.total.text[shown:])
                shown = 0 if ended else len(progress.total.text)
            if ended:
                yield progress.total.error or self._record(progress)

    def _request(self, text: str | Exception) -> "Request | Exception":
        try:
            return text if isinstance(text, Exception) else self._build(text)
        except PipelinesError as error:
            return error

    def _record(self, progress: "Progress") -> Record:
        completion = progress.completion(0)
        self._first_token = self._first_token or progress.first_token
        self._requests += 1
        self._prompt_tokens += completion.usage.prompt_tokens
        self._cached += completion.usage.cached_tokens
        self._generated += completion.usage.completion_tokens
        return {name: value for name, value in vars(completion).items() if name != "index"}

    def report(self) -> None:
        ended = time.perf_counter()
        first = self._first_token or ended
        prompt = f"{self._prompt_tokens} prompt tokens" + f" ({self._cached} cached)" * bool(self._cached)
        line = f"{prompt}, {self._generated} generated in {ended - self._began:.2f} s"
        if self._requests == 1 and self._generated > 1 and self._streams_tokens(first, ended):
            speeds = (self._prompt_tokens / (first - self._began), (self._generated - 1) / (ended - first))
            note(f"{line}: prefill {speeds[0]:.0f} tokens/s, decode {speeds[1]:.0f} tokens/s")
        else:
            note(f"{line}: {self._generated / (ended - self._began):.0f} generated tokens/s")

    def _streams_tokens(self, first: float, ended: float) -> bool:
        """Beam search gives all its tokens at once, so it has no decode speed of its own."""
        return first < ended and self._model._builder.defaults.sampling(self._options, 1).num_beams == 1
