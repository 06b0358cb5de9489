"""One sequence that is being generated or scored."""

from dataclasses import dataclass, field

from kvcache.groups import CachedSequence


@dataclass(eq=False)
class TextContext:
    tokens: list[int]
    """The prompt's, then the generated ones."""
    prompt_length: int
    cache: CachedSequence | None = None
    """None while the sequence waits."""
    draft: list[int] = field(default_factory=list)
    """Guesses at what follows, to be checked in the same pass."""
    scored: int = 1
    """Tokens whose log-probability has been reported. Nothing predicts the first."""

    @property
    def cached(self) -> int:
        return self.cache.length if self.cache else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def held(self) -> CachedSequence:
        assert self.cache is not None
        return self.cache

    def next_tokens(self, count: int) -> list[int]:
        """The first `count` that the model has not seen."""
        return (self.tokens[self.cached : self.cached + count] + self.draft)[:count]

    def scorable(self, echo: bool) -> range:
        """The positions of the tokens that could be scored now and have not been reported."""
        start = self.scored if echo else max(self.scored, self.prompt_length)
        return range(start, max(start, min(self.cached + 1, len(self.tokens))))
