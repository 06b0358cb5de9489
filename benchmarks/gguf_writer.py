"""Writes a Llama or Qwen checkpoint that has SmolLM2's tokenizer as a GGUF file. The tests use it too."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors asks it for)
import numpy as np
from safetensors import safe_open


def write_gguf(folder: Path, path: Path, kind: str = "F32") -> None:
    """`kind` is the matrices' type: any that the gguf library can quantize to."""
    config = json.loads((folder / "config.json").read_text())
    family, layers = config["model_type"], config["num_hidden_layers"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    out = gguf.GGUFWriter(path, family)
    out.add_block_count(layers)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_key_length(head_dim)
    out.add_value_length(head_dim)
    out.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    out.add_rope_dimension_count(head_dim)
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(out, folder, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], layers)
    with safe_open(folder / "model.safetensors", "numpy") as file:
        for name in file.keys():  # noqa: SIM118
            tensor = np.asarray(file.get_tensor(name)).astype(np.float32)
            paired = heads if "q_proj" in name else kv_heads if "k_proj" in name else 0
            if paired and family == "llama":  # GGUF keeps the two rows of a rotary pair side by side.
                tensor = tensor.reshape(paired, 2, head_dim // 2, -1).swapaxes(1, 2).reshape(tensor.shape)
            stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
            theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
            out.add_tensor(str(theirs), gguf.quantize(tensor, stored), raw_dtype=stored)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _add_tokenizer(out: gguf.GGUFWriter, folder: Path, config: dict) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    out.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])
