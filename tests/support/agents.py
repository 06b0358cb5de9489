"""Tools, published chat templates, and models that say what a test wants."""

import numpy as np
from tokenizers import AddedToken

from pipelines.options import GenerationOptions
from tests.support.checkpoints import byte_tokenizer, copy_of, edit_json, save_tokenizer
from tests.support.packages import chat_template

QWEN3 = "Qwen-Qwen3-0.6B"
QWEN_XML = "Qwen3.5-4B"
GEMMA = "google-gemma-4-31B-it"
LLAMA = "meta-llama-Llama-3.1-8B-Instruct"
GPT_OSS = "openai-gpt-oss-120b"
LFM2, OLDER_LFM2 = "LFM2.5-8B-A1B", "LFM2-8B-A1B"
_MISTRAL_MARKERS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": _TAGS,
    QWEN3: _TAGS,
    "ibm-granite-granite-4.0": _TAGS,
    QWEN_XML: _TAGS,
    "Qwen3-Coder": _TAGS,
    GEMMA: ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"),
    LLAMA: ("<|python_tag|>", "<|eom_id|>"),
    "mistralai-Mistral-Nemo-Instruct-2407": _MISTRAL_MARKERS,
    "Mistral-Small-3.2-24B-Instruct-2506": _MISTRAL_MARKERS,
    "mistralai-Ministral-3-14B-Reasoning-2512": (*_MISTRAL_MARKERS, "[THINK]", "[/THINK]"),
}
"""Each with the markup that its model has as tokens."""
_LFM2_MARKERS = ("<|tool_call_start|>", "<|tool_call_end|>", "<think>", "</think>")
OTHER_TEMPLATES = {
    GPT_OSS: ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
    LFM2: _LFM2_MARKERS,
    OLDER_LFM2: _LFM2_MARKERS,
}
"""Those that do not write every call as their models do."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def tool(name, parameters, description="A tool."):
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TASK = "How warm is it in the city where Ada lives?"
TOOLS = [
    tool("get_city", record(person={"type": "string"}), "Get the city where a person lives."),
    tool("get_temperature", record(city={"type": "string"}), "Get the current temperature in a city."),
]
STEPS = [("get_city", {"person": "Ada"}), ("get_temperature", {"city": "Lisbon"})]
RESULTS = {"get_city": '{"city": "Lisbon"}', "get_temperature": '{"celsius": 23}'}


def with_template(source, target, name, *, as_tokens=True, **settings):
    """A copy of a tiny checkpoint with a published template."""
    copy_of(source, target, max_position_embeddings=8192)
    tokenizer = byte_tokenizer((TEMPLATES | OTHER_TEMPLATES).get(name, ()) if as_tokens else ())
    save_tokenizer(target, tokenizer, chat_template(name).read_text())
    edit_json(target / "tokenizer_config.json", **settings)
    return target


def saying(source, target, words):
    """A tiny Llama that says these words, each once, and then ends. Its layers add nothing to the embeddings."""
    tokenizer = byte_tokenizer(["<|unused|>", *words])
    tokenizer.add_tokens([AddedToken(word, special=False, normalized=False) for word in words])
    ids = [*map(tokenizer.token_to_id, words), tokenizer.token_to_id("<|im_end|>")]

    def rewire(weights):
        for name, tensor in weights.items():
            tensor.fill(float("norm" in name))
        inputs = weights["model.embed_tokens.weight"]
        outputs = weights["lm_head.weight"] = np.zeros_like(inputs)
        inputs[:, 0] = 1
        for place, token in enumerate(ids):
            outputs[token, place] = 10
            inputs[token] = np.eye(inputs.shape[1])[place + 1]

    copy_of(source, target, tensors=rewire, max_position_embeddings=8192)
    save_tokenizer(target, tokenizer, chat_template(QWEN3).read_text())
    return target


WEATHER = [tool("weather", record(city={"type": "string"})), tool("time", record() | {"additionalProperties": False})]


def named(name):
    return {"type": "function", "function": {"name": name}}


def called(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


HISTORY = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "abcDEF123", **named("weather")}]},
    {"role": "tool", "tool_call_id": "abcDEF123", "content": "Rain"},
]


def prompt_of(model, messages, **options):
    return model.detokenize(model._builder.with_options(GenerationOptions(**options))(messages).tokens)
