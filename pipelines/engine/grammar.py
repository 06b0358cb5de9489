"""Keeps generated text within a JSON schema, through llguidance."""

import functools
import json
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from dataprocessing.tokenizer import Tokenizer
from pipelines.engine.schema_trial import Verdict, try_schema
from pipelines.errors import OptionError, PipelinesError

MAX_SCHEMA_BYTES = 2**18
_SECONDS_A_MASK = 0.05
"""What a mask may take on average."""
_SECONDS_AHEAD = 1.0
_TOO_COMPLEX = "the JSON schema is too complex to follow: too many of its branches stay possible at once; simplify it"


@dataclass
class _Allowance:
    """Processor time for masks, shared by a request's sequences. Masks are made while all other requests wait."""

    seconds: float = _SECONDS_AHEAD


class Grammar:
    """One text's place in a schema."""

    def __init__(self, matcher: LLMatcher, verdict: Verdict, allowance: _Allowance) -> None:
        self._matcher, self._allowance = matcher, allowance
        self.verdict = verdict

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self.verdict, self._allowance)

    def forbidden(self) -> np.ndarray:
        if self._allowance.seconds < 0:
            raise PipelinesError(_TOO_COMPLEX)
        began = time.thread_time()
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        left = self._allowance.seconds + _SECONDS_A_MASK - (time.thread_time() - began)
        self._allowance.seconds = min(left, _SECONDS_AHEAD)
        self._check()
        return np.logical_not(allowed)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if not self._matcher.is_error():
            return
        cause = self._matcher.get_error().splitlines()[0]
        if re.search("too (complex|many)|fuel|max is", cause, re.IGNORECASE):  # One of llguidance's own limits
            raise PipelinesError(_TOO_COMPLEX)
        raise PipelinesError(f"the JSON schema could not be followed: {cause}")


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        if not eos_ids:
            raise OptionError("json_schema", "needs a model with an end-of-sequence token")
        try:
            self._tokenizer = LLTokenizer(tokenizer.backend.to_str(), n_vocab=vocab_size, eos_token=sorted(eos_ids))
        except ValueError as error:
            raise OptionError("json_schema", f"does not work with this model's tokenizer: {error}") from error
        self._compiled = functools.lru_cache(2)(self._compile)  # Sequences advance only their copies.

    def compile(self, schema: Mapping[str, Any]) -> Grammar:
        try:
            text = json.dumps(dict(schema), separators=(",", ":"), ensure_ascii=False, allow_nan=False)
            size = len(text.encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise OptionError("json_schema", f"is not valid JSON: {error}") from error
        if size > MAX_SCHEMA_BYTES:
            raise OptionError("json_schema", f"has {size} bytes, but the limit is {MAX_SCHEMA_BYTES}")
        return Grammar(*self._compiled(text), _Allowance())

    def _compile(self, text: str) -> tuple[LLMatcher, Verdict]:
        verdict = try_schema(text)
        matcher = LLMatcher(self._tokenizer, verdict.grammar, log_level=0)
        if matcher.is_error():
            raise OptionError("json_schema", f"is not valid or not supported: {matcher.get_error().splitlines()[0]}")
        return matcher, verdict
