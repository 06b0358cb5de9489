"""Keeps generated text within a JSON schema, and tool calls within theirs, through llguidance."""

import copy
import dataclasses
import functools
import json
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from dataprocessing.replies.channels import splitter_for
from dataprocessing.replies.sections import Markup
from dataprocessing.tokenizer import Tokenizer
from pipelines.errors import OptionError, PipelinesError
from pipelines.grammar.lark import new_matcher
from pipelines.grammar.replies import ReplyShape
from pipelines.grammar.trial import Verdict, try_shape

Result = TypeVar("Result")
MAX_SCHEMA_BYTES = 2**18
_FRAME_BYTES = 1024
"""At most what a shape has beside its schemas."""
_SECONDS_A_MASK = 0.05
"""What a mask may take on average."""
_SECONDS_A_GUESS = 0.002
"""What a mask may take on average for a draft, whose pass is not much longer."""
_SECONDS_AHEAD = 1.0
_LARGEST_FOR_GUESSES = 2**20
"""Bytes. Each round of guesses takes a copy."""
_TOO_COMPLEX = "the JSON schema is too complex to follow: too many of its branches stay possible at once; simplify it"


@dataclass
class _Allowance:
    """Processor time for masks, shared by a request's sequences. Masks are made while all other requests wait."""

    seconds_a_mask: float = _SECONDS_A_MASK
    seconds: float = _SECONDS_AHEAD

    @functools.cached_property
    def for_guesses(self) -> "_Allowance":
        """Apart from this one, so that guessing never makes a request fail."""
        return _Allowance(_SECONDS_A_GUESS, _SECONDS_AHEAD / 10)


class Grammar:
    """One text's place in a schema."""

    def __init__(self, matcher: LLMatcher, verdict: Verdict, allowance: _Allowance) -> None:
        self._matcher, self._allowance = matcher, allowance
        self.verdict = verdict

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self.verdict, self._allowance)

    def for_guesses(self) -> "Grammar | None":
        """A copy at the same place, unless following it would cost more than a draft gains."""
        allowance = self._allowance.for_guesses
        if allowance.seconds < 0 or self.verdict.size > _LARGEST_FOR_GUESSES:
            return None
        return Grammar(self._matcher.deep_copy(), self.verdict, allowance)

    def allowed(self) -> np.ndarray | None:
        """Not zero for each token that may come next. None if all may."""
        return np.frombuffer(self._timed(self._matcher.compute_logit_bias), np.uint8)

    def expects(self, token: int) -> bool:
        """Whether `advance` will take it, which is far quicker to find than a mask. A fault is left for `allowed`."""
        try:
            return self._timed(lambda: self._matcher.validate_tokens([token])) == 1
        except PipelinesError:
            return False

    def advance(self, token: int) -> bool:
        """False if the token is refused after all, and another must be chosen. A fault shows in the next mask."""
        self._matcher.consume_token(token)
        return True

    def catch_up(self, tokens: list[int]) -> bool:
        """Takes tokens that were chosen without it, if they all fit."""
        return self._matcher.validate_tokens(tokens) == len(tokens) and self._matcher.consume_tokens(tokens)

    def _timed(self, work: Callable[[], Result]) -> Result:
        if self._allowance.seconds < 0:
            raise PipelinesError(_TOO_COMPLEX)
        began = time.thread_time()
        result = work()
        left = self._allowance.seconds + self._allowance.seconds_a_mask - (time.thread_time() - began)
        self._allowance.seconds = min(left, _SECONDS_AHEAD)
        self._check()
        return result

    def _check(self) -> None:
        if not self._matcher.is_error():
            return
        cause = self._matcher.get_error().splitlines()[0]
        if re.search("too (complex|many)|fuel|max is", cause, re.IGNORECASE):  # One of llguidance's own limits
            raise PipelinesError(_TOO_COMPLEX)
        raise PipelinesError(f"the choices or the JSON schema could not be followed: {cause}")


