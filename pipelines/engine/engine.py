"""The engine that generates and scores: add, cancel, step."""

import math
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

from architectures.backends.backend import PORTABLE
from pipelines.engine.events import Event, is_last
from pipelines.engine.job import Chunk, Job, PoolingJob
from pipelines.engine.pacing import STEP_SECONDS, Pacer
from pipelines.engine.prefill_log import PrefillLog
from pipelines.engine.request import AnyRequest, PoolingRequest
from pipelines.engine.sampling import greedy_passes
from pipelines.engine.scheduler import Batch, Scheduler
from pipelines.engine.speculative.draft import Draft
from pipelines.engine.speculative.proposer import Proposer
from pipelines.models.batcher import ModelInputs
from pipelines.models.context import TextContext
from pipelines.models.decoder import DecoderModel, Seq2SeqModel
from pipelines.models.logprobs import HeadOutputs

if TYPE_CHECKING:
    from kvcache.disk import DiskCache

DEFAULT_STEPS = 8
_LONGEST_RUN = 0.1
"""Seconds that a run of steps may take, so that a slow model still streams smoothly."""


class Engine:
    """For one thread at a time."""

    def __init__(self, model: DecoderModel, draft: Draft | None = None, disk: "DiskCache | None" = None) -> None:
        self.model, self.disk = model, disk
        self.expects_others = False
        """Whether a request may come at any moment, as on a server. Otherwise one owner alone gets whole chunks."""
        self.scheduler = Scheduler(model.max_batch_size, model.options.max_num_steps or DEFAULT_STEPS)
        self.proposer = Proposer(draft, always_looks_up=model.options.speculate)
        self._pacer = Pacer(model.bundle.plan.weight_bytes)
        self._prefill_log = PrefillLog()
        self._jobs: dict[AnyRequest, Job] = {}
        self._pass_seconds = _LONGEST_RUN / 2  # Of the last one without a prompt

    def add(self, request: AnyRequest, owner: Hashable) -> None:
        """Requests with the same owner share their turns."""
        job: Job
        if isinstance(request, PoolingRequest):
            job = PoolingJob(request, self.model.cache, self.model.tokenizer, self.disk)
        else:
            job = Job(request, self.model.cache, self.model.tokenizer, self.disk)
        self._jobs[request] = job
        self.scheduler.add(job, owner)

    def cancel(self, request: AnyRequest) -> None:
        if job := self._jobs.pop(request, None):
            self.scheduler.remove(job)

    def step(self) -> list[Event]:
        """Runs one batch."""
        batch = self._schedule()
        for job in batch.chunks:
            job.read_from_disk(STEP_SECONDS / len(batch.chunks))
        began = time.perf_counter()
        self._encode(batch)
        self.proposer.propose(batch)
        self._decode(batch)
        self._pacer.note_step(batch, time.perf_counter() - began)
        return self._report([*batch.chunks, *batch.failed])

    def _schedule(self) -> Batch:
        """The portable backend's bits depend on its chunks, so there the clock has no say."""
        is_shared = self.expects_others or self.scheduler.owners > 1
        if not is_shared or self.model.bundle.plan.backend == PORTABLE:
            return self.scheduler.schedule()
        return self.scheduler.schedule(self._pacer.budget, favors_small_jobs=self._pacer.is_turn_of_small_jobs)

    def _encode(self, batch: Batch) -> None:
        """What the decoder reads beside its tokens: media through their towers, and sources through the encoder."""
        for job, chunk in list(batch.chunks.items()):
            try:
                for media in job.media_in(chunk):
                    self.model.towers.encode(media)
            except Exception as error:  # A picture that cannot be encoded fails only its own request.
                batch.fail(job, error)
        sources = {job.source: job.request.source for job in batch.chunks if job.source and job.must_encode}
        if sources:
            assert isinstance(self.model, Seq2SeqModel)
            self.model.encode(list(sources), list(sources.values()))

    def _decode(self, batch: Batch) -> None:
        """Runs the batch's passes, chooses their tokens and writes them out."""
        jobs = list(batch.chunks)
        chunks = {job: job.keep_states(chunk) for job, chunk in batch.chunks.items()}
        contexts: list[TextContext] = []
        tokens, sources = [], []
        for job, chunk in chunks.items():
            for context, count in zip(job.decoding.contexts, chunk.counts, strict=True):
                if count:
                    contexts.append(context)
                    tokens.append(context.next_tokens(count))
                    sources += [job.source] if job.source else []
        if not contexts:  # At most there are cached tokens to score.
            self._write(jobs)
            return
        inputs = self.model.prepare_initial_token_inputs([context.held for context in contexts], tokens, sources)
        if batch.steps > 1:
            self._run_steps(inputs, jobs, batch.steps)
        else:
            self._forward(inputs, chunks, contexts)
            self._write(jobs)

    def _run_steps(self, inputs: ModelInputs, jobs: Sequence[Job], steps: int) -> None:
        """Passes of one token a sequence. Where the choice is simply the best token, the graph makes it and goes on."""
        contexts = [job.decoding.contexts[0] for job in jobs]
        samplings = [job.request.sampling for job in jobs]
        is_watched = self.model.options.speculate or any(job.reports_scores for job in jobs)
        steps = min(steps, math.ceil(_LONGEST_RUN / self._pass_seconds))
        deadline = time.perf_counter() + _LONGEST_RUN
        while True:
            began = time.perf_counter()
            run = self.model.execute_greedily(inputs, greedy_passes(samplings, 1 if is_watched else steps))
            self._note_pass(len(jobs), (time.perf_counter() - began) / run.passes)
            for row, job in enumerate(jobs):
                contexts[row].tokens += run.tokens[:, row].tolist()
                self._choose(job, run.head, row)
            self._write(jobs)
            steps -= run.passes
            has_ended = any(job.error or job.transcript.finish_reason for job in jobs)
            if not steps or has_ended or time.perf_counter() > deadline or any(context.draft for context in contexts):
                return
            tokens = [context.tokens[-1] for context in contexts]
            inputs = self.model.prepare_next_token_inputs(tokens, inputs, run.passes)

    def _forward(self, inputs: ModelInputs, chunks: Mapping[Job, Chunk], contexts: Sequence[TextContext]) -> None:
        """One forward pass, and a choice of tokens wherever it reached the end of a sequence."""
        head_rows: list[int] = []
        first_rows: dict[Job, int] = {}  # Where each job's rows start in the head's outputs
        needed: list[int] = []
        end = 0
        for job, chunk in chunks.items():
            chooses = chunk.complete and job.decoding.chooses
            if chooses:
                first_rows[job] = len(head_rows)
            for context, count in zip(job.decoding.contexts, chunk.counts, strict=True):
                end += count
                if count and self.model.bundle.plan.skips_rows:
                    needed.append(min(max(context.cached + count - job.first_needed(context), 1), count))
                if chooses:
                    head_rows += range(end - 1 - len(context.draft), end)
        began = time.perf_counter()
        head = self.model.execute(inputs, head_rows, needed).head
        if len(head_rows) == end:
            self._note_pass(end, time.perf_counter() - began)
        for context in contexts:
            if not context.generated:  # Other jobs may be waiting for this prompt.
                self.model.cache.publish(context.held, goes_on=True)
        if head is not None:
            for job, row in first_rows.items():
                self._choose(job, head, row)

    def _note_pass(self, rows: int, seconds: float) -> None:
        self._pass_seconds = seconds
        self.proposer.note_pass(rows, seconds)

    def _choose(self, job: Job, head: HeadOutputs, row: int) -> None:
        guessed = len(job.decoding.contexts[0].draft)
        try:
            gained = job.decoding.advance(head, row)
        except Exception as error:  # Whatever one request's options provoke, the others go on.
            self._write([job])  # A run of steps may have gone past a stop string.
            if not job.transcript.finish_reason:
                job.error = error
            return
        if gained and job.reports_scores:
            self.model.record_scores(job.decoding.contexts[0], head, row, gained)
        if guessed:
            job.decoding.drop_rejected()
        if gained:
            self.proposer.review(job, guessed, head.top_ids[row : row + gained])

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

    def _report(self, jobs: Sequence[Job]) -> list[Event]:
        """Takes the jobs' events, and frees what they need no longer."""
        events = []
        for job in jobs:
            if not job.error:
                for context in job.decoding.contexts:
                    self.model.cache.slide_windows(context.held)
                job.save_to_disk()
            events += job.take_events()
        for event in filter(is_last, events):
            self.cancel(event.request)
        self._prefill_log.note(events)
        return events
