"""The engine that generates and scores: add, cancel, step."""

import time
from collections.abc import Hashable, Mapping, Sequence

from architectures.strategies.base import ModelInputs
from pipelines.engine.drafting import Drafter
from pipelines.engine.events import End, Error, Event, Vector, is_last
from pipelines.engine.job import Feed, Job
from pipelines.engine.request import AnyRequest, PoolingRequest, Request
from pipelines.engine.sampling import Sampling
from pipelines.engine.scheduler import Batch, Scheduler
from pipelines.models.context import TextContext
from pipelines.models.decoder import DecoderModel, Seq2SeqModel
from pipelines.models.drafts import Draft
from pipelines.models.logprobs import HeadOutputs

DEFAULT_STEPS = 8
_LONGEST_RUN = 0.1
"""Seconds after which a run of steps ends early, so that a slow model still streams smoothly."""


class Engine:
    """For one thread at a time."""

    def __init__(self, model: DecoderModel, draft: Draft | None = None) -> None:
        self.model = model
        self.guessed_tokens = self.accepted_tokens = 0
        self._drafter = Drafter(draft, looks_up=not model.options.speculate) if draft else None
        self.scheduler = Scheduler(model.max_batch_size, model.options.max_num_steps or DEFAULT_STEPS)
        self._jobs: dict[AnyRequest, Job] = {}
        self._pooled: dict[Job, PoolingRequest] = {}

    def add(self, request: AnyRequest, owner: Hashable) -> None:
        """Requests with the same owner share their turns. A text to pool is a prompt without a reply."""
        if isinstance(request, PoolingRequest):
            (text,), no_reply = request.windows, Sampling(max_new_tokens=0)
            prompt = Request(tokens=text.tokens, adapter=text.adapter, caller=request.caller, sampling=no_reply)
            job = self._new_job(prompt)
            self._pooled[job] = request
        else:
            job = self._new_job(request)
        self._jobs[request] = job
        self.scheduler.add(job, owner)

    def cancel(self, request: AnyRequest) -> None:
        if job := self._jobs.pop(request, None):
            self._pooled.pop(job, None)
            self.scheduler.remove(job)

    def step(self) -> list[Event]:
        """Runs one batch."""
        batch = self.scheduler.schedule()
        # Each adapter is read once for all the neighbours that have it.
        jobs = sorted(batch.feeds, key=lambda job: job.request.adapter.key if job.request.adapter else b"")
        batch.feeds = {job: batch.feeds[job] for job in jobs}
        self._encode_sources(jobs)
        if any(any(feed.counts) for feed in batch.feeds.values()):
            self._guess(batch)
            batch.feeds = {job: job.keep_states(feed) for job, feed in batch.feeds.items()}
            self._run(batch)
        else:
            self._write(jobs)
        for job in jobs:
            for context in job.decoding.contexts:
                self.model.cache.slide_windows(context.held)
        return [event for job in jobs + batch.failed for event in self._report(job)]

    def _new_job(self, request: Request) -> Job:
        return Job(request, self.model.cache, self.model.tokenizer, speculate=self.model.options.speculate)

    def _encode_sources(self, jobs: Sequence[Job]) -> None:
        unencoded = {job.source: job.request.source for job in jobs if job.source and job.must_encode}
        if unencoded:
            assert isinstance(self.model, Seq2SeqModel)
            self.model.encode(list(unencoded), list(unencoded.values()))

    def _guess(self, batch: Batch) -> None:
        """Beside a prompt or beams, a pass is bound by arithmetic, and more rows would only lengthen it."""
        if not self._drafter or not all(job.is_decoding(feed) for job, feed in batch.feeds.items()):
            return
        self._drafter.guess(list(batch.feeds))
        for job in batch.feeds:
            if draft := job.decoding.contexts[0].draft:
                batch.feeds[job] = Feed([1 + len(draft)], cost=0, complete=True)
                batch.steps = 1

    def _run(self, batch: Batch) -> None:
        contexts: list[TextContext] = []
        chunks, sources = [], []
        for job, feed in batch.feeds.items():
            for context, count in zip(job.decoding.contexts, feed.counts, strict=True):
                if count:
                    contexts.append(context)
                    chunks.append(context.next_tokens(count))
                    sources += [job.source] if job.source else []
        inputs = self.model.prepare_initial_token_inputs([context.held for context in contexts], chunks, sources)

        jobs = list(batch.feeds)
        deadline = time.perf_counter() + _LONGEST_RUN
        if batch.steps > 1 and self._run_greedily(jobs, inputs, batch.steps, deadline):
            return
        for steps_left in reversed(range(batch.steps)):
            self._forward(inputs, batch.feeds, contexts)
            self._write(jobs)
            if not steps_left or time.perf_counter() > deadline:
                return
            any_ended = any(job.error or job.transcript.finish_reason for job in jobs)
            if any_ended or any(context.draft for context in contexts):
                return
            inputs = self.model.prepare_next_token_inputs([context.tokens[-1] for context in contexts], inputs)

    def _run_greedily(self, jobs: Sequence[Job], inputs: ModelInputs, steps: int, deadline: float) -> bool:
        """The quick way through several steps. Says whether the jobs could take it."""
        is_plain = all(job.request.sampling.is_plain_greedy and not job.reports_scores for job in jobs)
        if not is_plain or self.model.options.speculate:
            return False
        ends = frozenset[int]().union(*(job.request.sampling.watched_ids for job in jobs))
        grammars = {row: job.decoding.grammar for row, job in enumerate(jobs) if job.decoding.grammar}
        if grammars and self.model.runs_ahead:  # A grammar often refuses the best token.
            return False

        def take(best: list[int]) -> bool:
            if not ends.isdisjoint(best) or not all(each.expects(best[row]) for row, each in grammars.items()):
                return False
            for row, each in grammars.items():
                each.advance(best[row])
            return True

        run = self.model.extend_greedily(inputs, steps, take, deadline)
        for row, job in enumerate(jobs):
            job.decoding.contexts[0].tokens += run.tokens[row]
            self._choose(job, run.head, row)
        self._write(jobs)
        return True

    def _forward(self, inputs: ModelInputs, feeds: Mapping[Job, Feed], fed: Sequence[TextContext]) -> None:
        """One forward pass, and a choice of tokens wherever it reached the end of a sequence."""
        head_rows: list[int] = []
        first_rows: dict[Job, int] = {}  # Where each job's rows start in the head's outputs
        end = 0
        for job, feed in feeds.items():
            chooses = feed.complete and job.decoding.chooses
            if chooses:
                first_rows[job] = len(head_rows)
            for context, count in zip(job.decoding.contexts, feed.counts, strict=True):
                end += count
                if chooses:
                    head_rows += range(end - 1 - len(context.draft), end)
        began = time.perf_counter()
        head = self.model.extend(inputs, head_rows).head
        if self._drafter and len(head_rows) == end:
            self._drafter.note_pass(end, time.perf_counter() - began)
        for context in fed:
            if not context.generated:  # Other jobs may be waiting for this prompt.
                self.model.cache.publish(context.held, goes_on=True)
        if head is not None:
            for job, row in first_rows.items():
                self._choose(job, head, row)

    def _choose(self, job: Job, head: HeadOutputs, row: int) -> None:
        guessed = len(job.decoding.contexts[0].draft)
        try:
            gained = job.decoding.advance(head, row)
        except Exception as error:  # Whatever one request's options provoke, the others go on.
            job.error = error
            return
        if guessed:
            self.guessed_tokens += guessed
            self.accepted_tokens += gained - 1
            if self._drafter:
                self._drafter.review(job, guessed, gained - 1)
        if gained and job.reports_scores:
            self.model.record_scores(job.decoding.contexts[0], head, row, gained)
        if guessed:
            job.decoding.drop_rejected()

    def _write(self, jobs: Sequence[Job]) -> None:
        """Brings each transcript up to date with its sequence."""
        live = [job for job in jobs if not job.error and job.decoding.has_one_answer]
        scored = [job for job in live if job.reports_scores]
        scores = self.model.compute_log_probabilities(
            [job.decoding.contexts[0] for job in scored],
            [job.request.logprobs or 0 for job in scored],
            [job.request.echo is not None for job in scored],
        )
        by_job = dict(zip(scored, scores, strict=True))
        for job in live:
            context = job.decoding.contexts[0]
            if not context.generated and context.pending and not job.reports_scores:
                continue  # Even a request for no tokens has its prompt computed, which warms the cache.
            try:
                job.transcript.extend(context.tokens, by_job.get(job, ()))
            except Exception as error:
                job.error = error

    def _report(self, job: Job) -> Sequence[Event]:
        request = self._pooled.get(job, job.request)
        events: Sequence[Event]
        if job.error:
            events = [Error(request, job.error)]
        elif isinstance(request, PoolingRequest):
            events = self._pool(job, request) if job.transcript.finish_reason else []
        else:
            events = job.transcript.take(job.cached_tokens or 0)
        if events and is_last(events[-1]):
            self.cancel(request)
        return events

    def _pool(self, job: Job, request: PoolingRequest) -> list[Event]:
        """The cache keeps each position's final state."""
        cache = self.model.cache
        states = cache.hidden[cache.rows(job.decoding.contexts[0].held, 0, request.prompt_tokens)]
        return [Vector(request, request.head(states)), End(request, cached_tokens=job.cached_tokens or 0)]
