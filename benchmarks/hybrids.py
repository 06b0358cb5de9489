"""Hybrids of published shapes with random weights, which take as long to run as trained ones."""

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
}


def write_checkpoint(name: str, folder: Path) -> Path:
    """With Granite's tokenizer."""
    import torch
    import transformers

    torch.manual_seed(0)
    settings = SHAPES[name] | {"tie_word_embeddings": True, "max_position_embeddings": 32768}
    config = transformers.AutoConfig.for_model(**settings)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(saved | settings))  # The converter needs the published spellings.
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(checkpoint_folder(GRANITE) / file, folder / file)
    return folder
