"""Reads the files in which sentence-transformers says how token states become one vector."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from tokenizers import normalizers

from architectures.errors import CheckpointError
from architectures.weights.stored import Stored, read_safetensors
from pipelines.checkpoints.contents import Embedding, Step
from pipelines.checkpoints.description import read_json
from pipelines.checkpoints.vocabulary import Vocabulary

# Each pooling mode under its current name, with its older flag and our own name.
_MODES = {
    "cls": ("pooling_mode_cls_token", "cls"),
    "max": ("pooling_mode_max_tokens", "max"),
    "mean": ("pooling_mode_mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt"),
    "weightedmean": ("pooling_mode_weightedmean_tokens", "weighted_mean"),
    "lasttoken": ("pooling_mode_lasttoken", "last"),
}
_ACTIVATIONS = ("identity", "tanh", "relu", "sigmoid")
_VECTOR = "sentence_embedding"
_MODULES = "Transformer (in the top folder), then Pooling, then any of Dense, Normalize and Dropout"
# The Transformer module's settings, with nested keys joined by dots.
_LIMITS = (
    "processing_kwargs.common.max_length",
    "processing_kwargs.text.max_length",
    "processor_kwargs.model_max_length",
    "tokenizer_args.model_max_length",
    "max_seq_length",
)
_USUAL_VALUES = {
    "transformer_task": ("feature-extraction", "sequence-classification", "text-generation"),
    "module_output_name": ("token_embeddings", "scores", "causal_logits"),
    "modality_config.text.method": ("forward",),
    "modality_config.text.method_output_name": ("last_hidden_state", "logits"),
    "modality_config.message.method": ("forward",),
    "modality_config.message.method_output_name": ("last_hidden_state", "logits"),
    "modality_config.message.format": ("flat", "structured"),
    "processing_kwargs.chat_template.add_generation_prompt": (True, False),
    "processing_kwargs.text.truncation": (True, "longest_first"),
}
_WITHOUT_EFFECT = (
    "unpad_inputs",
    "padding",
    "trust_remote_code",
    "attn_implementation",
    "dtype",
    "torch_dtype",
    "use_fast",
    "padding_side",
    "add_pooling_layer",
)
_ROLE_LIMITS = ("query_length", "document_length")


@dataclass(frozen=True)
class SentenceModel:
    embedding: Embedding
    tensors: dict[str, Stored]
    """Those of its dense layers."""
    vocabulary: Vocabulary
    pools: bool = False
    """If so, a classification head in the checkpoint is no part of it."""


def _settings(folder: Path, pattern: str) -> dict[str, Any]:
    return next(map(read_json, sorted(folder.glob(pattern))), {})


def read_sentence_files(folder: Path, vocabulary: Vocabulary, *, causal: bool, has_head: bool = False) -> SentenceModel:
    """Every setting that changes a result is followed, or refused by name. `has_head` is for an output head."""
    usual_pooling = ["last" if causal else "cls"]
    if not (folder / "modules.json").is_file():
        embedding = Embedding(
            pooling=usual_pooling,
            score_activation=_score_activation(folder, {}, []),
            messages="flat" if causal and re.search("[\"']document[\"']", vocabulary.chat_template or "") else None,
        )
        return SentenceModel(embedding, {}, vocabulary)
    settings = _settings(folder, "config_sentence_transformers.json")
    kind = settings.get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise CheckpointError(f"a {kind} is not supported; a SentenceTransformer or a CrossEncoder is")
    modules = read_json(folder / "modules.json", list)
    score_tokens = _score_tokens(folder, modules.pop()) if has_head and _ends_in_logits(modules) else []
    pooling, steps, tensors = _read_modules(folder, modules, "scores" if kind == "CrossEncoder" else _VECTOR)
    transformer = _flattened(_settings(folder, "sentence_*_config.json"))
    scores = kind == "CrossEncoder" and pooling is not None
    widths = [step.outputs for step in steps if step.kind == "dense"]
    if scores and widths[-1:] != [1]:
        raise CheckpointError("a CrossEncoder that pools must end in a Dense module with one output")
    dimensions = settings.get("truncate_dim")
    if dimensions is not None and (type(dimensions) is not int or dimensions < 1):
        raise CheckpointError(f"truncate_dim is {dimensions!r}; it must be a positive whole number")
    embedding = Embedding(
        pooling=usual_pooling if pooling is None else _modes(pooling),
        steps=steps,
        pool_prompt=(pooling or {}).get("include_prompt", True),
        prompts={name: text or "" for name, text in (settings.get("prompts") or {}).items()},
        default_prompt=settings.get("default_prompt_name"),
        dimensions=dimensions,
        scores=scores or bool(score_tokens),
        score_activation=_score_activation(folder, settings, steps),
        score_tokens=score_tokens,
        messages=_message_format(transformer, vocabulary),
        opens_reply=bool(transformer.get("processing_kwargs.chat_template.add_generation_prompt")),
    )
    return SentenceModel(embedding, tensors, _adjusted(transformer, vocabulary), pools=pooling is not None)


def _ends_in_logits(modules: list[dict[str, Any]]) -> bool:
    return len(modules) == 2 and str(modules[1].get("type")).endswith(".LogitScore")


def _score_tokens(folder: Path, module: dict[str, Any]) -> list[int]:
    config = read_json(folder / module.get("path", "") / "config.json")
    tokens = [config.get("true_token_id"), config.get("false_token_id")]
    if tokens[1] is None:
        tokens.pop()
    if not all(type(token) is int and token >= 0 for token in tokens):
        raise CheckpointError(f"the LogitScore module names {tokens}, which are not token ids")
    return cast(list[int], tokens)


def _message_format(transformer: dict[str, Any], vocabulary: Vocabulary) -> Any:
    if "modality_config.message.method" not in transformer:
        return None
    if vocabulary.chat_template is None:
        raise CheckpointError("sentence-transformers is set to make each text a message, but there is no chat template")
    return transformer.get("modality_config.message.format", "flat")


def _read_modules(
    folder: Path, modules: list[dict[str, Any]], result: str
) -> tuple[dict[str, Any] | None, list[Step], dict[str, Stored]]:
    """The pooling's settings, the steps after it, and their tensors. `result` names what the last one must give."""
    pooling = None
    steps: list[Step] = []
    tensors: dict[str, Stored] = {}
    current = _VECTOR
    for module in modules:
        name, path = str(module.get("type")), folder / module.get("path", "")
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        if kind == "Dropout" or (kind == "Transformer" and path == folder):
            continue
        if kind == "Pooling" and pooling is None:
            pooling = read_json(path / "config.json")
            continue
        if kind not in ("Dense", "Normalize") or pooling is None:
            raise CheckpointError(f"the sentence-transformers module {name} is not supported here; use {_MODULES}")
        config = _settings(path, "config.json")
        if (taken := config.get("module_input_name", _VECTOR)) != current:
            raise CheckpointError(f"a {kind} module whose module_input_name is {taken!r} is not supported")
        current = config.get("module_output_name") or taken
        if kind == "Dense":
            tensors |= {f"step.{len(steps)}.{key}": tensor for key, tensor in _dense_tensors(path).items()}
        steps.append(_dense(config) if kind == "Dense" else Step(kind="normalize"))
    if steps and current != result:
        raise CheckpointError(f"the last module's module_output_name is {current!r}; only {result!r} is supported")
    return pooling, steps, tensors


