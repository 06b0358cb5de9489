"""From a user's prompt and options to a request that the engine can trust. Safe on any thread."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dataprocessing.infill import infill_prompt
from kvcache.params import PAGE_SIZE, pages_for
from pipelines.engine.request import Request, Sampling
from pipelines.engine.settings import GenerationDefaults
from pipelines.errors import OptionError, PipelinesError, user_errors
from pipelines.models.decoder import DecoderModel, Seq2SeqModel
from pipelines.options import GenerationOptions

if TYPE_CHECKING:
    from dataprocessing.chat import ChatTemplate
    from pipelines.engine.grammar import GrammarCompiler

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]
"""Text, token ids or a conversation."""


class RequestBuilder:
    def __init__(self, model: DecoderModel) -> None:
        self.model = model
        self.tokenizer = model.tokenizer
        self.defaults = GenerationDefaults(model.bundle.contents.generation, model.bundle.name)
        self.has_template = model.bundle.contents.chat_template is not None
        self.has_encoder = isinstance(model, Seq2SeqModel)

    @user_errors()
    def build(self, prompt: Prompt, options: GenerationOptions) -> Request:
        conversation = self._conversation(prompt, options)
        text = self.render(conversation) if conversation else prompt if isinstance(prompt, str) else None
        ids: list[Any]
        endings: list[int] = []
        if options.suffix is not None:
            if text is None or options.echo:
                raise OptionError("suffix", "needs a prompt that is text, and no echo")
            ids, endings = infill_prompt(self.tokenizer, text, options.suffix)
        elif text is None:
            ids = list(prompt)
        else:  # A template writes its own special tokens.
            ids = self.tokenizer.encode(text, add_special_tokens=not conversation)

        source: list[int] = []
        if self.has_encoder:
            if options.echo:
                raise OptionError("echo", "has no meaning for an encoder-decoder; score a target instead")
            source, tokens = self._source(ids, text, options.truncate), [self._decoder_start(options)]
        else:
            for name in ("truncate", "decoder_start_token_id"):
                if getattr(options, name) is not getattr(GenerationOptions, name):
                    raise OptionError(name, "applies only to encoder-decoder models")
            tokens = ids or self._beginning()
        sampling = self._sampling(options, len(tokens), len(source), endings)
        tokens = self.model.checked_ids(tokens)
        echo = self._pieces(tokens, text, add_special_tokens=not conversation) if options.echo else None
        return Request(tokens=tokens, source=source, sampling=sampling, logprobs=options.logprobs, echo=echo)

    @user_errors()
    def target_request(self, source: str, target: str, logprobs: int) -> Request:
        """Scores what an encoder-decoder would have to write."""
        ids = self._source(self.tokenizer.encode(source), source, truncate=False)
        tokens, pieces = self.echoed(target)
        self._room(len(tokens) + 1, len(ids), 1, 0)
        return Request(
            tokens=[self._decoder_start(GenerationOptions()), *tokens],
            source=ids,
            sampling=Sampling(max_new_tokens=0),
            logprobs=logprobs,
            echo=[b"", *pieces],
        )

    @user_errors()
    def echoed(self, text: str) -> tuple[list[int], list[bytes]]:
        """A text's tokens, of any number, and each one's part of it."""
        tokens = self.model.checked_ids(self.tokenizer.encode(text) or self._beginning())
        return tokens, self._pieces(tokens, text)

    @user_errors()
    def render(self, conversation: Sequence[Mapping[str, str]]) -> str:
        return self._template.render(conversation)

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        from dataprocessing.chat import ChatTemplate

        source = self.model.bundle.contents.chat_template
        if source is None:
            raise PipelinesError(f"{self.model.bundle.name} has no chat template, so it takes plain prompts only")
        return ChatTemplate(source, self.tokenizer.special_tokens)

    @functools.cached_property
    def _grammars(self) -> "GrammarCompiler":
        from pipelines.engine.grammar import GrammarCompiler

        return GrammarCompiler(self.tokenizer, self.model.config.vocab_size, self.defaults.eos_ids)

    def _conversation(self, prompt: Any, options: GenerationOptions) -> list[Mapping[str, str]]:
        """Empty if the prompt takes no template."""
        if not hasattr(prompt, "__len__") or isinstance(prompt, bytes | Mapping):
            raise PipelinesError(f"a prompt is text, token ids or a list of messages, not {type(prompt).__name__}")
        plain = options.raw or options.suffix is not None
        turns: list[Mapping[str, str]]
        if isinstance(prompt, str):
            turns = [{"role": "user", "content": prompt}] if self.has_template and not plain else []
        else:
            turns = list(prompt) if len(prompt) and isinstance(prompt[0], Mapping) else []
            if turns and plain:
                raise OptionError("raw" if options.raw else "suffix", "does not go with a list of messages")
        if options.system is None:
            return turns
        if not turns:
            raise OptionError("system", "needs the chat template, which this model lacks or this prompt skips")
        return [{"role": "system", "content": options.system}, *turns]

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

    def _source(self, ids: list[int], text: str | None, truncate: bool) -> list[int]:
        limit = self.model.max_source_length
        if not ids:
            raise PipelinesError("the prompt is empty")
        if len(ids) > limit:
            if not truncate:
                raise PipelinesError(
                    f"the input has {len(ids)} tokens, but the encoder takes {limit}; shorten it or ask to truncate"
                )
            ids = ids[:limit] if text is None else self.tokenizer.encode_within(text, limit)[0].ids
        return self.model.checked_ids(ids)

    def _sampling(self, options: GenerationOptions, prompt: int, source: int, endings: list[int]) -> Sampling:
        sampling, model = self.defaults.sampling(options, prompt), self.model
        if sampling.num_beams > model.max_batch_size:
            raise OptionError("num_beams", f"is {sampling.num_beams}, above the batch size of {model.max_batch_size}")
        count = self._room(prompt, source, sampling.num_beams, options.max_new_tokens)
        if options.max_new_tokens is None:
            least = self._room(prompt, source, sampling.num_beams, options.min_new_tokens or 0)
            count = min(count, max(self.defaults.max_new_tokens(prompt) or count, least))
        forced = [token for token in (sampling.forced_bos, sampling.forced_eos) if token is not None]
        model.checked_ids([*sampling.logit_bias, *forced])
        return replace(
            sampling,
            max_new_tokens=count,
            eos_ids=frozenset(token for token in (*sampling.eos_ids, *endings) if 0 <= token < model.config.vocab_size),
            grammar=None if options.json_schema is None else self._grammars.compile(options.json_schema),
        )

    def _room(self, prompt: int, source: int, beams: int, wanted: int | None) -> int:
        """How many tokens may be generated: those wanted, or all that fit."""
        in_pool = max(self.model.cache.pool.size - pages_for(source), 0) // beams * PAGE_SIZE
        limit = min(self.model.max_length, in_pool)
        needed = 1 if wanted is None else wanted
        if prompt + needed <= limit:
            return limit - prompt if wanted is None else wanted
        asked = f"the prompt has {prompt} tokens and asks for {needed} more, {prompt + needed} in all"
        if prompt + needed > self.model.max_length:
            raise PipelinesError(f"{asked}, but the context holds {self.model.max_length}; shorten one of them")
        share = " for each beam" * (beams > 1) + f" beside a source of {source}" * (source > 0)
        raise PipelinesError(f"{asked}, but the KV cache holds {in_pool}{share}; raise --kv-cache-tokens")

    def _pieces(self, tokens: list[int], text: str | None, *, add_special_tokens: bool = True) -> list[bytes]:
        """Each token's part of the prompt, so that an echo is the prompt as it was given."""
        pieces = [self.tokenizer.piece(token, i == 0) for i, token in enumerate(tokens)]
        if text is None or b"".join(pieces) == text.encode():
            return pieces
        encoding = self.tokenizer.encoding(text, add_special_tokens=add_special_tokens)
        typed = [i for i, part in enumerate(encoding.sequence_ids) if part is not None]
        own = {i: self.tokenizer.piece(tokens[i], i == typed[0]) for i in typed}
        if b"".join(own.values()) != text.encode():  # The tokenizer changed the text, so go by its offsets.
            offsets, start = encoding.offsets, 0
            for i in typed:
                end = len(text) if i == typed[-1] else max(start, offsets[i][1])
                own[i], start = text[start:end].encode(), end
        return [own.get(i, b"") for i in range(len(tokens))]
