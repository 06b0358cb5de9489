"""The rule for fields that the server does not act on.

One that we know would change the result is refused, unless its value asks for nothing. Any other is ignored, named in a
header, and logged once.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from pipelines.options import CHAT_ROUTE, COMPLETIONS_ROUTE, GenerationOptions
from pipelines.serve import protocol_schemas, schemas
from pipelines.serve.responses import ApiError, printable_name

_MOST_LOGGED = 256
_CITING = ("citations", {"enabled": True})
_log = logging.getLogger("pipelines")


@dataclass(frozen=True)
class _Unsupported:
    remedy: str
    idle: tuple[Any, ...]
    """The values that ask for nothing."""


def _refuse(
    names: str, remedy: str = "leave it out", *, idle: tuple[Any, ...] = (False, "", [], {})
) -> dict[str, _Unsupported]:
    """By default a zero asks for nothing, since it equals False."""
    return dict.fromkeys(names.split(), _Unsupported(remedy, idle))


_ONLY_IN_PYTHON = [
    name
    for name, option in GenerationOptions.declared()
    if option.default is None and not (option.offered_by(COMPLETIONS_ROUTE) or option.offered_by(CHAT_ROUTE))
]
_ONLY_IN_CHAT = "use /v1/chat/completions"
_NOTHING_STORED = "this server stores nothing, so send the whole conversation"
_FLOATS = ("float", "float32", ["float"])
_TEXT_ONLY = "only text is supported"
# These are the fields of OpenAI, vLLM, llama.cpp, Ollama, OpenRouter, Cohere, Jina and Voyage, and our Python options.
_GENERATION = {
    **_refuse(" ".join(_ONLY_IN_PYTHON), idle=()),
    **_refuse("functions", "use tools"),
    **_refuse("function_call", "use tool_choice", idle=("none", "auto")),
    **_refuse("web_search_options", "this server runs no tools itself", idle=()),
    **_refuse("audio images", _TEXT_ONLY),
    **_refuse("modalities", _TEXT_ONLY, idle=([], ["text"])),
    **_refuse("reasoning thinking think enable_thinking", "use reasoning_effort", idle=({},)),
    **_refuse("verbosity", idle=("medium",)),
    **_refuse("chat_template", "start the server with --chat-template"),
    **_refuse("documents", "put them in chat_template_kwargs"),
    **_refuse("spaces_between_special_tokens", idle=(True,)),
    **_refuse("guided_grammar structured_outputs grammar ebnf", "use response_format, guided_regex or guided_choice"),
    **_refuse("json_schema format", "use response_format"),
    **_refuse("choice", "use guided_choice"),
    **_refuse("regex", "use guided_regex"),
    **_refuse("stop_token_ids stop_sequences include_stop_str_in_output", "use stop"),
    **_refuse("bad_words allowed_token_ids", "use logit_bias"),
    **_refuse("max_new_tokens n_predict num_predict max_output_tokens", "use max_tokens", idle=(-1,)),
    **_refuse("min_new_tokens", "use min_tokens"),
    **_refuse("random_seed", "use seed", idle=()),
    **_refuse("do_sample", "use temperature, where 0 is greedy", idle=()),
    **_refuse("use_beam_search", "use num_beams"),
    **_refuse("n_probs", "use logprobs"),
    **_refuse("prompt_logprobs", "use echo and logprobs on /v1/completions", idle=()),
    **_refuse("repeat_last_n", "the penalty always covers the whole text", idle=(-1,)),
    **_refuse("typical_p tfs_z", idle=(1,)),
    **_refuse("top_n_sigma", idle=(0, -1)),
    **_refuse("top_a mirostat dynatemp_range xtc_probability dry_multiplier samplers logits_processors"),
    **_refuse("options lora prompt_embeds truncate_prompt_tokens return_token_ids system"),
}
_POOLING = {
    **_refuse("input_type task instruction", "use prompt_name, or put the instruction before the text"),
    **_refuse("truncate_prompt_tokens max_tokens_per_query", "use truncate", idle=(-1,)),
    **_refuse("truncation", "use truncate", idle=()),
    **_refuse("truncation_side", idle=()),
    **_refuse("add_special_tokens", idle=(True,)),
}
_UNSUPPORTED: dict[type, dict[str, _Unsupported]] = {
    schemas.CompletionRequest: {
        **_GENERATION,
        **_refuse("max_completion_tokens", "use max_tokens", idle=()),
        **_refuse("top_logprobs", "use logprobs"),
        **_refuse("add_special_tokens", "send token ids", idle=(True,)),
        **_refuse("messages tools reasoning_effort chat_template_kwargs continue_final_message", _ONLY_IN_CHAT),
        **_refuse("tool_choice", _ONLY_IN_CHAT, idle=("none", "auto")),
        **_refuse("add_generation_prompt", _ONLY_IN_CHAT, idle=(True,)),
    },
    schemas.ChatRequest: {
        **_GENERATION,
        **_refuse("prompt echo suffix raw target truncate add_special_tokens", "use /v1/completions"),
        **_refuse("best_of", "ask for n choices with logprobs", idle=(1,)),
    },
    schemas.Message: {
        **_refuse("function_call", "use tool_calls"),
        **_refuse("audio images", _TEXT_ONLY),
        **_refuse("prefix partial", "use continue_final_message"),
    },
    schemas.ResponseFormat: _refuse("schema", "use the type json_schema, with the schema in json_schema.schema"),
    protocol_schemas.ResponsesRequest: {
        **_refuse("previous_response_id conversation prompt background", _NOTHING_STORED),
        **_refuse("truncation", "shorten the input instead", idle=("disabled",)),
        **_refuse("top_logprobs stop presence_penalty frequency_penalty logit_bias", _ONLY_IN_CHAT),
        **_refuse("max_tokens", "use max_output_tokens"),
    },
    protocol_schemas.TextSettings: _refuse("verbosity", idle=("medium",)),
    protocol_schemas.MessagesRequest: {
        **_refuse("container", _NOTHING_STORED),
        **_refuse("mcp_servers", "this server runs no tools itself"),
        **_refuse("output_format", "use output_config.format"),
        **_refuse("stop", "use stop_sequences"),
    },
    schemas.EmbeddingRequest: {
        **{name: rule for name, rule in _POOLING.items() if name not in ("input_type", "task")},
        **_refuse("output_dimension", "use dimensions"),
        **_refuse("output_dtype embedding_type encoding_type embed_dtype", "vectors are float32", idle=_FLOATS),
        **_refuse("normalize pooling", "the model's own settings apply", idle=()),
        **_refuse("late_chunking"),
    },
    protocol_schemas.CohereEmbedRequest: {
        **_refuse("images inputs", "send texts"),
        **_refuse("max_tokens", "use truncate"),
    },
    schemas.Document: _refuse("image", _TEXT_ONLY),
    schemas.RerankRequest: {
        **{name: rule for name, rule in _POOLING.items() if name != "instruction"},
        **_refuse("top_k", "use top_n"),
        **_refuse("rank_fields", "only a document's text is ranked", idle=([], ["text"])),
        **_refuse("max_chunks_per_doc", "a whole document counts, unless truncate is true", idle=()),
        **_refuse("raw_scores"),
    },
    schemas.ClassifyRequest: {
        **_POOLING,
        **_refuse("activation use_activation softmax", "scores have the model's own activation", idle=(True,)),
        **_refuse("raw_scores messages"),
    },
    schemas.TokenizeRequest: _refuse("messages with_pieces return_token_strs"),
}


class IgnoredLog:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log(self, ignored: list[str]) -> None:
        for name in map(printable_name, ignored[:_MOST_LOGGED]):
            if name not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(name)
                _log.warning("A request has the field %s, which is ignored.", name)


def ignored_fields(body: BaseModel, path: str = "") -> Iterator[str]:
    """One within another is named by its path, such as `messages.id`."""
    unsupported = _UNSUPPORTED.get(type(body), {})
    declared = type(body).model_fields
    for name, value in body:
        if value is None:
            continue
        if name in unsupported:
            if value not in unsupported[name].idle:
                raise ApiError(400, f"{path}{name} is not supported; {unsupported[name].remedy}", param=path + name)
        elif name not in declared or (name == "store" and value) or (name, value) == _CITING:
            yield path + name
        elif isinstance(value, BaseModel):
            yield from ignored_fields(value, f"{path}{name}.")
        elif name in ("messages", "content", "documents", "input", "system") and isinstance(value, list):
            for item in value:
                if isinstance(item, BaseModel):
                    yield from ignored_fields(item, f"{path}{name}.")
