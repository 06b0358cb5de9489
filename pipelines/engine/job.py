"""A request in progress: its sequences, and how they grow."""

from dataprocessing.tokenizer import Tokenizer
from kvcache.manager import KVCacheManager
from pipelines.engine.beams import BeamSearch
from pipelines.engine.request import Request
from pipelines.engine.sampling import Sampler
from pipelines.engine.speculation import Speculator
from pipelines.engine.transcript import Transcript, check_finite
from pipelines.models.context import TextContext
from pipelines.models.logprobs import HeadOutputs


class Job:
    """The scheduler's unit: one sequence, or all the beams of a search."""

    def __init__(self, request: Request, tokenizer: Tokenizer, *, speculate: bool = False) -> None:
        sampling = request.sampling
        self.request = request
        self.contexts = [TextContext(list(request.tokens), len(request.tokens))]
        self.transcript = Transcript(request, tokenizer)
        self.width = sampling.num_beams
        self.chooses = sampling.max_new_tokens > 0
        """False where all tokens are known, and only their scores are wanted."""
        self.search = BeamSearch(sampling) if self.width > 1 and self.chooses else None
        self.cached_tokens: int | None = None
        """Of the prompt, when the job first ran."""
        self.error: Exception | None = None
        self._sampler = Sampler(sampling)
        self._speculator = Speculator() if speculate else None

    @property
    def steps_left(self) -> int:
        return self.request.sampling.max_new_tokens - self.contexts[0].generated

    @property
    def reports_scores(self) -> bool:
        return self.request.logprobs is not None and not self.search

    @property
    def owes_scores(self) -> bool:
        """Whether cached tokens still wait for their turn at the output head."""
        return self.reports_scores and bool(self.contexts[0].scorable(self.request.echo is not None))

    def advance(self, head: HeadOutputs, row: int, cache: KVCacheManager) -> int:
        """Chooses tokens from this job's rows of the head, and returns how many a single sequence gained."""
        check_finite(head.normalizers[row])
        if self.search:
            self._advance_beams(self.search, head, row, cache)
            return 0
        context = self.contexts[0]
        draft, context.draft = context.draft, []
        gained = 0
        # Each token is chosen exactly as it would be without a draft; a guess that equals it saves a pass.
        for guess in [*draft, None]:
            token = self._sampler.choose(head, row + gained, context)
            context.tokens.append(token)
            gained += 1
            if token != guess or self.request.sampling.ends(token):
                break
        if self._speculator:
            if draft:
                self._speculator.review(len(draft), gained - 1)
                cache.rewind(context.held, len(context.tokens) - 1)
            context.draft = self._speculator.guess(context.tokens, max(self.steps_left - 1, 0))
        return gained

    def _advance_beams(self, search: BeamSearch, head: HeadOutputs, row: int, cache: KVCacheManager) -> None:
        parents, prompt_length = self.contexts, len(self.request.tokens)
        childless = dict(enumerate(parents))
        children = []
        for parent, token in search.advance(head, row, parents):
            held = childless.pop(parent).held if parent in childless else cache.fork(parents[parent].held)
            children.append(TextContext([*parents[parent].tokens, token], prompt_length, held))
        if not children:
            # The winner goes on as a sequence of known tokens, to be written out and, if wanted, scored.
            winner = TextContext(search.best, prompt_length, cache.fork(parents[0].held))
            cache.rewind(winner.held, prompt_length)
            children, self.search, self.chooses = [winner], None, False
        self.contexts = children
        for context in childless.values():
            cache.release(context.held)
