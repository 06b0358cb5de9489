"""The log-likelihood of texts of any length."""

import itertools
import numbers
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from dataprocessing.detokenizer import Detokenizer
from kvcache.prefix import Caller
from pipelines.checks import check_kind, check_number
from pipelines.engine.events import ScoredToken
from pipelines.engine.request import Request
from pipelines.engine.sampling import Sampling
from pipelines.errors import OptionError, PipelinesError
from pipelines.options import GenerationOptions
from pipelines.prompts.requests import RequestBuilder
from pipelines.runtime.generator import HostedGenerator
from pipelines.runtime.replies import finished
from pipelines.runtime.results import Score, as_score

Pair = tuple[str, str | None]
"""A text, and for an encoder-decoder its source."""


class _Window(NamedTuple):
    request: Request | Exception
    skip: int = 0
    """How many of its tokens an earlier window has scored."""
    is_last: bool = True


def score_texts(
    hosted: HostedGenerator,
    builder: RequestBuilder,
    pairs: Iterable[Pair | Exception],
    *,
    stride: int | None,
    logprobs: int,
    keeps_tokens: bool = True,
) -> Iterator[Score | Exception]:
    """In order. A text that cannot be scored gives its error in its place. Only its tokens' scores grow with it."""
    size = min(hosted.model.max_length, hosted.model.cache.longest())
    if size < 2:
        raise OptionError("max_length", "must be at least 2 to score a text")
    if builder.has_encoder and stride is not None:
        raise OptionError("stride", "applies only to decoders")
    check_kind("logprobs", logprobs, numbers.Integral, "a whole number", optional=False)
    GenerationOptions.check("logprobs", logprobs)
    check_number("stride", stride, 1, size - 1, whole=True)
    submitted: deque[_Window] = deque()
    caller = Caller()

    def windows_of(pair: Pair | Exception) -> Iterator[_Window]:
        if isinstance(pair, Exception):
            yield _Window(pair)
            return
        try:
            yield from _windows(builder, pair, size, stride or size // 2, logprobs, caller)
        except PipelinesError as error:
            yield _Window(error)

    def requests() -> Iterator[Request | Exception]:
        for window in itertools.chain.from_iterable(map(windows_of, pairs)):
            submitted.append(window)
            yield window.request

    scored: list[ScoredToken] = []
    values, error = array("d"), None
    for result in finished(hosted, requests()):
        window = submitted.popleft()
        if isinstance(result, Exception):
            error = result
        else:
            new = result.scored[window.skip :]
            values.extend(entry.logprob for entry in new if entry.logprob is not None)
            scored += new if keeps_tokens else ()
        if window.is_last:
            yield error or as_score(
                values, _with_offsets(scored) if window.skip and not builder.has_encoder else scored
            )
            scored, values, error = [], array("d"), None


def _windows(
    builder: RequestBuilder, pair: Pair, size: int, stride: int, logprobs: int, caller: Caller
) -> Iterator[_Window]:
    text, source = pair
    if builder.has_encoder != (source is not None):
        needed = "is needed for an encoder-decoder" if builder.has_encoder else "applies only to encoder-decoders"
        raise OptionError("source", needed)
    if source is not None:
        yield _Window(replace(builder.with_target(text, logprobs)(source), caller=caller), skip=1)
        return
    upcoming, skip = builder.echoed(text), 0
    held = list(itertools.islice(upcoming, size + 1))  # One more tells whether the window is the last.
    if len(held) > size:
        caller = replace(caller, is_cached=False)
    while True:
        request = Request(
            tokens=[token for token, _ in held[:size]],
            echo=[piece for _, piece in held[:size]],
            adapter=builder.adapter,
            caller=caller,
            sampling=Sampling(max_new_tokens=0),
            logprobs=logprobs,
        )
        yield _Window(request, skip, is_last=len(held) <= size)
        if len(held) <= size:
            return
        held, skip = [*held[stride:], *itertools.islice(upcoming, stride)], size - stride


def _with_offsets(scored: list[ScoredToken]) -> list[ScoredToken]:
    """Counts from the start of the whole text, not of each window."""
    text = Detokenizer()
    placed = []
    for entry in scored:
        text.push(entry.piece)
        placed.append(entry._replace(offset=text.piece_start))
    return placed