class WaitingGrammar(Grammar):
    """Leaves the text free until a call begins in it. It reads the text as the reply's parser will."""

    def __init__(self, calls: Grammar, markup: Markup, pieces: "_Pieces") -> None:
        self.verdict = calls.verdict
        self._calls, self._markup, self._pieces = calls, markup, pieces
        self._splitter = splitter_for(markup)

    def copy(self) -> "Grammar":
        return WaitingGrammar(self._calls.copy(), self._markup, self._pieces)

    def for_guesses(self) -> "Grammar | None":
        """Until a call begins, the guesses are as free as the text."""
        return self._calls.for_guesses() if self._splitter.section == "calls" else None

    def allowed(self) -> np.ndarray | None:
        return self._calls.allowed() if self._splitter.section == "calls" else None

    def expects(self, token: int) -> bool:
        if self._splitter.section == "calls":
            return self._calls.expects(token)
        trial = copy.copy(self._splitter)
        trial.push(self._pieces.text(token))
        return trial.section != "calls"

    def advance(self, token: int) -> bool:
        if self._splitter.section == "calls":
            return self._calls.advance(token)
        piece = self._pieces.text(token)
        pieces = self._splitter.push(piece)
        if self._splitter.section != "calls":
            return True
        # The token that begins a call may reach into it, and go wrong there.
        begun = pieces[-1][1]
        if self._calls.catch_up(self._pieces.tokens(begun)):
            return True
        earlier = begun.removesuffix(piece) if len(begun) > len(piece) else ""
        self._calls.catch_up(self._pieces.tokens(earlier))
        return False


@dataclass(frozen=True)
class _Pieces:
    """Between tokens and their bytes, each of which stands as one character. All markup is ASCII."""

    tokenizer: Tokenizer
    matched: LLTokenizer
    visible_ids: Collection[int]

    def text(self, token: int) -> str:
        is_silent = self.tokenizer.is_special(token) and token not in self.visible_ids
        return "" if is_silent else self.tokenizer.piece(token).decode("latin-1")

    def tokens(self, text: str) -> list[int]:
        return self.matched.tokenize_bytes(text.encode("latin-1"))


def constraining_option(shape: ReplyShape) -> str:
    """The one to name in an error."""
    given = {"choice": shape.choices or None, "regex": shape.regex, "json_schema": shape.schema}
    return next((name for name, value in given.items() if value is not None), "tools")


class _Vocabulary(SimpleNamespace):
    """Each token's bytes as the reply's text has them. llguidance's own reader would keep `<b>` out of a string."""

    def __call__(self, text: str) -> list[int]:
        return self.matched.greedy_tokenize(text)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int], option: str) -> None:
        if not eos_ids:
            raise OptionError(option, "needs a model with an end-of-sequence token")
        self._tokenizer = tokenizer
        vocabulary = _Vocabulary(
            tokens=tokenizer.pieces(vocab_size),
            special_token_ids=[*tokenizer.special_ids, *eos_ids],
            eos_token_id=min(eos_ids),
            bos_token_id=None,
        )
        self._matched = vocabulary.matched = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(eos_ids))
        self._compiled = functools.lru_cache(2)(self._compile)  # Sequences advance only their copies.

    def compile(self, shape: ReplyShape, visible_ids: Collection[int]) -> Grammar:
        option, markup = constraining_option(shape), shape.markup
        ids = {marker: self._tokenizer.token_id(marker) for marker in markup.markers}
        tokens = {marker: i for marker, i in ids.items() if i is not None and self._tokenizer.is_special(i)}
        shape = dataclasses.replace(shape, tokens=tokens)
        try:
            text = json.dumps(dataclasses.asdict(shape), separators=(",", ":"), ensure_ascii=False, allow_nan=False)
            size = len(text.encode()) - _FRAME_BYTES
        except (TypeError, ValueError, RecursionError) as error:
            raise OptionError(option, f"is not valid JSON: {error}") from error
        if size > MAX_SCHEMA_BYTES:
            raise OptionError(option, f"has about {size} bytes, but the limit is {MAX_SCHEMA_BYTES}")
        grammar = Grammar(*self._compiled(text, option), _Allowance())
        if markup.calls and not markup.bound:
            return WaitingGrammar(grammar, markup, _Pieces(self._tokenizer, self._matched, visible_ids))
        return grammar

    def _compile(self, shape: str, option: str) -> tuple[LLMatcher, Verdict]:
        verdict = try_shape(shape, option)
        matcher = new_matcher(self._matched, verdict.grammar)
        if matcher.is_error():
            raise OptionError(option, f"is not valid or not supported: {matcher.get_error().splitlines()[0]}")
        return matcher, verdict
