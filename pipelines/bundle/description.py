"""Reads what a checkpoint says about itself. transformers settles the spellings; nothing else imports it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import tokenizers

from architectures.config import HubConfig, ModelConfig
from architectures.errors import CheckpointError
from architectures.registry import ARCHITECTURES, identify

_NO_LIMIT = 10**9
_LEGACY_GENERATION_KEYS = """
    bos_token_id eos_token_id decoder_start_token_id forced_bos_token_id forced_eos_token_id max_length min_length
    do_sample temperature top_k top_p typical_p repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    num_beams num_beam_groups diversity_penalty length_penalty early_stopping bad_words_ids suppress_tokens
    begin_suppress_tokens num_return_sequences
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: tokenizers.Tokenizer
    special_tokens: dict[str, str]
    chat_template: str | None
    token_limit: int | None = None


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise CheckpointError(f"{path} does not hold a JSON {'object' if kind is dict else 'array'}")
    return value


def _transformers() -> ModuleType:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would regret the absence of torch.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    import transformers

    return transformers


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def read_config(folder: Path, name: str) -> tuple[str, ModelConfig]:
    """The family and its config."""
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{name} has no config.json; to run a GGUF file in it, name that with --weight-path")
    raw = read_json(folder / "config.json")
    family = identify(raw)
    try:
        settled = _transformers().CONFIG_MAPPING[raw["model_type"]].from_dict(raw).to_dict()
    except Exception as error:  # Its validators raise types of their own.
        raise CheckpointError(f"the config.json of {name} is not valid: {_one_line(error)}") from error
    return family, parse_config(family, settled, name)


def parse_config(family: str, hub: HubConfig, name: str) -> ModelConfig:
    try:
        config: ModelConfig = ARCHITECTURES[family].parse(hub)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise CheckpointError(f"the config of {name} lacks a value or has a wrong one: {error}") from error
    return config


def read_generation(folder: Path) -> dict[str, Any]:
    raw = read_json(folder / "config.json")
    settings = {key: raw[key] for key in _LEGACY_GENERATION_KEYS if key in raw}
    if (folder / "generation_config.json").is_file():
        ids = {key: settings[key] for key in ("eos_token_id", "decoder_start_token_id") if key in settings}
        settings = ids | read_json(folder / "generation_config.json")
    return {key: value for key, value in settings.items() if value is not None}


def read_vocabulary(folder: Path, name: str) -> Vocabulary:
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model")):
        raise CheckpointError(f"{name} has no tokenizer; it needs a tokenizer.json")
    try:
        loaded = _transformers().AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        tokenizer = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise CheckpointError(f"the tokenizer of {name} cannot be read: {_one_line(error)}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    template = loaded.chat_template
    return Vocabulary(
        tokenizer,
        {role: token for role, token in loaded.special_tokens_map.items() if isinstance(token, str)},
        template.get("default") if isinstance(template, dict) else template,
        int(loaded.model_max_length) if loaded.model_max_length < _NO_LIMIT else None,
    )
