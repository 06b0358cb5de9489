"""Chooses the next batch under a token budget. It holds no tensors and does no I/O."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from kvcache.manager import CachedSequence, KVCacheManager
from pipelines.engine.job import Job
from pipelines.errors import PipelinesError

TOKEN_BUDGET = 512
"""Prompt tokens in a step: the longest that a prefill keeps other streams waiting."""
_WORTH_WAITING = 16
"""Tokens that a request must be about to find in the cache for it to wait a step."""


@dataclass(frozen=True)
class Feed:
    job: Job
    counts: list[int]
    """Tokens for each of its sequences."""
    complete: bool
    """They reach the end of every sequence, so the next tokens can be chosen."""


@dataclass
class Batch:
    budget: int
    """Prompt tokens that it may still take."""
    feeds: list[Feed] = field(default_factory=list)
    sources: list[tuple[CachedSequence, list[int]]] = field(default_factory=list)
    """To be encoded first."""
    steps: int = 1
    """Decode steps for which pages are reserved."""
    failed: list[Job] = field(default_factory=list)


class Scheduler:
    """First come, first served. When pages run out, the youngest job gives its own back and waits again."""

    def __init__(
        self, cache: KVCacheManager, max_batch_size: int, max_steps: int, token_budget: int = TOKEN_BUDGET
    ) -> None:
        self.cache = cache
        self.max_batch_size = max_batch_size
        self.max_steps = max_steps
        self.token_budget = token_budget
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.preemptions = 0

    def add(self, job: Job) -> None:
        self.waiting.append(job)

    def remove(self, job: Job) -> None:
        if job in self.running:
            self.running.remove(job)
            self._release(job)
        elif job in self.waiting:
            self.waiting.remove(job)

    def schedule(self) -> Batch:
        batch = Batch(self.token_budget)
        preemptions = self.preemptions
        for job in list(self.running):
            while job.contexts[0].cache and not self._feed(job, batch):
                self.preemptions += 1
                self.waiting.appendleft(self.running.pop())
                self._release(self.waiting[0])
        if self.preemptions == preemptions or not self.running:
            self._admit(batch)
        self._reserve_steps(batch)
        return batch

    def _feed(self, job: Job, batch: Batch) -> bool:
        """Adds the job's next tokens to the batch, if it is ready for any. False if pages are lacking."""
        source = job.contexts[0].held.source
        if job.owes_scores or (source and not source.length and len(job.contexts) > 1):
            return True
        for context in job.contexts[1:] if source else ():  # Beams that resume share the source, once encoded.
            context.held.source = context.held.source or (source and self.cache.fork(source))
        # A sequence's last token costs nothing, so decoding never waits; and beams reach theirs together.
        costs = [max(context.pending - 1, 0) for context in job.contexts]
        complete = sum(costs) <= max(batch.budget, 0)
        if complete:
            counts = [context.pending + len(context.draft) for context in job.contexts]
        else:
            earlier = itertools.accumulate(costs, initial=0)
            counts = [max(min(cost, batch.budget - used), 0) for cost, used in zip(costs, earlier, strict=False)]
        if not all(self.cache.reserve(c.held, n) for c, n in zip(job.contexts, counts, strict=True) if n):
            return False
        if any(counts):
            batch.feeds.append(Feed(job, counts, complete))
            batch.budget -= sum(costs if complete else counts)
        return True

    def _admit(self, batch: Batch) -> None:
        free = self.max_batch_size - sum(job.width for job in self.running)
        for job in list(itertools.islice(self.waiting, self.max_batch_size)):
            if batch.budget <= 0 or job.width > free:
                return
            started = self._start(job, batch)
            if started:
                self.waiting.remove(job)
                self.running.append(job)
                free -= job.width
                self._feed(job, batch)
            elif started is None:
                continue
            elif self.running:
                return
            else:
                job.error = PipelinesError("the KV cache has no room: open sequences hold its pages; close some")
                batch.failed.append(job)

    def _start(self, job: Job, batch: Batch) -> bool | None:
        """Gives a job the pages for all its known tokens. None if another job is about to compute its prefix."""
        source = job.request.source
        for context in job.contexts:
            # The last token always runs: its logits are not kept.
            context.cache = self.cache.claim(context.tokens[:-1], source)
        twin = next((each for each in self.running if source and each.request.source == source), None)
        encoded = twin.contexts[0].held.source if twin else None
        if (encoded and not encoded.length) or self._is_coming(job):
            self._release(job)
            return None
        fits = all(self.cache.reserve(context.held, context.pending) for context in job.contexts)
        if source and fits:
            job.contexts[0].held.source = pages = self.cache.fork(encoded) if encoded else self.cache.claim()
            fits = bool(encoded) or self.cache.reserve(pages, len(source))
            if fits and not encoded:
                batch.sources.append((pages, source))
                batch.budget -= len(source)
        if not fits:
            self._release(job)
        elif job.cached_tokens is None:
            job.cached_tokens = job.contexts[0].cached
        return fits

    def _is_coming(self, job: Job) -> bool:
        context = job.contexts[0]
        wanted = min(context.cached + _WORTH_WAITING, len(context.tokens) - 1)
        return (self.cache.prefix_cache and wanted > context.cached) and any(
            other.contexts[0].cached < wanted <= other.contexts[0].prompt_length
            and other.request.source == job.request.source
            and other.request.tokens[:wanted] == context.tokens[:wanted]
            for other in self.running
        )

    def _reserve_steps(self, batch: Batch) -> None:
        jobs = [feed.job for feed in batch.feeds]
        decoding = all(feed.counts == [1] and feed.complete and feed.job.width == 1 for feed in batch.feeds)
        if jobs and decoding and len(jobs) == len(self.running) and all(job.contexts[0].generated for job in jobs):
            steps = min(self.max_steps, *(job.steps_left for job in jobs))
            if steps > 1 and all(self.cache.reserve(job.contexts[0].held, steps) for job in jobs):
                batch.steps = steps

    def _release(self, job: Job) -> None:
        for context in job.contexts:
            self.cache.rewind(context.held, min(context.cached, len(context.tokens)))  # Less any unchecked draft
            self.cache.publish(context.held, context.tokens)
            self.cache.release(context.held)
            context.cache, context.draft = None, []
