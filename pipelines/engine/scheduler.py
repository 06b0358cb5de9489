"""Chooses the next batch. It counts places, tokens and pages, and asks each job for the rest.

Each call or HTTP request has a queue of its own, and a batch is filled from the queues round-robin. A job that gets
no place keeps its pages and pauses. Steps alternate between starting with the queues that have the fewest prompt
tokens, and with those that were served longest ago.

When pages run out, the last job of the queue that runs the most is preempted, and computed again later. In a tie, the
queue that has waited longest for a job to end keeps its pages, so its first job always ends. Only small jobs overtake
one that waits for pages.

A batch with a long prompt takes many times as long as one without. So a queue's prompts, if they are long together,
can be made to sit a batch out while other queues have little to read.
"""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from kvcache.params import PREFILL_CHUNK
from pipelines.engine.job import Chunk, Job
from pipelines.errors import PipelinesError

_SMALL_JOB_TOKENS = 512
_LONG_PROMPT_STEPS = 4
_NO_ROOM = "the KV cache has no room: open sequences hold its pages; close some"


@dataclass(eq=False)
class _Queue:
    owner: Hashable
    since: int
    """When it came, or when its first job last ended."""
    running: list[Job] = field(default_factory=list)
    """The jobs that hold pages."""
    waiting: deque[Job] = field(default_factory=deque)
    prompt_tokens: int = 0
    lacks_pages: bool = False
    """None of its jobs runs, because the first found no room."""

    @property
    def prefill_tokens(self) -> int:
        """Of a job that waits, all of the prompt may have to be computed."""
        return self.prompt_tokens + sum(job.prefill_tokens - job.request.prompt_tokens for job in self.running)

    @property
    def is_small(self) -> bool:
        return self.prefill_tokens <= _SMALL_JOB_TOKENS and not self.lacks_pages


@dataclass
class Batch:
    queues: list[_Queue]
    """Those that it is filled from."""
    places: int
    """Sequences that it may still take."""
    budget: int
    """Prompt tokens that it may still take."""
    chunks: dict[Job, Chunk] = field(default_factory=dict)
    steps: int = 1
    """Decode steps for which pages are reserved."""
    failed: list[Job] = field(default_factory=list)
    short_of_pages: bool = False
    largest_start: float = math.inf
    """Half of the smallest job that found no room. Trying larger ones would only cost time."""
    resting: set[_Queue] = field(default_factory=set)
    """Those whose prompts sit it out."""
    has_long_prompt: bool = False

    def is_oldest(self, queue: _Queue) -> bool:
        return queue.since == min(other.since for other in self.queues)

    def preemption_victim(self) -> Job:
        return max(self.queues, key=lambda queue: (len(queue.running), queue.since)).running[-1]

    def add(self, job: Job, chunk: Chunk) -> None:
        self.chunks[job] = chunk
        self.places -= job.width
        self.budget -= chunk.cost

    def fail(self, job: Job, error: Exception) -> None:
        job.error = error
        self.chunks.pop(job, None)
        self.failed.append(job)


