"""Lets several threads share one engine. Whichever of them wants an update runs the next step for all."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field

from kvcache.manager import CachedSequence, KVCacheManager
from pipelines.engine.engine import Engine
from pipelines.engine.request import Request, Update
from pipelines.errors import PipelinesError
from pipelines.library.results import Completion, Timing, Usage, as_logprobs
from pipelines.models.compiled import check_not_forked
from pipelines.models.decoder import DecoderModel


@dataclass
class Progress:
    """One request's output so far."""

    total: Update
    began: float = field(default_factory=time.perf_counter)
    first_token: float | None = None
    ended: float = 0.0

    def absorb(self, update: Update) -> None:
        self.ended = time.perf_counter()
        if update.token_ids and self.first_token is None:
            self.first_token = self.ended
        self.total.absorb(update)

    def completion(self, index: int) -> Completion:
        total, request = self.total, self.total.request
        if total.error:
            raise total.error
        assert total.finish_reason is not None
        return Completion(
            index=index,
            text=total.text,
            token_ids=total.token_ids,
            finish_reason=total.finish_reason,
            logprobs=None if request.logprobs is None else as_logprobs(total.scored),
            usage=Usage(request.prompt_tokens, len(total.token_ids), total.cached_tokens),
            timing=Timing((self.first_token or self.ended) - self.began, self.ended - self.began),
        )


class Driver:
    def __init__(self, model: DecoderModel) -> None:
        self.model = model
        self.engine = Engine(model)
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()
        self._progress: dict[Request, Progress] = {}
        # The garbage collector may run in the middle of a step, so what it frees is only noted here.
        self._abandoned: deque[Request] = deque()
        self._dropped: deque[tuple[weakref.ref[KVCacheManager], CachedSequence]] = deque()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Threads queue at the turnstile, so that one which steps in a loop cannot keep the others out."""
        check_not_forked()
        with self._turnstile:
            self._lock.acquire()
        try:
            self._collect()
            yield
        finally:
            self._lock.release()

    def reset(self, max_length: int | None = None, max_batch_size: int | None = None) -> None:
        """Starts over with an empty cache. The caller is exclusive."""
        self.model.configure(max_length or self.model.max_length, max_batch_size or self.model.max_batch_size)
        for request, progress in self._progress.items():
            progress.absorb(Update(request, error=PipelinesError("the model was reset during this request")))
        self._progress.clear()
        self.engine = Engine(self.model)

    def run(self, requests: Iterable[Request | Exception]) -> Generator[tuple[Progress | Exception, bool], None, None]:
        """Keeps a few batches of requests going, and yields the oldest after each step, with whether it has ended.

        An exception among the requests is passed on in its place.
        """
        queue: deque[Progress | Exception] = deque()
        source = iter(requests)
        try:
            while True:
                while len(queue) < 4 * self.model.max_batch_size and (item := next(source, None)) is not None:
                    queue.append(item if isinstance(item, Exception) else self._add(item))
                if not queue:
                    return
                oldest = queue[0]
                ended = isinstance(oldest, Exception) or self._step(oldest)
                if ended:
                    queue.popleft()
                yield oldest, ended
        finally:
            self._abandoned.extend(item.total.request for item in queue if isinstance(item, Progress))

    def finish(self, requests: Iterable[Request | Exception]) -> Iterator[Progress | Exception]:
        """Each request once it has ended, in order; for one that failed, its error."""
        for item, ended in self.run(requests):
            if ended:
                yield item if isinstance(item, Exception) else item.total.error or item

    def drop_sequence(self, cache: "weakref.ref[KVCacheManager]", sequence: CachedSequence) -> None:
        self._dropped.append((cache, sequence))

    def _add(self, request: Request) -> Progress:
        progress = Progress(Update(request))
        with self.exclusive():
            self.engine.add(request)
            self._progress[request] = progress
        return progress

    def _collect(self) -> None:
        while self._abandoned:
            request = self._abandoned.popleft()
            self.engine.cancel(request)
            self._progress.pop(request, None)
        while self._dropped:
            cache, sequence = self._dropped.popleft()
            if cache() is self.model.cache:
                self.model.cache.release(sequence)

    def _step(self, wanted: Progress) -> bool:
        with self.exclusive():
            if wanted.total.final:
                return True
            try:
                for update in self.engine.step():
                    self._progress[update.request].absorb(update)
                    if update.final:
                        del self._progress[update.request]
            except BaseException:  # After Ctrl-C in mid-step, no page count can be trusted.
                self.reset()
                raise
            return wanted.total.final
