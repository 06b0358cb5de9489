"""Keeps generated text within a JSON schema, through llguidance."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from dataprocessing.tokenizer import Tokenizer
from pipelines.errors import OptionError, PipelinesError

# Given a free choice of whitespace, a small model never stops making it.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": False}


class Grammar:
    """One text's place in a schema."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def forbidden(self) -> np.ndarray:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        return np.logical_not(allowed)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise PipelinesError(f"the JSON schema could not be followed: {self._matcher.get_error().splitlines()[0]}")


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        if not eos_ids:
            raise OptionError("json_schema", "needs a model with an end-of-sequence token")
        try:
            self._tokenizer = LLTokenizer(tokenizer.backend.to_str(), n_vocab=vocab_size, eos_token=sorted(eos_ids))
        except ValueError as error:
            raise OptionError("json_schema", f"does not work with this model's tokenizer: {error}") from error

    def compile(self, schema: Mapping[str, Any]) -> Grammar:
        if not isinstance(schema, Mapping):
            raise OptionError("json_schema", "must be a JSON object")
        try:
            source = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_LAYOUT)
        except (TypeError, ValueError) as error:
            raise OptionError("json_schema", f"is not valid: {error}") from error
        matcher = LLMatcher(self._tokenizer, source, log_level=0)
        if matcher.is_error():
            raise OptionError("json_schema", f"is not valid or not supported: {matcher.get_error().splitlines()[0]}")
        return Grammar(matcher)
