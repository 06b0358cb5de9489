"""Add, cancel, step."""

import time
from collections.abc import Sequence

from pipelines.engine.job import Job
from pipelines.engine.request import Request, Update
from pipelines.engine.scheduler import Batch, Feed, Scheduler
from pipelines.models.batching import ModelInputs
from pipelines.models.decoder import DecoderModel, Seq2SeqModel

DEFAULT_STEPS = 8
_LONGEST_RUN = 0.1
"""Seconds after which a run of steps ends early, so that a slow model still streams smoothly."""


class Engine:
    """For one thread at a time."""

    def __init__(self, model: DecoderModel) -> None:
        self.model = model
        self.scheduler = Scheduler(model.cache, model.max_batch_size, model.options.max_num_steps or DEFAULT_STEPS)
        self._jobs: dict[Request, Job] = {}

    def add(self, request: Request) -> None:
        self._jobs[request] = Job(request, self.model.tokenizer, speculate=self.model.options.speculate)
        self.scheduler.add(self._jobs[request])

    def cancel(self, request: Request) -> None:
        if job := self._jobs.pop(request, None):
            self.scheduler.remove(job)

    def step(self) -> list[Update]:
        """Runs one batch, and returns at most one update for each request."""
        batch = self.scheduler.schedule()
        jobs = list(self.scheduler.running)
        if batch.sources:
            assert isinstance(self.model, Seq2SeqModel)
            self.model.encode([pages for pages, _ in batch.sources], [tokens for _, tokens in batch.sources])
        if batch.feeds:
            self._run(batch, jobs)
        else:
            self._write(jobs)
        return [update for job in jobs + batch.failed if (update := self._report(job))]

    def _run(self, batch: Batch, jobs: Sequence[Job]) -> None:
        fed = [pair for feed in batch.feeds for pair in zip(feed.job.contexts, feed.counts, strict=True) if pair[1]]
        inputs = self.model.prepare_initial_token_inputs(
            [context.held for context, _ in fed], [context.next_tokens(count) for context, count in fed]
        )
        deadline = time.perf_counter() + _LONGEST_RUN
        for left in reversed(range(batch.steps)):
            self._pass(inputs, batch.feeds)
            self._write(jobs)
            if not left or time.perf_counter() > deadline:
                return
            if any(job.error or job.transcript.finish_reason or job.contexts[0].draft for job in jobs):
                return
            inputs = self.model.prepare_next_token_inputs([context.tokens[-1] for context, _ in fed], inputs)

    def _pass(self, inputs: ModelInputs, feeds: Sequence[Feed]) -> None:
        """One forward pass, and a choice of tokens wherever it reached the end of a sequence."""
        cache = self.model.cache
        rows: list[int] = []
        choosers: list[tuple[Job, int]] = []
        end = 0
        for feed in feeds:
            chooses = feed.complete and feed.job.chooses
            if chooses:
                choosers.append((feed.job, len(rows)))
            for context, count in zip(feed.job.contexts, feed.counts, strict=True):
                end += count
                if chooses:
                    rows += range(end - 1 - len(context.draft), end)
        head = self.model.extend(inputs, rows).head
        for context in (context for feed in feeds for context in feed.job.contexts if not context.generated):
            cache.publish(context.held, context.tokens)
        if head is None:
            return
        for job, row in choosers:
            try:
                gained = job.advance(head, row, cache)
            except Exception as error:  # Whatever one request's options provoke, the others go on.
                job.error = error
                continue
            if gained and job.reports_scores:
                self.model.record_scores(job.contexts[0], head, row, gained)

    def _write(self, jobs: Sequence[Job]) -> None:
        """Brings each transcript up to date with its sequence."""
        live = [job for job in jobs if not job.error and not job.search]
        scored = [job for job in live if job.reports_scores]
        scores = self.model.compute_log_probabilities(
            [job.contexts[0] for job in scored],
            [job.request.logprobs or 0 for job in scored],
            [job.request.echo is not None for job in scored],
        )
        by_job = dict(zip(scored, scores, strict=True))
        for job in live:
            context = job.contexts[0]
            if not context.generated and context.pending and not job.reports_scores:
                continue  # Even a request for no tokens has its prompt computed, which warms the cache.
            try:
                job.transcript.extend(context.tokens, by_job.get(job, ()))
            except Exception as error:
                job.error = error

    def _report(self, job: Job) -> Update | None:
        update = Update(job.request, error=job.error) if job.error else job.transcript.take()
        if update:
            update.cached_tokens = job.cached_tokens or 0
            if update.final:
                self.cancel(job.request)
        return update
