"""Guesses ahead for the jobs that are decoding, by prompt lookup or with a draft model, while that saves time."""

import itertools
import math
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pipelines.engine.decoding import SingleDecoding
from pipelines.engine.job import Chunk, Job
from pipelines.engine.sampling import DraftSampler, greedy_passes
from pipelines.engine.scheduler import Batch
from pipelines.engine.speculative.draft import Draft
from pipelines.engine.speculative.estimates import SURE_MARGIN, Chance, Odds, PassCosts
from pipelines.engine.speculative.prompt_lookup import PromptLookup
from pipelines.engine.speculative.shortlist import Shortlist, joined
from pipelines.models.compiled import GreedyRun
from pipelines.models.context import TextContext

_LONGEST_GUESS = 11
_LEAST_GAIN = 1.05
"""Steps without a draft run back to back, which the costs do not show."""
_PLAIN_EVERY = 100
"""One round in so many has no guesses, or nothing would say what they have to beat."""


@dataclass
class _Chain:
    """One sequence's guesses."""

    job: Job
    draft_sampler: DraftSampler
    text: TextContext
    """A copy of the sequence, with the guesses."""
    chances: list[Chance] = field(default_factory=list)
    reached: list[float] = field(default_factory=list)
    """For each guess, the chance that it and all before it hold."""
    has_ended: bool = False

    @property
    def reach(self) -> float:
        """The chance that all of them hold."""
        return self.reached[-1] if self.reached else 1.0


