"""The log-likelihood of texts of any length."""

import itertools
import numbers
from collections import deque
from collections.abc import Iterable, Iterator

from dataprocessing.detokenizer import Detokenizer
from pipelines.engine.prompts import RequestBuilder
from pipelines.engine.request import Request, Sampling, ScoredToken
from pipelines.errors import OptionError, PipelinesError
from pipelines.library.driver import Driver
from pipelines.library.results import Score, as_score
from pipelines.options import MAX_LOGPROBS, check_kind, check_number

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
    driver: Driver, builder: RequestBuilder, pairs: Iterable[Pair | Exception], *, stride: int | None, logprobs: int
) -> Iterator[Score | Exception]:
    """In order. A text that cannot be scored gives its error in its place."""
    size = min(driver.model.max_length, driver.model.cache.capacity)
    if size < 2:
        raise OptionError("max_length", "must be at least 2 to score a text")
    if builder.has_encoder and stride is not None:
        raise OptionError("stride", "applies only to decoders")
    check_kind("logprobs", logprobs, numbers.Integral, "a whole number", optional=False)
    check_number("logprobs", logprobs, 0, MAX_LOGPROBS, whole=True)
    check_number("stride", stride, 1, size - 1, whole=True)
    plans: deque[list[int]] = deque()  # For each text, the tokens to skip in each of its requests

    def requests() -> Iterator[Request | Exception]:
        for pair in pairs:
            parts: list[tuple[Request | Exception, int]]
            try:
                parts = (
                    [(pair, 0)] if isinstance(pair, Exception) else [*_requests(builder, pair, size, stride, logprobs)]
                )
            except PipelinesError as error:
                parts = [(error, 0)]
            plans.append([skip for _, skip in parts])
            yield from (request for request, _ in parts)

    done = driver.finish(requests())
    for first in done:
        skips = plans.popleft()
        scored: list[ScoredToken] = []
        error = None
        for skip, result in zip(skips, itertools.chain([first], done), strict=False):
            if isinstance(result, Exception):
                error = result
            else:
                scored += result.total.scored[skip:]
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
        yield Request(tokens=tokens[start:end], sampling=sampling, logprobs=logprobs, echo=pieces[start:end]), skip


def _with_offsets(scored: list[ScoredToken]) -> list[ScoredToken]:
    """Counts from the start of the whole text, not of each window."""
    text = Detokenizer()
    placed = []
    for entry in scored:
        text.push(entry.piece)
        placed.append(entry._replace(offset=text.piece_start))
    return placed
