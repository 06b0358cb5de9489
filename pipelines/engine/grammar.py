"""Keeps generated text within a JSON schema, and tool calls within theirs, through llguidance."""

import copy
import dataclasses
import functools
import json
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import decoders, normalizers, pre_tokenizers

from dataprocessing.replies.channels import splitter_for
from dataprocessing.replies.sections import Markup
from dataprocessing.tokenizer import Tokenizer
from pipelines.engine.reply_grammar import ReplyShape
from pipelines.engine.schema_trial import Verdict, try_shape
from pipelines.errors import OptionError, PipelinesError

MAX_SCHEMA_BYTES = 2**18
_FRAME_BYTES = 1024
"""At most what a shape has beside its schemas."""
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

    def allowed(self) -> np.ndarray | None:
        """Not zero for each token that may come next. None if all may."""
        if self._allowance.seconds < 0:
            raise PipelinesError(_TOO_COMPLEX)
        began = time.thread_time()
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        left = self._allowance.seconds + _SECONDS_A_MASK - (time.thread_time() - began)
        self._allowance.seconds = min(left, _SECONDS_AHEAD)
        self._check()
        return allowed

    def expects(self, token: int) -> bool:
        """Whether `advance` will take it. Any fault is left for `allowed` to raise."""
        try:
            allowed = self.allowed()
        except PipelinesError:
            return False
        return allowed is None or bool(allowed[token])

    def advance(self, token: int) -> bool:
        """False if the token is refused after all, and another must be chosen. A fault shows in the next mask."""
        self._matcher.consume_token(token)
        return True

    def catch_up(self, tokens: list[int]) -> bool:
        """Takes tokens that were chosen without it, if they all fit."""
        return self._matcher.validate_tokens(tokens) == len(tokens) and self._matcher.consume_tokens(tokens)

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
    spelled: Collection[int]

    def text(self, token: int) -> str:
        is_silent = self.tokenizer.is_special(token) and token not in self.spelled
        return "" if is_silent else self.tokenizer.piece(token).decode("latin-1")

    def tokens(self, text: str) -> list[int]:
        return self.matched.tokenize_bytes(text.encode("latin-1"))


def constraining_option(schema: Mapping[str, Any] | None, choices: Collection[str]) -> str:
    """The one to name in an error."""
    if choices:
        return "choice"
    return "tools" if schema is None else "json_schema"


def _described(tokenizer: Tokenizer) -> str:
    """llguidance reads a SentencePiece vocabulary such as T5's only in Llama's form, and needs every space kept."""
    backend = tokenizer.backend
    if isinstance(decoder := backend.decoder, decoders.Metaspace):
        backend = copy.deepcopy(backend)
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(decoder.replacement, prepend_scheme="never")
        backend.decoder = decoders.Sequence([decoders.Replace(decoder.replacement, " "), decoders.ByteFallback()])
    return str(backend.to_str())


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int], option: str) -> None:
        if not eos_ids:
            raise OptionError(option, "needs a model with an end-of-sequence token")
        self._tokenizer = tokenizer
        try:
            self._matched = LLTokenizer(_described(tokenizer), n_vocab=vocab_size, eos_token=sorted(eos_ids))
        except ValueError as error:
            raise OptionError(option, f"does not work with this model's tokenizer: {error}") from error
        self._compiled = functools.lru_cache(2)(self._compile)  # Sequences advance only their copies.

    def compile(
        self,
        schema: Mapping[str, Any] | None,
        choices: tuple[str, ...],
        markup: Markup,
        spelled: Collection[int],
        *,
        parallel: bool,
    ) -> Grammar:
        """`spelled` has the special tokens that show in the text."""
        option = constraining_option(schema, choices)
        ids = {marker: self._tokenizer.token_id(marker) for marker in markup.markers}
        tokens = {marker: i for marker, i in ids.items() if i is not None and self._matched.is_special_token(i)}
        shape = ReplyShape(
            schema=None if schema is None else dict(schema),
            choices=choices,
            markup=markup,
            parallel=parallel,
            tokens=tokens,
        )
        try:
            text = json.dumps(dataclasses.asdict(shape), separators=(",", ":"), ensure_ascii=False, allow_nan=False)
            size = len(text.encode()) - _FRAME_BYTES
        except (TypeError, ValueError, RecursionError) as error:
            raise OptionError(option, f"is not valid JSON: {error}") from error
        if size > MAX_SCHEMA_BYTES:
            raise OptionError(option, f"has about {size} bytes, but the limit is {MAX_SCHEMA_BYTES}")
        grammar = Grammar(*self._compiled(text, option), _Allowance())
        if markup.calls and not markup.bound:
            return WaitingGrammar(grammar, markup, _Pieces(self._tokenizer, self._matched, spelled))
        return grammar

    def _compile(self, shape: str, option: str) -> tuple[LLMatcher, Verdict]:
        verdict = try_shape(shape, option)
        matcher = LLMatcher(self._matched, verdict.grammar, log_level=0)
        if matcher.is_error():
            raise OptionError(option, f"is not valid or not supported: {matcher.get_error().splitlines()[0]}")
        return matcher, verdict
