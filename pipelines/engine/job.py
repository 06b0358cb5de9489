"""A request in progress. It answers the scheduler's questions, so only it knows of beams, sources, scores or drafts."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dataprocessing.tokenizer import Tokenizer
from kvcache.fetch import Fetch
from kvcache.groups import CachedSequence
from kvcache.manager import KVCacheManager
from kvcache.media import Media, cache_ids, media_within
from kvcache.params import PAGE_SIZE
from pipelines.engine.decoding import decoding_for
from pipelines.engine.events import End, Error, Event, Progress, Vector
from pipelines.engine.request import PoolingRequest, Request
from pipelines.engine.sampling import Sampling
from pipelines.engine.transcript import Transcript
from pipelines.models.context import TextContext

if TYPE_CHECKING:
    from kvcache.disk import DiskCache

_WORTH_WAITING = 16
"""Tokens that a job must be about to find in the cache for it to wait a step."""
_GRAMMAR_BYTES = 32 * 2**20
"""About what the copies of one grammar may take. Only a very large one makes sequences wait."""
_OPENING_TOKENS = 16
"""More than a template takes to open a reply. The next turn may spell that differently, without reasoning."""
_log = logging.getLogger("pipelines")


@dataclass(frozen=True)
class Chunk:
    """A job's part of a batch."""

    counts: list[int]
    """Tokens for each of its sequences."""
    cost: int
    """What it takes of the batch's budget of prompt tokens."""
    complete: bool
    """The counts reach the end of every sequence, so the next tokens can be chosen."""


