"""The log-likelihood of texts of any length."""

import itertools
import numbers
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from dataprocessing.detokenizer import Detokenizer
from pipelines.checks import check_kind, check_number
from pipelines.engine.events import ScoredToken
from pipelines.engine.prompts import RequestBuilder
from pipelines.engine.request import Request
from pipelines.engine.sampling import Sampling
from pipelines.errors import OptionError, PipelinesError
from pipelines.options import GenerationOptions
from pipelines.runtime.generator import HostedGenerator
from pipelines.runtime.replies import finished
from pipelines.runtime.results import Score, as_score

Pair = tuple[str, str | None]
"""A text, and for an encoder-decoder its source."""


def windows(length: int, size: int, stride: int) -> list[tuple[int, int, int]]:
    """Each window's start and end, and how many of its tokens an earlier window has scored."""
    spans = [(0, min(size, length), 0)]
    while spans[-1][1] < length:
        start = spans[-1][0] + stride
        spans.append((start, min(start + size, length), spans[-1][1] - start))
    return spans


def score_texts(
    hosted: HostedGenerator,
    builder: RequestBuilder,
    pairs: Iterable[Pair | Exception],
    *,
    stride: int | None,
    logprobs: int,
) -> Iterator[Score | Exception]:
    """In order. A text that cannot be scored gives its error in its place."""
    size = min(hosted.model.max_length, hosted.model.cache.longest())
    if size < 2:
        raise OptionError("max_length", "must be at least 2 to score a text")
    if builder.has_encoder and stride is not None:
        raise OptionError("stride", "applies only to decoders")
    check_kind("logprobs", logprobs, numbers.Integral, "a whole number", optional=False)
    GenerationOptions.check("logprobs", logprobs)
    check_number("stride", stride, 1, size - 1, whole=True)
    plans: deque[list[int]] = deque()  # For each text, the tokens to skip in each of its requests

    def parts_of(pair: Pair | Exception) -> Sequence[tuple[Request | Exception, int]]:
        if isinstance(pair, Exception):
            return [(pair, 0)]
        try:
            return list(_requests(builder, pair, size, stride, logprobs))
        except PipelinesError as error:
            return [(error, 0)]

    def requests() -> Iterator[Request | Exception]:
        for pair in pairs:
            parts = parts_of(pair)
            plans.append([skip for _, skip in parts])
            yield from (request for request, _ in parts)

    done = finished(hosted, requests())
    for first in done:
        skips = plans.popleft()
        scored: list[ScoredToken] = []
        error = None
        for skip, result in zip(skips, itertools.chain([first], done), strict=False):
            if isinstance(result, Exception):
                error = result
            else:
                scored += result.scored[skip:]
        yield error or as_score(scored if len(skips) == 1 else _with_offsets(scored))


def _requests(
    builder: RequestBuilder, pair: Pair, size: int, stride: int | None, logprobs: int
) -> Iterator[tuple[Request, int]]:
    text, source = pair
    if builder.has_encoder != (source is not None):
        needed = "is needed for an encoder-decoder" if builder.has_encoder else "applies only to encoder-decoders"
        raise OptionError("source", needed)
    if source is not None:
        yield builder.with_target(text, logprobs)(source), 1
        return
    tokens, pieces = builder.echoed(text)
    sampling = Sampling(max_new_tokens=0)
    for start, end, skip in windows(len(tokens), size, stride or size // 2):
        window, echo = tokens[start:end], pieces[start:end]
        yield Request(tokens=window, adapter=builder.adapter, sampling=sampling, logprobs=logprobs, echo=echo), skip


def _with_offsets(scored: list[ScoredToken]) -> list[ScoredToken]:
    """Counts from the start of the whole text, not of each window."""
    text = Detokenizer()
    placed = []
    for entry in scored:
        text.push(entry.piece)
        placed.append(entry._replace(offset=text.piece_start))
    return placed