class Scheduler:
    def __init__(self, max_batch_size: int, max_steps: int, token_budget: int = PREFILL_CHUNK) -> None:
        self.max_batch_size = max_batch_size
        self.max_steps = max_steps
        self.token_budget = token_budget
        self.running: dict[Job, None] = {}
        self.preemptions = 0
        self._queues: OrderedDict[Hashable, _Queue] = OrderedDict()  # In the order of their turns
        self._queue_of: dict[Job, _Queue] = {}
        self._clock = itertools.count()
        self._smallest_first = False

    @property
    def owners(self) -> int:
        return len(self._queues)

    def add(self, job: Job, owner: Hashable) -> None:
        if owner not in self._queues:
            self._queues[owner] = _Queue(owner, next(self._clock))
        queue = self._queue_of[job] = self._queues[owner]
        queue.waiting.append(job)
        queue.prompt_tokens += job.request.prompt_tokens

    def remove(self, job: Job) -> None:
        queue = self._queue_of.pop(job)
        queue.prompt_tokens -= job.request.prompt_tokens
        if job in self.running:
            if job is queue.running[0]:
                queue.since = next(self._clock)
            self._stop(job, queue)
        else:
            queue.waiting.remove(job)
        if not queue.running and not queue.waiting:
            del self._queues[queue.owner]

    def schedule(self, budget: int = PREFILL_CHUNK, *, favors_small_jobs: bool = False) -> Batch:
        long_prompt = max(_LONG_PROMPT_STEPS * budget, _SMALL_JOB_TOKENS)
        batch = Batch(self._queues_with_a_turn(), self.max_batch_size, min(budget, self.token_budget))
        if favors_small_jobs and any(queue.is_small for queue in batch.queues):
            batch.resting = {queue for queue in batch.queues if queue.prefill_tokens > long_prompt}
        self._smallest_first = not self._smallest_first
        if self._smallest_first:
            batch.queues.sort(key=lambda queue: queue.prompt_tokens)
        turns = deque((queue, self._candidates(queue)) for queue in batch.queues)
        while turns:
            queue, jobs = turns.popleft()
            if jobs and self._take_turn(jobs.popleft(), queue, batch):
                turns.append((queue, jobs))
        for queue in reversed(dict.fromkeys(self._queue_of[job] for job in batch.chunks)):
            self._queues.move_to_end(queue.owner)
        reading = {self._queue_of[job] for job, chunk in batch.chunks.items() if chunk.cost}
        batch.has_long_prompt = any(queue.prefill_tokens > long_prompt for queue in reading)
        # Rows keep their order from step to step, and each adapter is read once for all the neighbours that have it.
        in_order = [job for job in self.running if job in batch.chunks]
        in_order.sort(key=lambda job: job.request.adapter.key if job.request.adapter else b"")
        batch.chunks = {job: batch.chunks[job] for job in in_order}
        self._reserve_steps(batch)
        return batch

    def _queues_with_a_turn(self) -> list[_Queue]:
        """Those that have begun, and the next ones up to the batch size. More would only hold pages and pause."""
        vacancies = self.max_batch_size - len({self._queue_of[job] for job in self.running})
        first_to_lack = min((queue.since for queue in self._queues.values() if queue.lacks_pages), default=math.inf)
        queues = []
        for queue in self._queues.values():
            if queue.running:
                queues.append(queue)
            elif vacancies > 0 and (queue.since <= first_to_lack or queue.waiting[0].size <= _SMALL_JOB_TOKENS):
                queues.append(queue)
                vacancies -= 1
        return queues

    def _candidates(self, queue: _Queue) -> deque[Job]:
        return deque([*queue.running, *itertools.islice(queue.waiting, self.max_batch_size)])

    def _take_turn(self, job: Job, queue: _Queue, batch: Batch) -> bool:
        """Adds a job to the batch if it can. Returns whether the jobs behind it may try."""
        if job.width > batch.places:
            return False
        if queue in batch.resting and (job not in self.running or job.prefill_tokens):
            return job in self.running
        if job in self.running:
            self._continue(job, queue, batch)
            return job in self.running
        if batch.budget <= 0 or (queue.running and batch.short_of_pages):
            return False
        if job.size > batch.largest_start and not batch.is_oldest(queue):
            return False
        job.claim()
        if job.awaits([*batch.chunks, *(each.running[0] for each in batch.queues if each.running)]):
            job.release()
            return True
        return self._start(job, queue, batch)

    def _continue(self, job: Job, queue: _Queue, batch: Batch) -> None:
        chunk = job.plan(batch.budget)
        if chunk is None:
            return
        while not job.reserve(chunk.counts):
            victim = batch.preemption_victim()
            if victim is job and len(self.running) == 1 and batch.is_oldest(queue):
                batch.fail(job, PipelinesError(_NO_ROOM))
                return
            self._preempt(victim, batch)
            if victim is job:
                return
        batch.add(job, chunk)

    def _start(self, job: Job, queue: _Queue, batch: Batch) -> bool:
        """A queue's first job may take pages from other queues' later jobs; the oldest queue's, from any job."""
        while (chunk := self._first_chunk(job, batch)) is None:
            batch.short_of_pages = True
            has_priority = not queue.running and batch.is_oldest(queue)
            may_preempt = not queue.running and any(len(other.running) > 1 for other in batch.queues)
            if may_preempt or (has_priority and self.running):
                self._preempt(batch.preemption_victim(), batch)
                continue
            job.release()
            queue.lacks_pages = not queue.running
            batch.largest_start = min(batch.largest_start, job.size / 2)
            if has_priority:
                batch.fail(job, PipelinesError(_NO_ROOM))
            return False
        job.note_start()
        queue.lacks_pages = False
        queue.waiting.remove(job)
        queue.running.append(job)
        self.running[job] = None
        batch.add(job, chunk)
        return True

    def _first_chunk(self, job: Job, batch: Batch) -> Chunk | None:
        """None if pages are lacking."""
        if not job.reserve_known(self.running):
            return None
        job.look_on_disk()
        chunk = job.plan(batch.budget)
        return chunk if chunk and job.reserve(chunk.counts) else None

    def _preempt(self, job: Job, batch: Batch) -> None:
        queue = self._queue_of[job]
        self._stop(job, queue)
        queue.waiting.appendleft(job)
        queue.lacks_pages = not queue.running
        self._queues.move_to_end(queue.owner, last=False)
        batch.chunks.pop(job, None)
        batch.short_of_pages = True
        self.preemptions += 1

    def _stop(self, job: Job, queue: _Queue) -> None:
        job.release()
        queue.running.remove(job)
        del self.running[job]

    def _reserve_steps(self, batch: Batch) -> None:
        steps = min([self.max_steps, *(job.steps_ahead(chunk) for job, chunk in batch.chunks.items())])
        if steps > 1 and all(job.reserve([steps]) for job in batch.chunks):
            batch.steps = steps
