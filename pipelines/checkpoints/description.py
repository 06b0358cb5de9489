"""Reads what a checkpoint says about itself. transformers settles the spellings; nothing else imports it."""

import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from architectures.config import HubConfig, ModelConfig
from architectures.errors import CheckpointError
from architectures.registry import ARCHITECTURES, TEXT_HALVES, identify

_LEGACY_GENERATION_KEYS = """
    bos_token_id eos_token_id decoder_start_token_id forced_bos_token_id forced_eos_token_id max_length min_length
    do_sample temperature top_k top_p typical_p repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    num_beams num_beam_groups diversity_penalty length_penalty early_stopping bad_words_ids suppress_tokens
    begin_suppress_tokens renormalize_logits exponential_decay_length_penalty penalty_alpha
""".split()  # noqa: SIM905


def _unwrapped(found: dict[str, Any]) -> Any:
    """transformers writes an infinity as `{"__float__": "Infinity"}`."""
    return float(str(found["__float__"])) if found.keys() == {"__float__"} else found


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes(), object_hook=_unwrapped)
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise CheckpointError(f"{path} does not hold a JSON {'object' if kind is dict else 'array'}")
    return value


def import_transformers() -> ModuleType:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would regret the absence of torch.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    import transformers

    return transformers


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def read_config(folder: Path, name: str) -> tuple[str, ModelConfig]:
    """The family and its config."""
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{name} has no config.json; to run a GGUF file in it, name that with --weight-path")
    raw = read_json(folder / "config.json")
    family = identify(raw, pools=(folder / "modules.json").is_file())
    try:
        settled = import_transformers().CONFIG_MAPPING[raw["model_type"]].from_dict(raw).to_dict()
    except Exception as error:  # Its validators raise types of their own.
        raise CheckpointError(f"the config.json of {name} is not valid: {one_line(error)}") from error
    if raw["model_type"] in TEXT_HALVES:
        settled = settled["text_config"] | {"tie_word_embeddings": settled["tie_word_embeddings"]}
    return family, parse_config(family, settled, name)


def parse_config(family: str, hub: HubConfig, name: str) -> ModelConfig:
    try:
        config: ModelConfig = ARCHITECTURES[family].parse(hub)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise CheckpointError(f"the config of {name} lacks a value or has a wrong one: {error}") from error
    return config


def read_generation(folder: Path) -> dict[str, Any]:
    raw = read_json(folder / "config.json")
    if raw.get("model_type") in TEXT_HALVES:
        raw = (raw.get("text_config") or {}) | raw
    settings = {key: raw[key] for key in _LEGACY_GENERATION_KEYS if key in raw}
    if (folder / "generation_config.json").is_file():
        ids = {key: settings[key] for key in ("eos_token_id", "decoder_start_token_id") if key in settings}
        settings = ids | read_json(folder / "generation_config.json")
    return {key: value for key, value in settings.items() if value is not None}


def find_weight_files(folder: Path) -> list[Path]:
    """Where transformers would look for safetensors."""
    single, index = "model.safetensors", "model.safetensors.index.json"
    usual = index if (folder / index).is_file() and not (folder / single).is_file() else single
    name = str(read_json(folder / "config.json").get("transformers_weights") or usual)
    if Path(name).name != name:
        raise CheckpointError(f"transformers_weights is {name!r}, which is not the name of a file beside config.json")
    if not name.endswith(".json"):
        return [Path(name)]
    if not (folder / name).is_file():
        raise CheckpointError(f"the config names the index {name}, which is missing")
    return [Path(shard) for shard in sorted(set(read_json(folder / name).get("weight_map", {}).values()))]
