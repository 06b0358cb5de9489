"""Reads the files in which sentence-transformers says how token states become one vector."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from architectures.errors import CheckpointError
from architectures.weights.checkpoint import Stored, read_safetensors
from pipelines.bundle.description import Vocabulary, read_json
from pipelines.bundle.manifest import Embedding, Step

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


def _settings(folder: Path, pattern: str) -> dict[str, Any]:
    return next(map(read_json, sorted(folder.glob(pattern))), {})


def read_embedding(folder: Path) -> tuple[Embedding, dict[str, Stored]]:
    """The recipe, and the tensors of its dense layers."""
    if not (folder / "modules.json").is_file():
        return Embedding(), {}
    pooling: dict[str, Any] = {"pooling_mode": "cls"}
    steps: list[Step] = []
    tensors: dict[str, Stored] = {}
    for module in read_json(folder / "modules.json", list):
        name, path = str(module.get("type")), folder / module.get("path", "")
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        if kind == "Pooling":
            pooling = read_json(path / "config.json")
        elif kind == "Normalize":
            steps.append(Step(kind="normalize"))
        elif kind == "Dense":
            found = read_safetensors([path / "model.safetensors"])
            tensors |= {f"step.{len(steps)}.{key}": tensor for key, tensor in found.items()}
            steps.append(_dense(read_json(path / "config.json")))
        elif kind != "Transformer" or path != folder:
            raise CheckpointError(
                f"the sentence-transformers module {name} is not supported; these are: "
                "Transformer (in the top folder), Pooling, Dense, Normalize"
            )
    settings = _settings(folder, "config_sentence_transformers.json")
    embedding = Embedding(
        pooling=_modes(pooling),
        steps=steps,
        pool_prompt=pooling.get("include_prompt", True),
        prompts={name: text or "" for name, text in (settings.get("prompts") or {}).items()},
        default_prompt=settings.get("default_prompt_name"),
    )
    return embedding, tensors


def _modes(pooling: dict[str, Any]) -> list[str]:
    named = pooling.get("pooling_mode") or [mode for mode, (flag, _) in _MODES.items() if pooling.get(flag)] or "mean"
    modes = [named] if isinstance(named, str) else named
    for mode in modes:
        if mode not in _MODES:
            raise CheckpointError(f"pooling mode {mode!r} is not supported; these are: {', '.join(_MODES)}")
    return [_MODES[mode][1] for mode in modes]


def _dense(config: dict[str, Any]) -> Step:
    activation = (config.get("activation_function", "Tanh") or "Identity").rpartition(".")[2].lower()
    if activation not in _ACTIVATIONS:
        raise CheckpointError(f"a Dense module's activation {activation!r} is not one of {', '.join(_ACTIVATIONS)}")
    if config.get("use_residual") or config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise CheckpointError("a Dense module with a residual, or on token states, is not supported")
    inputs, outputs = config["in_features"], config["out_features"]
    return Step(kind="dense", inputs=inputs, outputs=outputs, bias=config.get("bias", True), activation=activation)


def adjust_vocabulary(folder: Path, vocabulary: Vocabulary) -> Vocabulary:
    """Applies the length limit and the lower-casing that these files may add to the tokenizer's own."""
    settings = _settings(folder, "sentence_*_config.json")
    if settings.get("do_lower_case"):
        rest = [vocabulary.tokenizer.normalizer] if vocabulary.tokenizer.normalizer else []
        vocabulary.tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
    return replace(vocabulary, token_limit=settings.get("max_seq_length") or vocabulary.token_limit)