def _modes(pooling: dict[str, Any]) -> list[str]:
    named = pooling.get("pooling_mode") or [mode for mode, (flag, _) in _MODES.items() if pooling.get(flag)] or "mean"
    modes = [named] if isinstance(named, str) else named
    for mode in modes:
        if mode not in _MODES:
            raise CheckpointError(f"pooling mode {mode!r} is not supported; these are: {', '.join(_MODES)}")
    return [_MODES[mode][1] for mode in modes]


def _activation(class_name: str, owner: str) -> str:
    activation = class_name.rpartition(".")[2].lower()
    if activation not in _ACTIVATIONS:
        raise CheckpointError(f"{owner} is {class_name}, which is not one of {', '.join(_ACTIVATIONS)}")
    return activation


def _dense(config: dict[str, Any]) -> Step:
    activation = _activation(config.get("activation_function", "Tanh") or "Identity", "a Dense module's activation")
    if config.get("use_residual"):
        raise CheckpointError("a Dense module with use_residual is not supported")
    inputs, outputs = config["in_features"], config["out_features"]
    return Step(kind="dense", inputs=inputs, outputs=outputs, bias=config.get("bias", True), activation=activation)


def _dense_tensors(path: Path) -> dict[str, Stored]:
    if not (path / "model.safetensors").is_file():
        raise CheckpointError(
            f"the module {path.name} has no model.safetensors; load the model with sentence-transformers, "
            "and save() writes one"
        )
    return read_safetensors([path / "model.safetensors"])


def _score_activation(folder: Path, settings: dict[str, Any], steps: list[Step]) -> str:
    """Clients expect a relevance from 0 to 1, so a bare logit goes through a sigmoid whatever the model asks."""
    config = read_json(folder / "config.json")
    named = (
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    activation = _activation(named or "Sigmoid", "the cross-encoder's activation_fn")
    is_logit = not steps or steps[-1].activation == "identity"
    return "sigmoid" if activation == "identity" and is_logit else activation


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat


def _adjusted(transformer: dict[str, Any], vocabulary: Vocabulary) -> Vocabulary:
    """Applies what the Transformer module's settings add to the tokenizer's own."""
    settings = dict(transformer)
    limits = [settings.pop(key) for key in _LIMITS if key in settings]
    if settings.pop("do_lower_case", False):
        rest = [vocabulary.tokenizer.normalizer] if vocabulary.tokenizer.normalizer else []
        vocabulary.tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
    notices = [
        f"sets {key} = {settings.pop(key)}, which is not applied; --max-length sets one limit for all texts"
        for key in _ROLE_LIMITS
        if key in settings
    ]
    for key, value in settings.items():
        if value not in _USUAL_VALUES.get(key, ()) and key.rpartition(".")[2] not in _WITHOUT_EFFECT:
            raise CheckpointError(f"the sentence-transformers setting {key} = {value!r} is not supported")
    limit = next(iter(limits), vocabulary.token_limit)
    return replace(vocabulary, token_limit=limit, notices=(*vocabulary.notices, *notices))
