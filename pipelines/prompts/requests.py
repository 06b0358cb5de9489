"""From a user's prompt and options to a request that the engine can trust. Safe on any thread."""

import copy
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dataprocessing.infill import infill_frame
from dataprocessing.long_texts import PART_CHARACTERS, tokenized_parts
from dataprocessing.tokenizer import check_text, readable_bytes
from dataprocessing.tools import Toolset, read_toolset
from kvcache.prefix import Caller, scope_of
from pipelines.checkpoints.unsupported_settings import followed_generation
from pipelines.checks import as_tuple, is_list
from pipelines.engine.reasoning import ReasoningBudget
from pipelines.engine.request import Request
from pipelines.engine.sampling import LogitBias, Sampling
from pipelines.errors import ContextLengthError, OptionError, PipelinesError, user_errors
from pipelines.models.adapters import LoadedAdapter
from pipelines.models.decoder import DecoderModel, Seq2SeqModel
from pipelines.options import GenerationOptions
from pipelines.prompts.constraints import Constraints
from pipelines.prompts.defaults import GenerationDefaults

if TYPE_CHECKING:
    from pipelines.grammar.matcher import GrammarCompiler
    from pipelines.prompts.chat import ChatFormat, ChatPrompt

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids or a conversation."""
_LONGEST_PROMPT = 2**25
"""Characters that a chat template may write."""
_NEEDING_A_TEMPLATE = (
    *("system", "tools", "reasoning_effort", "reasoning_budget"),
    *("chat_template_kwargs", "continue_final_message", "add_generation_prompt"),
)
_log = logging.getLogger("pipelines")


@dataclass(frozen=True)
class _Shared:
    """What is prepared once for all the prompts that have the same options."""

    options: GenerationOptions
    logit_bias: LogitBias | None
    infill: tuple[list[int], list[int], list[int]] | None
    toolset: Toolset
    constraints: Constraints
    caller: Caller
    shrinks: bool


class RequestBuilder:
    def __init__(self, model: DecoderModel) -> None:
        self.model = model
        self.tokenizer = model.tokenizer
        config = followed_generation(model.bundle.contents, as_tuple(model.options.ignore_setting))
        self.defaults = GenerationDefaults(config, model.bundle.name, model.config.vocab_size)
        self.adapter = model.adapter
        self.has_encoder = isinstance(model, Seq2SeqModel)
        self._compilers: dict[frozenset[int], GrammarCompiler] = {}
        self._chat_format = functools.cache(self._new_chat_format)

    @property
    def has_template(self) -> bool:
        return self.model.template_with(self.adapter) is not None

    def with_adapter(self, adapter: LoadedAdapter | None) -> "RequestBuilder":
        """Shares what this one has compiled."""
        other = copy.copy(self)
        other.adapter = adapter
        return other

    @user_errors()
    def with_options(self, options: GenerationOptions, *, shrinks: bool = False) -> Callable[[Prompt], Request]:
        """The function that makes each prompt's request. A length that does not fit is refused, unless it `shrinks`."""
        bias = infill = None
        if options.logit_bias:
            ids = np.array(self.model.checked_ids(options.logit_bias), np.intp)
            bias = LogitBias(ids, np.array(list(options.logit_bias.values()), np.float32))
        if options.suffix is not None:
            infill = infill_frame(self.tokenizer, self._encode(options.suffix, "suffix", add_special_tokens=False))
        toolset = _toolset(options)
        constraints = Constraints(options, toolset, self.tokenizer, self.model.config.vocab_size, self._compilers)
        caller = Caller(scope_of(options.cache_salt))
        return functools.partial(self._build, _Shared(options, bias, infill, toolset, constraints, caller, shrinks))

    @user_errors()
    def _build(self, shared: _Shared, prompt: Prompt) -> Request:
        options = shared.options
        conversation = self._conversation(prompt, options)
        text = prompt if isinstance(prompt, str) else None
        chat, endings = None, []
        if conversation:
            chat = self._render(conversation, options, shared.toolset)
            text, endings = chat.text, self._turn_ends(chat)
        ids: list[Any]
        if shared.infill:
            if text is None or options.echo:
                raise OptionError("suffix", "needs a prompt that is text, and no echo")
            before, after, endings = shared.infill
            ids = [*before, *self._encode(text, "prompt", add_special_tokens=False), *after]
        elif text is None:
            ids = list(prompt)
        elif chat:
            ids = self._chat_ids(chat, truncate=self.has_encoder and options.truncate)
            if not chat.control_tokens.is_plain(chat.marked):
                text = None  # The tokenizer would cut it otherwise, so an echo goes by the tokens.
        elif self.has_encoder and options.truncate:
            ids = self.tokenizer.encode_within(text, self._input_limit)[0].ids
        else:
            ids = self._encode(text, "prompt")

        source: list[int] = []
        if self.has_encoder:
            if options.echo:
                raise OptionError("echo", "has no meaning for an encoder-decoder; score a target instead")
            source = self._source(ids, options.truncate)
            tokens = [self._decoder_start(options)]
        else:
            for name in ("truncate", "decoder_start_token_id"):
                if getattr(options, name) is not getattr(GenerationOptions, name):
                    raise OptionError(name, "applies only to encoder-decoder models")
            tokens = ids or self._beginning()
        sampling = self._sampling(shared, len(tokens), len(source), endings)
        tokens = self.model.checked_ids(tokens)
        parsed = chat if chat and not options.echo else None  # An echo is the text as it stands.
        visible_ids = self._visible_ids(parsed, options)
        starts_text = self.has_encoder or (bool(conversation) and not options.echo)
        markup = chat.markup if chat else None
        grammar = shared.constraints.grammar(markup, sampling.eos_ids, visible_ids, starts_text=starts_text)
        banned = sampling.suppress_tokens.union(self._token_ids(chat.banned if chat else ()))
        return Request(
            tokens=tokens,
            source=source,
            adapter=self.adapter,
            caller=shared.caller,
            sampling=replace(sampling, grammar=grammar, suppress_tokens=banned),
            reasoning=self._reasoning_budget(chat, sampling) if chat else None,
            new_parser=parsed.new_parser if parsed else None,
            check=shared.constraints.check,
            visible_ids=visible_ids,
            choices=options.choices,
            ignored=chat.ignored if chat else (),
            place_of=self._places(chat, tokens) if chat and _log.isEnabledFor(logging.DEBUG) else None,
            logprobs=options.logprobs,
            echo=self._pieces(tokens, text, add_special_tokens=not conversation) if options.echo else None,
            starts_text=starts_text,
        )

    @user_errors()
    def with_target(self, target: str, logprobs: int) -> Callable[[str], Request]:
        """The function that makes each source's request to score what an encoder-decoder would have to write."""
        tokens = self.model.checked_ids(
            self._encode(target, "target", limit=self.model.max_length) or self._beginning()
        )
        echo = [b"", *self._pieces(tokens, target)]
        tokens = [self._decoder_start(GenerationOptions()), *tokens]

        @user_errors()
        def build(source: str) -> Request:
            ids = self._source(self._encode(source, "source"), truncate=False)
            self._room(len(tokens), len(ids), 1, 0)
            return Request(
                tokens=tokens,
                source=ids,
                adapter=self.adapter,
                sampling=Sampling(max_new_tokens=0),
                logprobs=logprobs,
                echo=echo,
            )

        return build

    @user_errors()
    def count_tokens(self, conversation: Sequence[Any], options: GenerationOptions) -> int:
        """Of its prompt, even if that is past the context."""
        chat = self._render(conversation, options, _toolset(options))
        text = chat.text
        if len(text.encode(errors="replace")) > readable_bytes(self._input_limit):
            raise _far_too_long("conversation", len(text), self._input_limit)
        return len(chat.ids())

    def echoed(self, text: str) -> Iterator[tuple[int, bytes]]:
        """A text's tokens, of any number, each with its part of the text."""
        with user_errors():
            check_text(text)
            if len(text) <= PART_CHARACTERS:
                tokens = self.model.checked_ids(self.tokenizer.encode(text) or self._beginning())
                yield from zip(tokens, self._pieces(tokens, text), strict=True)
                return
            before, after = (self.model.checked_ids(ids) for ids in self.tokenizer.frame)
            yield from ((token, b"") for token in before)
            start = 0
            for part in tokenized_parts(self.tokenizer, text):
                pieces = self._pieces_within(text, start, part.ids, part.ends)
                yield from zip(self.model.checked_ids(part.ids), pieces, strict=True)
                start = part.ends[-1]
            yield from ((token, b"") for token in after)

    @property
    def _input_limit(self) -> int:
        return self.model.max_source_length or self.model.max_length

    def _encode(self, text: str, what: str, *, limit: int | None = None, add_special_tokens: bool = True) -> list[int]:
        limit = limit or self._input_limit
        if self.tokenizer.is_far_past(text, limit):
            raise _far_too_long(what, len(text), limit)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _chat_ids(self, chat: "ChatPrompt", *, truncate: bool) -> list[int]:
        """A template writes its own special tokens."""
        text, limit = chat.text, self._input_limit
        if truncate:
            kept = self.tokenizer.kept(chat.marked, readable_bytes(limit))
            return self.tokenizer.kept(chat.control_tokens.encode(kept), limit)
        if self.tokenizer.is_far_past(text, limit):
            raise _far_too_long("prompt", len(text), limit)
        return chat.ids()

    def _render(self, conversation: Sequence[Any], options: GenerationOptions, toolset: Toolset) -> "ChatPrompt":
        source = self.model.template_with(self.adapter, tools=bool(toolset.shown))
        if source is None:
            raise PipelinesError(f"{self.model.bundle.name} has no chat template, so it takes plain prompts only")
        from dataprocessing.chat import PromptTooLongError

        chat_format = self._chat_format(source)
        messages = chat_format.read(conversation)
        size = sum(len(message["content"]) for message in messages)
        if size > readable_bytes(self._input_limit) and not self.has_encoder:
            raise _far_too_long("conversation", size, self._input_limit)
        try:
            return chat_format.prompt(messages, options, toolset)
        except PromptTooLongError as error:
            raise ContextLengthError(f"{error}; shorten it", self._input_limit) from error

    def _new_chat_format(self, source: str) -> "ChatFormat":
        from pipelines.prompts.chat import ChatFormat

        return ChatFormat(self.model, source, _LONGEST_PROMPT)

    def _reasoning_budget(self, chat: "ChatPrompt", sampling: Sampling) -> ReasoningBudget | None:
        if chat.reasoning_budget is None or chat.reasoning_budget >= sampling.max_new_tokens or sampling.num_beams > 1:
            return None
        from pipelines.prompts.reasoning import budget_for

        return budget_for(chat.reasoning_budget, chat.markup, self.tokenizer)

    def _places(self, chat: "ChatPrompt", tokens: list[int]) -> Callable[[int], str]:
        from pipelines.prompts.places import Places

        return Places(self.tokenizer, tokens, chat.messages)

    def _turn_ends(self, chat: "ChatPrompt") -> list[int]:
        """A fine-tune's configs often keep the base model's EOS, while its template ends turns with the tokenizer's."""
        after_calls = chat.markup.calls.endings if chat.markup.calls else ()
        trained = self.adapter.eos_token if self.adapter else ""
        return self._token_ids([self.tokenizer.special_tokens.get("eos_token", ""), trained, *after_calls])

    def _token_ids(self, tokens: Sequence[str]) -> list[int]:
        """Of those that the tokenizer has."""
        return [found for found in map(self.tokenizer.token_id, filter(None, tokens)) if found is not None]

    def _visible_ids(self, chat: "ChatPrompt | None", options: GenerationOptions) -> frozenset[int]:
        markers = chat.markers if chat else ()
        if markers is None or not options.skip_special_tokens:
            return self.tokenizer.special_ids
        return frozenset(self._token_ids(markers))

    def _conversation(self, prompt: Any, options: GenerationOptions) -> list[Mapping[str, str]]:
        """Empty if the prompt takes no template."""
        if not isinstance(prompt, str) and not is_list(prompt):
            raise PipelinesError(f"a prompt is text, token ids or a list of messages, not {type(prompt).__name__}")
        plain = options.raw or options.suffix is not None
        turns: list[Mapping[str, str]]
        if isinstance(prompt, str):
            turns = [{"role": "user", "content": prompt}] if self.has_template and not plain else []
        else:
            turns = list(prompt) if len(prompt) and isinstance(prompt[0], Mapping) else []
            if turns and plain:
                raise OptionError("raw" if options.raw else "suffix", "does not go with a list of messages")
        for name in _NEEDING_A_TEMPLATE:
            if not turns and getattr(options, name) != getattr(GenerationOptions, name):
                raise OptionError(name, "needs the chat template, which this model lacks or this prompt skips")
        if options.echo and options.tools:
            raise OptionError("echo", "does not go with tools")
        return turns if options.system is None else [{"role": "system", "content": options.system}, *turns]

    def _beginning(self) -> list[int]:
        token = self.tokenizer.special_tokens.get("bos_token")
        bos = self.tokenizer.token_id(token) if token else self.defaults.config.get("bos_token_id")
        if bos is None:
            raise PipelinesError("the prompt is empty, and this model has no beginning-of-sequence token")
        return [bos]

    def _decoder_start(self, options: GenerationOptions) -> int:
        start = self.defaults.pick(options, "decoder_start_token_id", self.defaults.config.get("bos_token_id"))
        if start is None:
            raise OptionError("decoder_start_token_id", "is not in the model's config, so it must be given")
        return self.model.checked_ids([start])[0]

    def _source(self, ids: list[int], truncate: bool) -> list[int]:
        limit = self.model.max_source_length
        if not ids:
            raise PipelinesError("the prompt is empty")
        if len(ids) > limit and not truncate:
            raise ContextLengthError(
                f"the input has {len(ids)} tokens, but the encoder takes {limit}; shorten it or ask to truncate", limit
            )
        return self.model.checked_ids(ids[:limit])

    def _sampling(self, shared: _Shared, prompt: int, source: int, endings: list[int]) -> Sampling:
        options, model = shared.options, self.model
        sampling = self.defaults.sampling(options, prompt)
        if sampling.num_beams > model.max_batch_size:
            raise OptionError("num_beams", f"is {sampling.num_beams}, above the batch size of {model.max_batch_size}")
        wanted = options.max_new_tokens
        if wanted and shared.shrinks:
            room = self._room(prompt, source, sampling.num_beams, None)
            wanted = max(min(wanted, room), options.min_new_tokens or 0)
        count = self._room(prompt, source, sampling.num_beams, wanted)
        if options.max_new_tokens is None:
            least = self._room(prompt, source, sampling.num_beams, options.min_new_tokens or 0)
            count = min(count, max(self.defaults.max_new_tokens(prompt) or count, least))
        forced = [token for token in (sampling.forced_bos, sampling.forced_eos) if token is not None]
        model.checked_ids(forced)
        eos_ids = frozenset(token for token in (*sampling.eos_ids, *endings) if 0 <= token < model.config.vocab_size)
        return replace(sampling, max_new_tokens=count, eos_ids=eos_ids, logit_bias=shared.logit_bias)

    def _room(self, prompt: int, source: int, beams: int, wanted: int | None) -> int:
        """How many tokens may be generated: those wanted, or all that fit."""
        slots = min((group.pool.size for group in self.model.cache.slot_groups.values()), default=beams)
        if beams > slots:
            raise OptionError("num_beams", f"is {beams}, but memory holds the recurrent state of {slots} sequences")
        in_pool = self.model.cache.longest(beams, source)
        limit = min(self.model.max_length, in_pool)
        needed = 1 if wanted is None else wanted
        if prompt + needed <= limit:
            return limit - prompt if wanted is None else wanted
        asked = f"the prompt has {prompt} tokens and asks for {needed} more, {prompt + needed} in all"
        if prompt + needed > self.model.max_length:
            context = self.model.max_length
            raise ContextLengthError(f"{asked}, but the context holds {context}; shorten one of them", context)
        share = " for each beam" if beams > 1 else ""
        if source:
            share += f" beside a source of {source}"
        raise ContextLengthError(f"{asked}, but the KV cache holds {in_pool}{share}; raise --kv-cache-tokens", in_pool)

    def _pieces(self, tokens: list[int], text: str | None, *, add_special_tokens: bool = True) -> list[bytes]:
        """Each token's part of the prompt, so that an echo is the prompt as it was given."""
        pieces = [self.tokenizer.piece(token, i == 0) for i, token in enumerate(tokens)]
        if text is None or b"".join(pieces) == text.encode():
            return pieces
        encoding = self.tokenizer.encoding(text, add_special_tokens=add_special_tokens)
        typed = [i for i, part in enumerate(encoding.sequence_ids) if part is not None]
        offsets = encoding.offsets
        ends = [*(offsets[i][1] for i in typed[:-1]), len(text)][: len(typed)]
        own = dict(zip(typed, self._pieces_within(text, 0, [tokens[i] for i in typed], ends), strict=True))
        return [own.get(i, b"") for i in range(len(tokens))]

    def _pieces_within(self, text: str, start: int, tokens: list[int], ends: list[int]) -> list[bytes]:
        """If the tokenizer has changed the text, they go by where its tokens end."""
        pieces = [self.tokenizer.piece(token, i == start == 0) for i, token in enumerate(tokens)]
        if not tokens or b"".join(pieces) == text[start : ends[-1]].encode():
            return pieces
        return [text[a:b].encode() for a, b in itertools.pairwise(itertools.accumulate([start, *ends], max))]


def _toolset(options: GenerationOptions) -> Toolset:
    return read_toolset(options.tools or (), options.tool_choice, parallel=options.parallel_tool_calls)


def _far_too_long(what: str, characters: int, limit: int) -> ContextLengthError:
    return ContextLengthError(
        f"the {what} has {characters} characters, far too many for {limit} tokens; shorten it", limit
    )
