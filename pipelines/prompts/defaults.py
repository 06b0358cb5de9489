"""Settles a request's sampling from the user's options, a server's defaults and the model's generation config."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from pipelines.engine.sampling import Sampling
from pipelines.errors import OptionError, PipelinesError
from pipelines.options import GenerationOptions

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
IN_CHECKPOINT = [name for name, option in GenerationOptions.declared() if option.in_checkpoint]
_SAME_NAME = [field.name for field in dataclasses.fields(Sampling) if field.name in dict(GenerationOptions.declared())]


class GenerationDefaults:
    """A model's generation config."""

    def __init__(self, config: Mapping[str, Any], name: str, vocab_size: int) -> None:
        self.config = config
        self.of_server: Mapping[str, Any] = {}
        self.for_unset: dict[str, Any] = {}  # What `settle` gives the options that a request leaves unset
        self.samples = bool(config.get("do_sample"))
        ends = config.get("eos_token_id", [])
        self.eos_ids = frozenset(ends if isinstance(ends, list) else [ends])
        followed = [key for key in IN_CHECKPOINT if self.samples or key not in _SAMPLING]
        known = {key: config[key] for key in followed if key in config}
        try:
            self.options = GenerationOptions(**known)
            self._stops = GenerationOptions(stop=config.get("stop_strings", ())).stops
            self._bans = _read_bans(config, self.eos_ids, vocab_size)
        except (OptionError, msgspec.ValidationError) as error:
            raise PipelinesError(f"the generation config of {name} is not valid: {error}") from error

    def on_server(self, options: Mapping[str, Any], has_encoder: bool) -> "GenerationDefaults":
        """With a server's own defaults. Those that a config can have take the place of the config's."""
        given = {name: value for name, value in options.items() if name in IN_CHECKPOINT}
        other = copy.copy(self)
        other.samples = self.samples or not given.keys().isdisjoint(_SAMPLING)
        if given.get("num_beams", 1) > 1:
            other.samples, given = False, given | {"temperature": None}
        other.options = dataclasses.replace(self.options, **given)
        other.of_server = options
        other.for_unset = {name: value for name, value in options.items() if name not in IN_CHECKPOINT}
        if not (other.samples or has_encoder):
            other.for_unset["temperature"] = 1.0  # OpenAI's default, where the model has no say
        return other

    def settle(self, given: Mapping[str, Any]) -> GenerationOptions:
        """A request's options, with the server's defaults that go with them."""
        defaults = dict(self.for_unset)
        if given.get("raw") or "enable_thinking" in (given.get("chat_template_kwargs") or {}):
            defaults.pop("reasoning_effort", None)
        has_beams = (given.get("num_beams") or self.options.num_beams or 1) > 1
        if given.get("raw") or has_beams:
            defaults.pop("reasoning_budget", None)
        if "ignore_eos" in defaults and GenerationOptions.from_keywords(given).constraint:
            del defaults["ignore_eos"]
        if has_beams:
            defaults.pop("temperature", None)
        return GenerationOptions.from_keywords(
            defaults | {name: value for name, value in given.items() if value is not None}
        )

    def pick(self, options: GenerationOptions, name: str, fallback: Any = None) -> Any:
        """The user's value, or else the config's."""
        for value in (getattr(options, name), getattr(self.options, name)):
            if value is not None:
                return value
        return fallback

    def max_new_tokens(self, prompt_length: int) -> int | None:
        """The config's `max_length` counts the prompt; one that the prompt already reaches is no limit."""
        if self.options.max_new_tokens is not None:
            return self.options.max_new_tokens
        left = self.config.get("max_length", 0) - prompt_length
        return left if left > 0 else None

    def sampling(self, options: GenerationOptions, prompt_length: int) -> Sampling:
        """All but the bias and the grammar, which prompts share, and the length, which depends on the room."""
        # A filter means nothing to greedy decoding, so naming one asks for sampling.
        filtered = any(getattr(options, name) is not None for name in _SAMPLING[1:])
        temperature = self.pick(options, "temperature", float(self.samples or filtered))
        constrained = options.constraint
        if (options.num_beams or 1) > 1:
            if options.temperature or (filtered and options.temperature is None):
                raise OptionError("num_beams", "does not go with sampling: beam search is deterministic")
            if constrained:
                raise OptionError("num_beams", f"does not go with {constrained}")
            if options.reasoning_budget is not None:
                raise OptionError("num_beams", "does not go with a reasoning budget")
        usual_beams = (
            None if temperature or constrained or options.reasoning_budget is not None else self.options.num_beams
        )
        beams = options.num_beams or usual_beams or 1
        for name in ("length_penalty", "early_stopping"):
            if beams == 1 and getattr(options, name) is not None:
                raise OptionError(name, "applies only to beam search; set the number of beams above 1")
        bos, eos = (self.pick(options, f"forced_{end}_token_id", -1) for end in ("bos", "eos"))
        given = {name: value for name in _SAME_NAME if (value := self.pick(options, name)) is not None}
        # As in transformers, the config's BOS is forced only where the decoder starts from one token.
        forces_bos = bos >= 0 and (prompt_length == 1 or options.forced_bos_token_id is not None)
        settled = {
            "max_new_tokens": 0,
            "min_new_tokens": self.pick(options, "min_new_tokens", self.config.get("min_length", 0) - prompt_length),
            "eos_ids": self.eos_ids,
            "stops": options.stops + (() if constrained or beams > 1 else self._stops),
            "renormalizes": bool(self.config.get("renormalize_logits")),
            **self._bans,
            "temperature": 0.0 if beams > 1 else temperature,
            "seed": None if options.seed is None else str(options.seed),
            "logit_bias": None,
            "forced_bos": bos if forces_bos else None,
            "forced_eos": eos if eos >= 0 else None,
            "num_beams": beams,
        }
        sampling = Sampling(**given | settled)
        return _for_grammar(sampling, options) if constrained else sampling


class _Bans(msgspec.Struct):
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[list[int]] = []


def _read_bans(config: Mapping[str, Any], eos_ids: frozenset[int], vocab_size: int) -> dict[str, Any]:
    """As fields of `Sampling`. As in transformers, an end-of-sequence token alone is no bad word."""
    bans = msgspec.convert(config, _Bans)
    words = [word for word in bans.bad_words_ids if word and 0 <= word[-1] < vocab_size]
    single = {word[0] for word in words if len(word) == 1} - eos_ids
    return {
        "suppress_tokens": frozenset(token for token in {*bans.suppress_tokens, *single} if 0 <= token < vocab_size),
        "begin_suppress_tokens": frozenset(token for token in bans.begin_suppress_tokens if 0 <= token < vocab_size),
        "bad_words": tuple(word for word in words if len(word) > 1),
    }


def _for_grammar(sampling: Sampling, options: GenerationOptions) -> Sampling:
    """A grammar decides where the text ends, and may need what these settings would ban."""
    for name in ("ignore_eos", "min_new_tokens", "no_repeat_ngram_size", "forced_bos_token_id", "forced_eos_token_id"):
        if getattr(options, name) is not getattr(GenerationOptions, name):
            raise OptionError(name, f"does not go with {options.constraint}")
    return dataclasses.replace(sampling, min_new_tokens=0, no_repeat_ngram_size=0, forced_bos=None, forced_eos=None)