class Proposer:
    """It chooses only what is checked, so no decision here can change a token."""

    def __init__(self, draft: Draft | None, *, always_looks_up: bool) -> None:
        """Unless it `always_looks_up`, prompt lookup is tried only where the draft model would be."""
        self.guessed_tokens = self.accepted_tokens = 0
        self._draft = draft
        self._always_looks_up = always_looks_up
        self._costs = PassCosts(draft.share if draft else 1)
        self._odds = Odds()
        self._rounds = itertools.count(-1)
        self._checking: dict[Job, list[Chance]] = {}
        # After a match of fewer than five tokens, a draft model guesses better.
        self._match = 3 if always_looks_up else 5
        self._lookups = weakref.WeakKeyDictionary[Job, PromptLookup]()
        self._shortlists = weakref.WeakKeyDictionary[Job, Shortlist]()

    def propose(self, batch: Batch) -> None:
        """Adds guesses to a batch that is all decoding. Beside a prompt or beams, more rows only lengthen a pass."""
        chunks = batch.chunks
        if not (self._draft and chunks and all(job.is_decoding(chunk) for job, chunk in chunks.items())):
            return
        if next(self._rounds) % _PLAIN_EVERY == 0:
            batch.steps = 1
            return
        self._guess(self._draft, list(chunks))
        for job in chunks:
            if guesses := _context(job).draft:
                chunks[job] = Chunk([1 + len(guesses)], cost=0, complete=True)
                batch.steps = 1

    def review(self, job: Job, checked: int, candidates: np.ndarray) -> None:
        """After each choice of tokens, with the model's best ids for each. Guesses after a wrong one say nothing."""
        accepted = len(candidates) - 1
        if self._shortlists and job in self._shortlists:
            self._shortlists[job].note(_context(job).tokens, candidates)
        self.guessed_tokens += checked
        self.accepted_tokens += accepted
        if chances := self._checking.pop(job, None):
            for number, chance in enumerate(chances[: min(accepted + 1, checked)]):
                self._odds.note(chance, held=number < accepted)
        elif checked:
            self._lookups[job].review(checked, accepted)
        if self._always_looks_up:
            _context(job).draft = self._look_up(job)

    def note_pass(self, rows: int, seconds: float) -> None:
        if self._draft:
            self._costs.note_model(rows, seconds)

    def _guess(self, draft: Draft, jobs: Sequence[Job]) -> None:
        """Gives the jobs' sequences their guesses, and reserves the room to check them."""
        self._checking = {}
        price = self._price(len(jobs))
        if price is None:
            self._odds.rest()
            return
        if not self._always_looks_up:
            for job in jobs:  # Where a text repeats itself, this is free and goes further.
                found = self._look_up(job)
                if found and job.reserve([1 + len(found)]):
                    _context(job).draft = found
        rows = sum(1 + len(_context(job).draft) for job in jobs)
        limits = {job: min(_single(job).longest_guess, job.room_for_guesses()) for job in jobs}
        open_jobs = [job for job in jobs if not _context(job).draft and limits[job]]
        steps = min([_LONGEST_GUESS, draft.most_steps(len(jobs)), *(limits[job] for job in open_jobs)])
        by_context = {_context(job): job for job in open_jobs if job.reserve([1 + steps])}
        contexts = draft.prepare(list(by_context), steps) if by_context else []
        if contexts:
            chains = [_new_chain(by_context[context]) for context in contexts]
            try:
                self._extend(draft, chains, contexts, steps, rows, price)
            finally:
                draft.finish()
            self._keep_worthwhile(chains, rows, price)

    def _price(self, sequences: int) -> float | None:
        """The time that a token takes with guesses of the best fixed length, or None if it is best to make none."""
        costs, prices, tokens = self._costs, [], 1.0
        for length in range(1, _LONGEST_GUESS + 1):
            tokens += self._odds.mean**length
            cost = length * costs.draft(sequences) + costs.model(sequences * (1 + length))
            prices.append(cost / (sequences * tokens))
        return min(prices) if min(prices) * _LEAST_GAIN < costs.model(sequences) / sequences else None

    def _look_up(self, job: Job) -> list[int]:
        if job not in self._lookups:
            self._lookups[job] = PromptLookup(self._match)
        return self._lookups[job].guess(_context(job).tokens, _single(job).longest_guess)

    def _extend(
        self, draft: Draft, chains: list[_Chain], contexts: list[TextContext], steps: int, rows: int, price: float
    ) -> None:
        """While a greedy draft is sure of its tokens, its graph goes on without coming back here."""
        began, samplings = time.perf_counter(), [chain.job.request.sampling for chain in chains]
        planned = max(self._worthwhile_steps(chains, steps, rows, price, self._odds.when_sure), 1)
        run = draft.begin(contexts, self._panels(draft, chains), greedy_passes(samplings, planned, SURE_MARGIN))
        made = 0
        while True:
            made += run.passes
            for row, chain in enumerate(chains):
                chain.has_ended = chain.has_ended or not self._add_guesses(
                    chain, run, row, draft.model.config.vocab_size
                )
            if not self._worthwhile_steps(chains, steps - made, rows, price, self._odds.mean):
                break
            planned = max(self._worthwhile_steps(chains, steps - made, rows, price, self._odds.when_sure), 1)
            tokens = [chain.text.tokens[-1] for chain in chains]
            run = draft.go_on(tokens, greedy_passes(samplings, planned, SURE_MARGIN))
        self._costs.note_draft(len(chains), (time.perf_counter() - began) / made)

    def _panels(self, draft: Draft, chains: list[_Chain]) -> np.ndarray:
        """Those of its head that the draft is to score; none for all."""
        if draft.scored_panels == draft.head_panels:
            return np.zeros(0, np.int32)
        if len({_context(chain.job).held.caller.scope for chain in chains}) > 1:
            return np.arange(draft.scored_panels, dtype=np.int32)  # Or one client's speed would tell of another's text.
        for job in (chain.job for chain in chains if chain.job not in self._shortlists):
            self._shortlists[job] = Shortlist(draft.head_panels, draft.scored_panels)
            self._shortlists[job].note(_context(job).tokens)
        return joined([self._shortlists[chain.job] for chain in chains])

    def _add_guesses(self, chain: _Chain, run: GreedyRun, row: int, vocab_size: int) -> bool:
        """One for each pass. Says whether more may follow."""
        guesses = zip(run.tokens[:, row].tolist(), run.margins[:, row].tolist(), strict=True)
        if not all(self._add_guess(chain, *guess, vocab_size) for guess in guesses):
            return False
        if not math.isfinite(run.head.normalizers[row]):
            return False
        try:
            token, margin = chain.draft_sampler.guess(run.head, row, chain.text)
        except Exception:  # If it matters, the model meets the same fault, and fails only this request.
            return False
        return self._add_guess(chain, token, margin, vocab_size)

    def _add_guess(self, chain: _Chain, token: int, margin: float, vocab_size: int) -> bool:
        """Nothing follows the end of a text, so checking a guess of that would gain nothing."""
        sampling = chain.job.request.sampling
        if token >= vocab_size or sampling.ends(token):
            return False
        chance = self._odds.rate(margin, sampled=bool(sampling.temperature))
        chain.text.tokens.append(token)
        chain.chances.append(chance)
        chain.reached.append(chance.value * chain.reach)
        return True

    def _worthwhile_steps(self, chains: list[_Chain], steps_left: int, rows: int, price: float, chance: float) -> int:
        """How many more guesses gain the most, if each holds by this chance. The cost of rows rises in steps."""
        costs, live = self._costs, [chain for chain in chains if not chain.has_ended]
        rows += sum(len(chain.reached) for chain in chains)
        reached, cost = sum(chain.reach for chain in live), costs.draft(len(chains))
        gain, best_gain, best = costs.model(rows), 0.0, 0
        for more in range(1, steps_left + 1):
            reached *= chance
            if price * reached < cost:
                break
            gain += price * reached - cost
            if (net := gain - costs.model(rows + more * len(live))) > best_gain:
                best_gain, best = net, more
        return best

    def _keep_worthwhile(self, chains: list[_Chain], rows: int, price: float) -> None:
        """Only the guesses that are worth their rows are checked."""
        guesses = sorted(((reached, chain) for chain in chains for reached in chain.reached), key=lambda each: -each[0])
        tokens = [0, *itertools.accumulate(reached for reached, _ in guesses)]
        count = max(range(len(tokens)), key=lambda count: price * tokens[count] - self._costs.model(rows + count))
        for chain in chains:
            context, length = _context(chain.job), sum(owner is chain for _, owner in guesses[:count])
            context.draft = chain.text.tokens[len(context.tokens) :][:length]
            self._checking[chain.job] = chain.chances[:length]


def _single(job: Job) -> SingleDecoding:
    assert isinstance(job.decoding, SingleDecoding)
    return job.decoding


def _context(job: Job) -> TextContext:
    return job.decoding.contexts[0]


def _new_chain(job: Job) -> _Chain:
    context = _context(job)
    return _Chain(job, _single(job).draft_sampler(), TextContext(list(context.tokens), context.prompt_length))
