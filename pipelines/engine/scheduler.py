"""Chooses the next batch. It counts places, tokens and pages, and asks each job for the rest.

The jobs of one caller's request wait in a line of their own, and lines take turns: a batch is dealt one job from each
line, then a second, until it is full. A job that gets no place keeps its pages and pauses. The deal starts in one step
with the lines that have the fewest prompt tokens, and in the next with those that were served longest ago.

When pages run out, the job furthest back in its line gives its own up, and is computed again later. Between equal
places, the line that has waited longest for a job to end is the stronger, so its first job always ends. Only small
jobs overtake one that waits for pages, since it may come to take theirs.
"""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from kvcache.params import PREFILL_CHUNK
from pipelines.engine.job import Feed, Job
from pipelines.errors import PipelinesError

_SMALL_JOB_TOKENS = 512
_NO_ROOM = "the KV cache has no room: open sequences hold its pages; close some"


@dataclass(eq=False)
class _Line:
    owner: Hashable
    since: int
    """When it came, or when its first job last ended."""
    running: list[Job] = field(default_factory=list)
    """The jobs that hold pages."""
    waiting: deque[Job] = field(default_factory=deque)
    prompt_tokens: int = 0
    lacks_pages: bool = False
    """None of its jobs runs, because the first found no room."""


@dataclass
class Batch:
    lines: list[_Line]
    """Those that it is dealt from."""
    places: int
    """Sequences that it may still take."""
    budget: int
    """Prompt tokens that it may still take."""
    feeds: dict[Job, Feed] = field(default_factory=dict)
    steps: int = 1
    """Decode steps for which pages are reserved."""
    failed: list[Job] = field(default_factory=list)
    short_of_pages: bool = False
    largest_start: float = math.inf
    """Half of the smallest job that found no room. Trying larger ones would only cost time."""

    def is_eldest(self, line: _Line) -> bool:
        return line.since == min(other.since for other in self.lines)

    def weakest(self) -> Job:
        """The running job that gives its pages up first."""
        return max(self.lines, key=lambda line: (len(line.running), line.since)).running[-1]

    def add(self, job: Job, feed: Feed) -> None:
        self.feeds[job] = feed
        self.places -= job.width
        self.budget -= feed.cost

    def fail(self, job: Job) -> None:
        job.error = PipelinesError(_NO_ROOM)
        self.failed.append(job)


