"""Reads a checkpoint's tokenizer, with the settings and the chat template that are saved beside it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import processors

from architectures.errors import CheckpointError
from pipelines.checkpoints.contents import Tokenizing
from pipelines.checkpoints.description import import_transformers, one_line, read_json

_NO_LIMIT = 10**9


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: tokenizers.Tokenizer
    special_tokens: dict[str, str]
    chat_template: str | None
    token_limit: int | None = None
    tokenizing: Tokenizing = field(default_factory=Tokenizing)
    notices: tuple[str, ...] = ()
    tool_template: str | None = None
    response_template: dict[str, Any] | None = None


def read_vocabulary(folder: Path, name: str, *, is_decoder: bool) -> Vocabulary:
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model")):
        raise CheckpointError(f"{name} has no tokenizer; it needs a tokenizer.json or a SentencePiece model")
    try:
        auto = import_transformers().AutoTokenizer
        loaded = auto.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        tokenizer = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise CheckpointError(f"the tokenizer of {name} cannot be read: {one_line(error)}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if is_decoder and loaded.bos_token and _asks_for_bos(folder):
        start_with(tokenizer, loaded.bos_token)

    template, tool_template = loaded.chat_template, None
    notices: tuple[str, ...] = ()
    if isinstance(template, dict):
        if "default" not in template:
            notices = (f"has the chat templates {', '.join(template)} but none named default, so none is applied",)
        tool_template = template.get("tool_use")
        template = template.get("default")
    return Vocabulary(
        tokenizer,
        {role: token for role, token in loaded.special_tokens_map.items() if isinstance(token, str)},
        template,
        int(loaded.model_max_length) if loaded.model_max_length < _NO_LIMIT else None,
        Tokenizing(
            truncation_side=loaded.truncation_side,
            split_special_tokens=bool(loaded.split_special_tokens),
            segment_ids="token_type_ids" in loaded.model_input_names,
        ),
        notices,
        tool_template,
        loaded.response_template if isinstance(loaded.response_template, dict) else None,
    )


def _asks_for_bos(folder: Path) -> bool:
    """transformers 5 drops this setting, though the model was trained with it and its GGUF file keeps it."""
    path = folder / "tokenizer_config.json"
    return path.is_file() and read_json(path).get("add_bos_token") is True


def start_with(tokenizer: tokenizers.Tokenizer, token: str) -> None:
    """Makes the tokenizer put this special token before a text, unless it adds special tokens already."""
    if tokenizer.num_special_tokens_to_add(False):
        return
    special: Any = {"id": "bos", "ids": [tokenizer.token_to_id(token)], "tokens": [token]}
    tokenizer.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[special])