class Job:
    """One sequence, or all the beams of a search."""

    def __init__(
        self, request: Request, cache: KVCacheManager, tokenizer: Tokenizer, disk: "DiskCache | None" = None
    ) -> None:
        self.request = request
        self.width = request.sampling.num_beams
        """The places that it takes in a batch."""
        self.decoding = decoding_for(request, cache)
        self.transcript = Transcript(request, tokenizer)
        self.source: CachedSequence | None = None
        """An encoder-decoder's cross-attention keys and values."""
        self.cached_tokens: int | None = None
        """Of the prompt, when the job first ran."""
        self.error: Exception | None = None
        self._cache = cache
        self._source_ids = cache_ids(request.source, request.media)
        self._disk = disk if request.caller.is_cached else None
        self._fetch: Fetch | None = None
        self._saved_pages: int | None = None  # None until it has taken a step with the pages that it holds
        self._pending_at_start = 0
        self._reported = -1  # Tokens of the prompt, in its last `Progress`

    @property
    def size(self) -> int:
        """The tokens that it must hold to go on."""
        return len(self.request.source) + sum(len(context.tokens) for context in self.decoding.contexts)

    @property
    def prefill_tokens(self) -> int:
        """All that it had to compute when it last started, until it has done so."""
        return self._pending_at_start if self.decoding.contexts[0].pending > 1 else 0

    @property
    def reports_scores(self) -> bool:
        return self.request.logprobs is not None and self.decoding.has_one_answer

    @property
    def must_encode(self) -> bool:
        return self.source is not None and not self.source.length

    def claim(self) -> None:
        """Takes whatever the prefix cache has of its sequences."""
        for context in self.decoding.contexts:
            # The last token always runs: its logits are not kept.
            context.cache = self._claim(context.tokens, len(context.tokens) - 1)
            self._take_up(context)

    def look_on_disk(self) -> None:
        """For more than it has claimed. Comes after `reserve_known`, whose pages the disk then fills."""
        context, *beams = self.decoding.contexts
        if self._disk and not beams and not context.held.recomputes:
            fetch = Fetch(self._disk, context.held, context.tokens[:-1])
            self._fetch = fetch if fetch.is_useful else None

    def read_from_disk(self, seconds: float) -> None:
        if self._fetch and self._fetch.advance(seconds):
            self._fetch = None
            self._take_up(self.decoding.contexts[0])
            self.note_start()

    def save_to_disk(self) -> None:
        """What it has published since the last step."""
        sequence = self.decoding.contexts[0].held
        if self._disk and self._saved_pages != len(sequence.keys) - 1:
            self._disk.save(sequence, self._saved_pages or 0)
            self._saved_pages = len(sequence.keys) - 1

    def first_needed(self, context: TextContext) -> int:
        """The first position whose hidden state it may still read."""
        if self.reports_scores:
            return context.scorable(self.request.echo is not None).start - 1
        return len(context.tokens) - 1

    def awaits(self, others: Sequence["Job"]) -> bool:
        """Whether one of these jobs is about to compute what this one, once it has claimed, would compute too.

        Or whether enough of them hold a copy of its grammar already.
        """
        if grammar := self.request.sampling.grammar:
            copies = sum(other.request.sampling.grammar is grammar for other in others)
            if copies * grammar.verdict.size > _GRAMMAR_BYTES:
                return True
        context = self.decoding.contexts[0]
        can_share = self._cache.prefix_cache and self.request.caller.is_cached and context.pending > 1
        for other in others:
            if not self._is_alike(other):
                continue
            if other.must_encode:
                return True
            prompt = other.request.tokens
            if other.request.caller is self.request.caller:
                wanted = min(context.cached + _WORTH_WAITING, len(context.tokens) - 1)
            else:  # The wait shows in its time, so it may tell no more than a hit would.
                wanted = min((context.cached // PAGE_SIZE + 1) * PAGE_SIZE, len(prompt))
            is_ahead = max(other.decoding.contexts[0].cached, context.cached) < wanted <= len(prompt)
            if can_share and is_ahead and prompt[:wanted] == context.tokens[:wanted]:
                return True
        return False

    def reserve_known(self, running: Iterable["Job"]) -> bool:
        """Takes the pages for its source and for all its known tokens, so that it will not stall halfway."""
        if self.request.source and self.source is None:
            twins = (other.source for other in running if self._is_alike(other))
            encoded = next((source for source in twins if source and source.length), None)
            if encoded:
                self.source = self._cache.fork(encoded)
            else:
                self.source = self._cache.claim(adapter=self.request.adapter, media=self.request.media)
        if self.source and self.must_encode and not self._cache.reserve(self.source, len(self.request.source)):
            return False
        return all(self._cache.reserve_ahead(context.held, context.pending) for context in self.decoding.contexts)

    def plan(self, budget: int) -> Chunk | None:
        """What it would run under this budget; None if that lets it do nothing."""
        contexts = self.decoding.contexts
        encoding = len(self.request.source) if self.must_encode else 0
        if self._fetch or (self.reports_scores and contexts[0].scorable(self.request.echo is not None)):
            # Its cached tokens first come from disk, or go through the output head.
            return Chunk([0], encoding, complete=False)
        budget = max(budget - encoding, 0)
        # A sequence's last token costs nothing, so decoding never waits; and beams reach theirs together.
        costs = [max(context.pending - 1, 0) for context in contexts]
        if sum(costs) <= budget:
            counts = [context.pending + len(context.draft) for context in contexts]
            return Chunk(counts, encoding + sum(costs), complete=True)
        counts = []
        for cost in costs:
            counts.append(min(cost, budget - sum(counts)))
        return Chunk(counts, encoding + budget, complete=False) if budget or encoding else None

    def reserve(self, counts: list[int]) -> bool:
        """Makes room for so many tokens in each of its sequences."""
        for context, count in zip(self.decoding.contexts, counts, strict=True):
            if count and not self._cache.reserve(context.held, count):
                return False
        return True

    def room_for_guesses(self) -> int:
        """Each takes a copy of any recurrent state. A checkpoint must not follow a wrong one, so they stop short."""
        context = self.decoding.contexts[0]
        before_checkpoint = self._cache.until_checkpoint(context.held) - context.pending - 1
        return max(min(self._cache.spare_slots(), before_checkpoint), 0)

    def keep_states(self, chunk: Chunk) -> Chunk:
        """Just before a pass, plans where it copies recurrent state. Guesses that could not be undone are dropped."""
        cache, context = self._cache, self.decoding.contexts[0]
        if not cache.slot_groups:
            return chunk
        if context.draft and chunk.complete:
            del context.draft[self.room_for_guesses() :]
            cache.keep_states(context.held, range(len(context.tokens), len(context.tokens) + len(context.draft)))
            chunk = Chunk([context.pending + len(context.draft)], chunk.cost, complete=True)
        if not context.draft and chunk.counts[0]:
            # The same prompt again must run its last token, so its checkpoint lies before that.
            before_opening = max(context.prompt_length - _OPENING_TOKENS, 0) // PAGE_SIZE * PAGE_SIZE
            wanted = context.prompt_length - 1, before_opening
            if context.generated and cache.until_checkpoint(context.held) <= chunk.counts[0]:
                for length in wanted:  # Using them keeps a long reply's checkpoints from pushing them out.
                    cache.release(self._claim(context.tokens, length))
            cache.plan_checkpoints(context.held, chunk.counts[0], wanted)
        return chunk

    def is_decoding(self, chunk: Chunk) -> bool:
        """Whether the chunk is just the last token of one reply, and any guesses at what follows."""
        context = self.decoding.contexts[0]
        return self.width == 1 and chunk.complete and context.pending == 1 and context.generated > 0

    def steps_ahead(self, chunk: Chunk) -> int:
        """How many passes of one token it could take, this one included, without asking the scheduler."""
        if not self.is_decoding(chunk) or chunk.counts != [1]:
            return 1
        context = self.decoding.contexts[0]
        before_checkpoint = max(self._cache.until_checkpoint(context.held) - 1, 1)
        left = self.request.sampling.max_new_tokens - context.generated
        return min(left, before_checkpoint, self.decoding.free_tokens + 1)

    def media_in(self, chunk: Chunk) -> list[Media]:
        """Those that this chunk reads. Any that the prefix cache has covered never need their tower."""
        if self.must_encode or not self.request.media:
            return list(self.request.media)
        needed: list[Media] = []
        for context, count in zip(self.decoding.contexts, chunk.counts, strict=True):
            needed += (each for each, _, _ in media_within(context.held.media, context.cached, context.cached + count))
        return needed

    def take_events(self) -> list[Event]:
        if self.error:
            return [Error(self.request, self.error)]
        if self.cached_tokens is None:
            return []
        events = self.transcript.take(self.cached_tokens)
        context = self.decoding.contexts[0]
        if (read := min(context.cached, context.prompt_length)) > self._reported:
            self._reported = read
            events.insert(0, Progress(self.request, self.cached_tokens, read))
        return events

    def note_start(self) -> None:
        context = self.decoding.contexts[0]
        self._pending_at_start = context.pending
        if self.cached_tokens is not None or self._fetch:
            return
        self.cached_tokens = context.cached
        if place_of := self.request.place_of:
            parts_at = max(self._cache.common_length(context.held, context.tokens), context.held.parts_at)
            counts = context.prompt_length, parts_at, place_of(parts_at), context.cached
            _log.debug("A prompt of %d tokens parts from the cache after %d, %s; %d are reused.", *counts)

    def release(self) -> None:
        """Gives back all that it holds, and leaves what it has computed in the prefix cache."""
        for context in self.decoding.contexts:
            if self.transcript.finish_reason and context.generated:  # A run of steps may have gone past a stop string.
                self._cache.mark_end(context.held, min(context.cached, self.transcript.length - 1))
            self._cache.publish(context.held)
            if self._disk and self._saved_pages is not None:
                self._disk.save(context.held)
            self._cache.release(context.held)
            context.cache, context.draft = None, []
        self._fetch = self._saved_pages = None
        if self.source:
            self._cache.release(self.source)
            self.source = None

    def _take_up(self, context: TextContext) -> None:
        """Readies a sequence that has come from a cache."""
        self._cache.rewind_to_skipped(context.held, self.first_needed(context))
        self._cache.mark_end(context.held, context.prompt_length)

    def _claim(self, tokens: list[int], limit: int) -> CachedSequence:
        request = self.request
        media = () if request.source else request.media
        return self._cache.claim(tokens, self._source_ids, request.adapter, request.caller, media=media, limit=limit)

    def _is_alike(self, other: "Job") -> bool:
        """Whether the same tokens would leave the same state in both, and they may share it."""
        ours, theirs = self.request, other.request
        has_same_inputs = ours.source == theirs.source and ours.media == theirs.media
        return has_same_inputs and ours.adapter is theirs.adapter and ours.caller.scope == theirs.caller.scope


class PoolingJob(Job):
    """In a model that generates too, a text to pool is a prompt without a reply."""

    def __init__(
        self, request: PoolingRequest, cache: KVCacheManager, tokenizer: Tokenizer, disk: "DiskCache | None" = None
    ) -> None:
        (text,) = request.windows
        no_reply = Sampling(max_new_tokens=0)
        prompt = Request(tokens=text.tokens, adapter=text.adapter, caller=request.caller, sampling=no_reply)
        super().__init__(prompt, cache, tokenizer, disk)
        self._pooling = request

    def first_needed(self, context: TextContext) -> int:
        return 0

    def take_events(self) -> list[Event]:
        request = self._pooling
        if self.error:
            return [Error(request, self.error)]
        if not self.transcript.finish_reason:
            return []
        rows = self._cache.rows(self.decoding.contexts[0].held, 0, request.prompt_tokens)
        vector = request.head(self._cache.hidden[rows])
        return [Vector(request, vector), End(request, cached_tokens=self.cached_tokens or 0)]
