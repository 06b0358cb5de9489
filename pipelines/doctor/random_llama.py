"""A Llama with random weights, and its forward pass in NumPy."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_EPS = 1e-5
_THETA = 10_000.0


@dataclass(frozen=True)
class Sizes:
    """By default 72 million weights: few enough to make at once, and enough for many threads."""

    hidden: int = 1024
    inner: int = 2816
    layers: int = 6
    heads: int = 16
    kv_heads: int = 4
    vocabulary: int = 4096


class RandomLlama:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        hidden, inner, keys = sizes.hidden, sizes.inner, sizes.hidden // sizes.heads * sizes.kv_heads
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        shapes = {"model.embed_tokens": (sizes.vocabulary, hidden), "model.norm": (hidden,)}
        shapes |= {f"model.layers.{i}.{name}": shape for i in range(sizes.layers) for name, shape in layer.items()}
        random = np.random.default_rng(0)
        self._weights = {}
        for name, shape in shapes.items():
            values = random.standard_normal(shape, np.float32) / shape[-1] ** 0.5
            self._weights[name] = (values + (len(shape) == 1)).astype(ml_dtypes.bfloat16)  # Gains lie around one.

    def save(self, folder: Path) -> None:
        config = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "hidden_size": self.sizes.hidden,
            "intermediate_size": self.sizes.inner,
            "num_hidden_layers": self.sizes.layers,
            "num_attention_heads": self.sizes.heads,
            "num_key_value_heads": self.sizes.kv_heads,
            "vocab_size": self.sizes.vocabulary,
            "max_position_embeddings": 1024,
            "rms_norm_eps": _EPS,
            "rope_theta": _THETA,
            "tie_word_embeddings": True,
        }
        (folder / "config.json").write_text(json.dumps(config))
        save_file({f"{name}.weight": each for name, each in self._weights.items()}, folder / "model.safetensors")
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))

    def forward(self, ids: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each token's final state and its logits."""
        x = self._floats("model.embed_tokens")[list(ids)]
        for i in range(self.sizes.layers):
            layer = f"model.layers.{i}"
            x = x + self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            y = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = self._linear(y, f"{layer}.mlp.gate_proj"), self._linear(y, f"{layer}.mlp.up_proj")
            x = x + self._linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
        states = self._norm(x, "model.norm")
        return states, self._linear(states, "model.embed_tokens")

    def _attention(self, x: np.ndarray, module: str) -> np.ndarray:
        tokens, dim = len(x), self.sizes.hidden // self.sizes.heads
        queries, keys, values = (
            self._linear(x, f"{module}.{name}_proj").reshape(tokens, -1, dim).swapaxes(0, 1) for name in "qkv"
        )
        keys, values = (np.repeat(each, self.sizes.heads // self.sizes.kv_heads, axis=0) for each in (keys, values))
        scores = _rotated(queries) @ _rotated(keys).swapaxes(1, 2) / dim**0.5
        scores = np.where(np.tri(tokens, dtype=bool), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        mixed = weights / weights.sum(axis=2, keepdims=True) @ values
        return self._linear(mixed.swapaxes(0, 1).reshape(tokens, -1), f"{module}.o_proj")

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + _EPS) * self._floats(name)

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self._floats(name).T

    def _floats(self, name: str) -> np.ndarray:
        return self._weights[name].astype(np.float64)


def _rotated(heads: np.ndarray) -> np.ndarray:
    _, tokens, dim = heads.shape
    angles = np.outer(np.arange(tokens), _THETA ** -(np.arange(0, dim, 2) / dim))
    a, b = np.split(heads, 2, axis=2)
    return np.concatenate([a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)], axis=2)
