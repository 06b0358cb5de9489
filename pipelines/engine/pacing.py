"""Divides time between prompts and replies, so that a long prompt keeps nobody waiting for long."""

from kvcache.params import PAGE_SIZE, PREFILL_CHUNK
from pipelines.engine.scheduler import Batch

STEP_SECONDS = 0.6
"""What a step's prompt tokens may take, while others could be waiting."""
_FEWEST_TOKENS = 32
"""Fewer would take as long: reading the weights is what costs."""
_BYTES_A_SECOND = 5e11
"""Of weights times tokens: a guess, until a step has been timed."""


class Pacer:
    """Steps are timed, since a token's cost depends on the model, the machine and the length of the text before it."""

    def __init__(self, weight_bytes: int) -> None:
        self.budget = _budget_for(weight_bytes / _BYTES_A_SECOND)
        """Prompt tokens for the next step."""
        self._owed = 0.0

    @property
    def is_turn_of_small_jobs(self) -> bool:
        """After a step of a long prompt, they get as much time without it."""
        return self._owed > 0

    def note_step(self, batch: Batch, seconds: float) -> None:
        prompt_tokens = sum(chunk.cost for chunk in batch.chunks.values())
        if prompt_tokens >= self.budget or (prompt_tokens >= _FEWEST_TOKENS and seconds > STEP_SECONDS):
            self.budget = _budget_for(seconds / prompt_tokens)
        if batch.has_long_prompt:
            self._owed = seconds
        elif batch.chunks:
            self._owed -= seconds
        else:  # The small jobs are themselves waiting for it.
            self._owed = 0


def _budget_for(seconds_a_token: float) -> int:
    tokens = min(STEP_SECONDS / max(seconds_a_token, 1e-9), PREFILL_CHUNK)
    return max(round(tokens / PAGE_SIZE) * PAGE_SIZE, _FEWEST_TOKENS)