class Scheduler:
    def __init__(self, max_batch_size: int, max_steps: int, token_budget: int = PREFILL_CHUNK) -> None:
        self.max_batch_size = max_batch_size
        self.max_steps = max_steps
        self.token_budget = token_budget
        self.running: dict[Job, None] = {}
        self.preemptions = 0
        self._lines: OrderedDict[Hashable, _Line] = OrderedDict()  # In the order of their turns
        self._line_of: dict[Job, _Line] = {}
        self._clock = itertools.count()
        self._smallest_first = False

    def add(self, job: Job, owner: Hashable) -> None:
        if owner not in self._lines:
            self._lines[owner] = _Line(owner, next(self._clock))
        line = self._line_of[job] = self._lines[owner]
        line.waiting.append(job)
        line.prompt_tokens += job.request.prompt_tokens

    def remove(self, job: Job) -> None:
        line = self._line_of.pop(job)
        line.prompt_tokens -= job.request.prompt_tokens
        if job in self.running:
            if job is line.running[0]:
                line.since = next(self._clock)
            self._stop(job, line)
        else:
            line.waiting.remove(job)
        if not line.running and not line.waiting:
            del self._lines[line.owner]

    def schedule(self) -> Batch:
        batch = Batch(self._lines_with_a_turn(), self.max_batch_size, self.token_budget)
        self._smallest_first = not self._smallest_first
        if self._smallest_first:
            batch.lines.sort(key=lambda line: line.prompt_tokens)
        turns = deque((line, self._offered(line)) for line in batch.lines)
        while turns:
            line, jobs = turns.popleft()
            if jobs and self._take_turn(jobs.popleft(), line, batch):
                turns.append((line, jobs))
        for line in reversed(dict.fromkeys(self._line_of[job] for job in batch.feeds)):
            self._lines.move_to_end(line.owner)
        batch.feeds = {job: batch.feeds[job] for job in self.running if job in batch.feeds}  # Rows keep their order.
        self._reserve_steps(batch)
        return batch

    def _lines_with_a_turn(self) -> list[_Line]:
        """Those that have begun, and the next ones up to the batch size. More would only hold pages and pause."""
        vacancies = self.max_batch_size - len({self._line_of[job] for job in self.running})
        first_to_lack = min((line.since for line in self._lines.values() if line.lacks_pages), default=math.inf)
        lines = []
        for line in self._lines.values():
            if line.running:
                lines.append(line)
            elif vacancies > 0 and (line.since <= first_to_lack or line.waiting[0].size <= _SMALL_JOB_TOKENS):
                lines.append(line)
                vacancies -= 1
        return lines

    def _offered(self, line: _Line) -> deque[Job]:
        return deque([*line.running, *itertools.islice(line.waiting, self.max_batch_size)])

    def _take_turn(self, job: Job, line: _Line, batch: Batch) -> bool:
        """Adds a job to the batch if it can. Returns whether the jobs behind it may try."""
        if job.width > batch.places:
            return False
        if job in self.running:
            self._continue(job, line, batch)
            return job in self.running
        if batch.budget <= 0 or (line.running and batch.short_of_pages):
            return False
        if job.size > batch.largest_start and not batch.is_eldest(line):
            return False
        job.claim()
        if job.awaits([*batch.feeds, *(each.running[0] for each in batch.lines if each.running)]):
            job.release()
            return True
        return self._start(job, line, batch)

    def _continue(self, job: Job, line: _Line, batch: Batch) -> None:
        feed = job.plan(batch.budget)
        if feed is None:
            return
        while not job.reserve(feed.counts):
            victim = batch.weakest()
            if victim is job and len(self.running) == 1 and batch.is_eldest(line):
                batch.fail(job)
                return
            self._preempt(victim, batch)
            if victim is job:
                return
        batch.add(job, feed)

    def _start(self, job: Job, line: _Line, batch: Batch) -> bool:
        """A line's first job may take pages from other lines' later jobs; the eldest line's, from any job."""
        while (feed := self._first_feed(job, batch)) is None:
            batch.short_of_pages = True
            has_priority = not line.running and batch.is_eldest(line)
            may_preempt = not line.running and any(len(other.running) > 1 for other in batch.lines)
            if may_preempt or (has_priority and self.running):
                self._preempt(batch.weakest(), batch)
                continue
            job.release()
            line.lacks_pages = not line.running
            batch.largest_start = min(batch.largest_start, job.size / 2)
            if has_priority:
                batch.fail(job)
            return False
        job.note_start()
        line.lacks_pages = False
        line.waiting.remove(job)
        line.running.append(job)
        self.running[job] = None
        batch.add(job, feed)
        return True

    def _first_feed(self, job: Job, batch: Batch) -> Feed | None:
        """None if pages are lacking."""
        if not job.reserve_known(self.running):
            return None
        feed = job.plan(batch.budget)
        return feed if feed and job.reserve(feed.counts) else None

    def _preempt(self, job: Job, batch: Batch) -> None:
        line = self._line_of[job]
        self._stop(job, line)
        line.waiting.appendleft(job)
        line.lacks_pages = not line.running
        self._lines.move_to_end(line.owner, last=False)
        batch.feeds.pop(job, None)
        batch.short_of_pages = True
        self.preemptions += 1

    def _stop(self, job: Job, line: _Line) -> None:
        job.release()
        line.running.remove(job)
        del self.running[job]

    def _reserve_steps(self, batch: Batch) -> None:
        steps = min([self.max_steps, *(job.steps_ahead(feed) for job, feed in batch.feeds.items())])
        if steps > 1 and all(job.reserve([steps]) for job in batch.feeds):
            batch.steps = steps
