"""Reads a GGUF file as if it were a checkpoint on the hub: the same config keys, names and row order."""

from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from architectures.errors import CheckpointError
from architectures.weights.checkpoint import Stored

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


class GGUFFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._reader = gguf.GGUFReader(path)
        except (ValueError, IndexError, KeyError, OSError, OverflowError) as error:
            raise CheckpointError(f"{path} is truncated or not a GGUF file ({error}); download it again") from error
        self._tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        self.family = self.get("general.architecture")
        if self.family not in _FAMILIES:
            raise CheckpointError(
                f"GGUF architecture {self.family!r} is not supported; these are: {', '.join(_FAMILIES)}"
            )
        if self.get("split.count", 1) > 1:
            raise CheckpointError(f"{path} is one part of a split GGUF file; merge the parts first")
        if self._setting("expert_count", 0):
            raise CheckpointError(f"{path} holds a mixture of experts, which is not supported")

    def get(self, key: str, default: Any = None) -> Any:
        field = self._reader.get_field(key)
        return default if field is None else field.contents()

    def _setting(self, key: str, default: Any = None) -> Any:
        value = self.get(f"{self.family}.{key}", default)
        if value is None:
            raise CheckpointError(f"{self.path} lacks the setting {self.family}.{key}")
        return value

    def config(self) -> dict[str, Any]:
        hidden, heads = self._setting("embedding_length"), self._setting("attention.head_count")
        head_dim = self._setting("attention.key_length", hidden // heads)
        if "token_embd.weight" not in self._tensors:
            raise CheckpointError(f"{self.path} has no tensor token_embd.weight")
        scaling = self._setting("rope.scaling.type", "linear" if self._setting("rope.scale_linear", 0) else "none")
        context = self._setting("context_length")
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
            # The shortest decimal of the stored float32 is the number that the hub's config has.
            "rms_norm_eps": float(str(np.float32(self._setting("attention.layer_norm_rms_epsilon")))),
            "hidden_act": "silu",
            "max_position_embeddings": context,
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "attention_bias": "blk.0.attn_q.bias" in self._tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in self._tensors,
            "rope_divisors": [] if divisors is None else divisors.data.tolist(),
            "rope_parameters": {
                "rope_theta": self._setting("rope.freq_base", 10000.0),
                "rope_type": "default" if scaling == "none" else scaling,
                "factor": self._setting("rope.scaling.factor", self._setting("rope.scale_linear", 1.0)),
                "original_max_position_embeddings": self._setting("rope.scaling.original_context_length", context),
                "partial_rotary_factor": self._setting("rope.dimension_count", head_dim) / head_dim,
            },
        }

    def tensors(self) -> dict[str, Stored]:
        config = self.config()
        paired = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
        found = {}
        for name, tensor in self._tensors.items():
            *layer, module, suffix = name.split(".") if "." in name else (name, "")
            if module not in _MODULES:
                continue
            prefix = f"model.layers.{layer[1]}." if len(layer) == 2 else ""
            kind = tensor.tensor_type.name
            heads = paired.get(module, 0) if self.family == "llama" else 0
            found[f"{prefix}{_MODULES[module]}.{suffix}"] = Stored(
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
