"""A GGUF file's tensors as a checkpoint on the hub has them: the same names, row order and values."""

from functools import partial

import numpy as np

from architectures.weights.checkpoint import Stored
from architectures.weights.gguf_file import GGUFFile

_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_IN_CONFIG = ("rope_freqs", "rope_factors_long", "rope_factors_short")
_PAIRS_ROWS = ("llama", "smollm3", "granite")
_LLAMA = {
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
_GEMMA = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MODULES = {
    "phi3": _LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "gemma4": {
        **_GEMMA,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale": "layer_scalar",
    },
    "gptneox": {
        **_LLAMA,
        "token_embd": "embed_in",
        "output_norm": "final_layer_norm",
        "attn_qkv": "attention.query_key_value",
        "attn_output": "attention.dense",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    },
}


def hub_tensors(file: GGUFFile) -> dict[str, Stored]:
    modules = _MODULES.get(file.architecture, _LLAMA)
    layers = "layers" if file.architecture == "gptneox" else "model.layers"
    found = {}
    for name, tensor in file.tensors.items():
        *layer, module, suffix = name.split(".") if "." in name else (name, "")
        if module in _IN_CONFIG:
            continue
        prefix = f"{layers}.{layer[1]}." if len(layer) == 2 else ""
        spelled = f"{prefix}{modules[module]}.{suffix}" if module in modules else name
        kind = tensor.tensor_type.name
        stored = Stored(
            None if kind[1:].isdigit() and kind[0] == "I" else _FLOATS.get(kind, kind.lower()),
            tuple(int(size) for size in reversed(tensor.shape)),
            partial(_regrouped, tensor.data, _row_groups(file, module)),
        )
        if file.architecture in ("gemma2", "gemma3") and module.endswith("norm") and stored.dtype:
            stored = Stored.of(stored.floats() - 1)  # The hub has each gain less one.
        found[spelled.replace("layer_scalar.weight", "layer_scalar")] = stored
    return found


def _row_groups(file: GGUFFile, module: str) -> tuple[int, int, int] | None:
    """Where GGUF's rows lie as [a, b, c, ...] and the hub's as [a, c, b, ...], these three sizes."""
    heads = file.setting("attention.head_count")
    # GGUF keeps the two rows of a rotary pair side by side; the hub, half a head apart.
    if file.architecture in _PAIRS_ROWS and module in ("attn_q", "attn_k"):
        return heads if module == "attn_q" else file.setting("attention.head_count_kv", heads), -1, 2
    # GGUF has all queries first; the hub has each head's query, key and value together.
    if file.architecture == "gptneox" and module == "attn_qkv":
        return 1, 3, heads
    return None


def _regrouped(rows: np.ndarray, groups: tuple[int, int, int] | None) -> np.ndarray:
    if groups is None:
        return rows
    rest = rows.shape[1:] if -1 in groups else (-1,)
    return rows.reshape(*groups, *rest).swapaxes(1, 2).reshape(rows.shape)
