"""How a job's sequences grow from the output head's rows: one at a time, or as beams."""

from abc import ABC, abstractmethod

from kvcache.groups import UNLIMITED
from kvcache.manager import KVCacheManager
from pipelines.engine.beams import BeamSearch
from pipelines.engine.reasoning import ReasoningLimit
from pipelines.engine.request import Request
from pipelines.engine.sampling import DraftSampler, Sampler
from pipelines.engine.transcript import check_finite
from pipelines.models.context import TextContext
from pipelines.models.logprobs import HeadOutputs


class Decoding(ABC):
    def __init__(self, request: Request, cache: KVCacheManager) -> None:
        self.contexts = [TextContext(list(request.tokens), len(request.tokens))]
        self.has_one_answer = True
        """Whether the first sequence's tokens are final, and can be written out."""
        self._sampling = request.sampling
        self._cache = cache

    @property
    @abstractmethod
    def chooses(self) -> bool:
        """False once all tokens are known, and at most their scores are wanted."""

    @abstractmethod
    def advance(self, head: HeadOutputs, row: int) -> int:
        """Chooses tokens from the head's rows, from this one on. Returns how many the one answer gained."""

    @property
    def free_tokens(self) -> int:
        """How many tokens a graph may add by itself before the next one could have to be forced."""
        return UNLIMITED

    def drop_rejected(self) -> None:
        """Takes wrong guesses out of the cache, and the states that were kept in case of any."""
        context = self.contexts[0]
        self._cache.rewind(context.held, len(context.tokens) - 1)


class SingleDecoding(Decoding):
    def __init__(self, request: Request, cache: KVCacheManager) -> None:
        super().__init__(request, cache)
        self._sampler = Sampler(request.sampling)
        self._limit = request.reasoning and ReasoningLimit(request.reasoning, len(request.tokens))

    @property
    def free_tokens(self) -> int:
        return self._limit.free_tokens(self.contexts[0].tokens) if self._limit else UNLIMITED

    def _next_token(self, head: HeadOutputs, row: int, context: TextContext) -> int:
        if not self._limit:
            return self._sampler.choose(head, row, context)
        if (forced := self._limit.forced(context.tokens)) is not None:
            return self._sampler.accept(forced)
        return self._sampler.choose(head, row, context, self._limit.banned(context.tokens))

    @property
    def chooses(self) -> bool:
        return self.contexts[0].generated < self._sampling.max_new_tokens

    def advance(self, head: HeadOutputs, row: int) -> int:
        context = self.contexts[0]
        draft, context.draft = context.draft, []
        gained = 0
        # Each token is chosen exactly as it would be without a draft; a guess that equals it saves a pass.
        for guess in [*draft, None]:
            check_finite(head.normalizers[row + gained])
            token = self._next_token(head, row + gained, context)
            context.tokens.append(token)
            gained += 1
            if token != guess or self._sampling.ends(token):
                break
        return gained

    @property
    def longest_guess(self) -> int:
        """The check gives one more token than was guessed."""
        return max(self._sampling.max_new_tokens - self.contexts[0].generated - 1, 0)

    def draft_sampler(self) -> DraftSampler:
        return self._sampler.draft_sampler()


class BeamDecoding(Decoding):
    def __init__(self, request: Request, cache: KVCacheManager) -> None:
        super().__init__(request, cache)
        self.has_one_answer = False
        self._search = BeamSearch(request.sampling)

    @property
    def chooses(self) -> bool:
        return not self.has_one_answer

    def advance(self, head: HeadOutputs, row: int) -> int:
        check_finite(head.normalizers[row])
        cache, parents = self._cache, self.contexts
        prompt_length = parents[0].prompt_length
        childless = dict(enumerate(parents))
        children = []
        for parent, token in self._search.advance(head, row, parents):
            # A parent's first child takes its cache over, and the others share it.
            held = childless.pop(parent).held if parent in childless else cache.fork(parents[parent].held)
            children.append(TextContext([*parents[parent].tokens, token], prompt_length, held))
        if not children:
            # The winner goes on as a sequence of known tokens, to be written out and, if wanted, scored.
            winner = TextContext(self._search.best, prompt_length, cache.fork(parents[0].held))
            cache.rewind(winner.held, prompt_length)
            children = [winner]
            self.has_one_answer = True
        self.contexts = children
        for context in childless.values():
            cache.release(context.held)
        return 0


def decoding_for(request: Request, cache: KVCacheManager) -> Decoding:
    if request.sampling.num_beams > 1 and request.sampling.max_new_tokens > 0:
        return BeamDecoding(request, cache)
    return SingleDecoding(request, cache)
