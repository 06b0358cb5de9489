"""Reads a GGUF file as if it were a checkpoint on the hub: the same config keys, names and row order."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from architectures.errors import CheckpointError
from architectures.weights.checkpoint import Stored
from architectures.weights.gguf_parts import open_parts

_FAMILIES = ("llama", "qwen2", "qwen3")
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
# The tensors' shapes say the same as these, or they only describe the training.
_WITHOUT_EFFECT = ("vocab_size", "attention.value_length", "rope.scaling.finetuned", "tensor_data_layout")
_BIASES = {"qkv_bias": "attn_q", "out_bias": "attn_output", "mlp_bias": "ffn_up"}


class GGUFFile:
    def __init__(self, path: Path) -> None:
        """`path` may be any part of a split file."""
        parts = open_parts(path)
        self.path, self._reader = parts[0].path, parts[0].reader
        self._tensors = {tensor.name: tensor for part in parts for tensor in part.reader.tensors}
        self._asked: set[str] = set()
        self.family = self.get("general.architecture")
        if self.get("general.type") == "adapter":
            raise CheckpointError(
                f"{path} is a LoRA adapter; adapters are not supported, so merge it with llama-export-lora"
            )
        if self.family not in _FAMILIES:
            raise CheckpointError(
                f"GGUF architecture {self.family!r} is not supported; these are: {', '.join(_FAMILIES)}"
            )
        if self._setting("expert_count", 0):
            raise CheckpointError(f"{path} holds a mixture of experts, which is not supported")

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        field = self._reader.get_field(key)
        return default if field is None else field.contents()

    def decimal(self, key: str) -> Any:
        """The shortest decimal of a stored float32, which is the number that the hub's files have."""
        value = self.get(key)
        return float(str(np.float32(value))) if isinstance(value, float) else value

    def unread(self) -> list[str]:
        """The settings of the model and of its sampling that are turned on, and that nothing has asked for."""
        inert = {f"{self.family}.{key}" for key in _WITHOUT_EFFECT}
        keys = [key for key in self._reader.fields if key.startswith((f"{self.family}.", "general.sampling."))]
        return [key for key in keys if key not in self._asked | inert and self._reader.fields[key].contents()]

    def _setting(self, key: str, default: Any = None) -> Any:
        value = self.get(f"{self.family}.{key}", default)
        if value is None:
            raise CheckpointError(f"{self.path} lacks the setting {self.family}.{key}")
        if isinstance(value, list):
            raise CheckpointError(f"{self.path} sets {self.family}.{key} for each layer, which is not supported")
        return value

    def config(self) -> dict[str, Any]:
        hidden, heads = self._setting("embedding_length"), self._setting("attention.head_count")
        head_dim = self._setting("attention.key_length", hidden // heads)
        if "token_embd.weight" not in self._tensors:
            raise CheckpointError(f"{self.path} has no tensor token_embd.weight")
        divisors = self._tensors.get("rope_freqs.weight")
        return {
            "model_type": self.family,
            "vocab_size": int(self._tensors["token_embd.weight"].shape[1]),
            "hidden_size": hidden,
            "intermediate_size": self._setting("feed_forward_length"),
            "num_hidden_layers": self._setting("block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": self._setting("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "rms_norm_eps": float(str(np.float32(self._setting("attention.layer_norm_rms_epsilon")))),
            "hidden_act": "silu",
            "max_position_embeddings": self._setting("context_length"),
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "is_causal": self._setting("attention.causal", True),
            "rope_divisors": [] if divisors is None else divisors.data.tolist(),
            "rope_parameters": self._rope(head_dim),
        }

    def biases(self) -> dict[str, bool]:
        """Fields of the config. A file has no setting for them: a bias that it holds is used."""
        return {field: f"blk.0.{module}.bias" in self._tensors for field, module in _BIASES.items()}

    def _rope(self, head_dim: int) -> dict[str, Any]:
        """As for llama.cpp, a factor without a type is linear."""
        factor = self._setting("rope.scaling.factor", self._setting("rope.scale_linear", 1.0)) or 1.0
        scaling = self._setting("rope.scaling.type", "none" if factor == 1 else "linear")
        context = self._setting("context_length")
        return {
            "rope_theta": self._setting("rope.freq_base", 10000.0),
            "rope_type": "default" if scaling == "none" else scaling,
            "factor": factor,
            "original_max_position_embeddings": self._setting("rope.scaling.original_context_length", context),
            "partial_rotary_factor": self._setting("rope.dimension_count", head_dim) / head_dim,
            "beta_fast": self._setting("rope.scaling.yarn_beta_fast", 0),
            "beta_slow": self._setting("rope.scaling.yarn_beta_slow", 0),
            "attention_factor": self.decimal(f"{self.family}.rope.scaling.yarn_attn_factor"),
        }

    def tensors(self) -> dict[str, Stored]:
        config = self.config()
        paired = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
        found = {}
        for name, tensor in self._tensors.items():
            *layer, module, suffix = name.split(".") if "." in name else (name, "")
            if module == "rope_freqs":  # Part of the config
                continue
            prefix = f"model.layers.{layer[1]}." if len(layer) == 2 else ""
            spelled = f"{prefix}{_MODULES[module]}.{suffix}" if module in _MODULES else name
            kind = tensor.tensor_type.name
            heads = paired.get(module, 0) if self.family == "llama" else 0
            found[spelled] = Stored(
                None if kind[1:].isdigit() and kind[0] == "I" else _FLOATS.get(kind, kind.lower()),
                tuple(int(size) for size in reversed(tensor.shape)),
                partial(_in_hub_order, tensor.data, heads),
            )
        return found


def _in_hub_order(rows: np.ndarray, heads: int) -> np.ndarray:
    """For Llama, GGUF keeps the two rows of a rotary pair side by side; the hub, half a head apart."""
    if not heads:
        return rows
    return rows.reshape(heads, -1, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
