"""Hybrids of published shapes with random weights, which take as long to run as trained ones."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from benchmarks import GRANITE
from benchmarks.hub import checkpoint_folder

SHAPES: dict[str, dict[str, Any]] = {
    # After granite-4.0-h-350m
    "Mamba2": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "hidden_size": 768,
        "intermediate_size": 2048,
        "shared_intermediate_size": 2048,
        "num_hidden_layers": 32,
        "layer_types": ["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "nope",
    },
    # After Qwen3.5-0.8B, with a smaller vocabulary
    "DeltaNet": {
        "model_type": "qwen3_5_text",
        "vocab_size": 100352,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    # After Qwen3.5-4B, with its layer for guessing ahead
    "DeltaNet-4B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
        "mtp_num_hidden_layers": 1,
    },
}


def mtp_module(model: Any) -> Any:
    """The weights of Qwen3.5's layer for multi-token prediction, which transformers lacks. The tests use it too."""
    import torch

    width, attending = model.config.hidden_size, model.config.layer_types.index("full_attention")
    parts = {name: copy.deepcopy(model.model.norm) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    parts["layers"] = torch.nn.ModuleList([copy.deepcopy(model.model.layers[attending])])
    parts["fc"] = torch.nn.Linear(2 * width, width, bias=False, dtype=model.dtype)
    return torch.nn.ModuleDict(parts)


def write_checkpoint(name: str, folder: Path) -> Path:
    """With Granite's tokenizer."""
    import torch
    import transformers

    torch.manual_seed(0)
    settings = SHAPES[name] | {"tie_word_embeddings": True, "max_position_embeddings": 32768}
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if settings.get("mtp_num_hidden_layers"):
        model.mtp = mtp_module(model)
    model.save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(saved | settings))  # The converter needs the published spellings.
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(checkpoint_folder(GRANITE) / file, folder / file)
    return folder
