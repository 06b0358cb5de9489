"""A GGUF file's settings, spelled as a `config.json` on the hub. What a file leaves unsaid is as in llama.cpp."""

from collections.abc import Callable
from typing import Any

from architectures.errors import CheckpointError
from architectures.weights.gguf.file import FAMILIES, GGUFFile, shortest

Settings = dict[str, Any]

_BIASES = {"qkv_bias": "attn_q", "out_bias": "attn_output", "mlp_bias": "ffn_up"}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
"""These models scale their queries by another size than the head's, and their files do not say so."""


def hub_config(file: GGUFFile) -> Settings:
    if "token_embd.weight" not in file.tensors:
        raise CheckpointError(f"{file.path} has no tensor token_embd.weight")
    hidden, heads = file.setting("embedding_length"), file.setting("attention.head_count")
    config = {
        "model_type": FAMILIES[file.architecture],
        "vocab_size": int(file.tensors["token_embd.weight"].shape[1]),
        "hidden_size": hidden,
        "num_hidden_layers": file.layers,
        "num_attention_heads": heads,
        "head_dim": file.setting("attention.key_length", hidden // heads),
        "hidden_act": "silu",
        "max_position_embeddings": file.setting("context_length"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "is_causal": file.setting("attention.causal", True),
    }
    config["rope_parameters"] = _rope(file, config["head_dim"])
    if not file.architecture.startswith("gemma4"):  # It sets these for each layer.
        config["intermediate_size"] = file.setting("feed_forward_length", 0 if _experts(file) else None)
        config["num_key_value_heads"] = file.kv_heads
    if file.architecture != "gptneox":
        config["rms_norm_eps"] = shortest(file.setting("attention.layer_norm_rms_epsilon"))
    config |= _experts(file)
    own = _OWN_SETTINGS.get(file.architecture)
    return config | own(file, config) if own else config


def own_fields(file: GGUFFile) -> dict[str, bool]:
    """Fields of the config that no `config.json` has. A file has no setting for biases: one that it holds is used."""
    if file.architecture == "gptneox":
        return {}
    fields = {field: _has(file, f"{module}.bias") for field, module in _BIASES.items()}
    return fields | {"tiled_heads": True} if file.architecture.startswith("qwen35") else fields


def _has(file: GGUFFile, tensor: str) -> bool:
    """In any layer."""
    return any(f"blk.{i}.{tensor}" in file.tensors for i in range(file.layers))


def _layer_types(file: GGUFFile, tensor: str, kind: str) -> list[str]:
    """The layers that have this tensor are of this kind."""
    return [kind if f"blk.{i}.{tensor}" in file.tensors else "full_attention" for i in range(file.layers)]


def _experts(file: GGUFFile) -> Settings:
    """In the spellings of all families."""
    if not (count := file.setting("expert_count", 0)):
        return {}
    chosen = file.setting("expert_used_count")
    return {
        **dict.fromkeys(("num_experts", "num_local_experts"), count),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), chosen),
        "moe_intermediate_size": file.setting("expert_feed_forward_length", 0),
    }


def _rope(file: GGUFFile, head_dim: int) -> Settings:
    """A factor without a type is linear."""
    factor = file.setting("rope.scaling.factor", file.setting("rope.scale_linear", 1.0)) or 1.0
    scaling = file.setting("rope.scaling.type", "none" if factor == 1 else "linear")
    turning = file.setting("rope.dimension_count", head_dim)
    return {
        "rope_theta": file.setting("rope.freq_base", 10000.0),
        "rope_type": "default" if scaling == "none" else scaling,
        "factor": factor,
        "original_max_position_embeddings": file.setting(
            "rope.scaling.original_context_length", file.setting("context_length")
        ),
        # The half keeps the product with the head's size from falling just below a whole number.
        "partial_rotary_factor": 1.0 if turning == head_dim else (turning + 0.5) / head_dim,
        "beta_fast": file.setting("rope.scaling.yarn_beta_fast", 0),
        "beta_slow": file.setting("rope.scaling.yarn_beta_slow", 0),
        "truncate": file.setting("rope.scaling.yarn_truncate", True),
        "attention_factor": shortest(file.setting("rope.scaling.yarn_attn_factor", 0)) or None,
        "divisors": file.numbers("rope_freqs.weight"),
    }


def _smollm3(file: GGUFFile, config: Settings) -> Settings:
    usual = [(i + 1) % 4 != 0 for i in range(config["num_hidden_layers"])]
    return {"no_rope_layers": file.each_layer("attention.rope_pattern") or usual}


def _granite(file: GGUFFile, config: Settings) -> Settings:
    return {
        "intermediate_size": file.setting("expert_shared_feed_forward_length", config["intermediate_size"]),
        "embedding_multiplier": shortest(file.setting("embedding_scale", 1.0)),
        "attention_multiplier": shortest(file.setting("attention.scale", config["head_dim"] ** -0.5)),
        "residual_multiplier": shortest(file.setting("residual_scale", 1.0)),
        "logits_scaling": shortest(file.setting("logit_scale")),
        "position_embedding_type": "rope" if file.setting("rope.scaling.finetuned", True) else "nope",
    }


def _granite_moe(file: GGUFFile, config: Settings) -> Settings:
    size, count = config["intermediate_size"], config.get("num_local_experts", 0)
    return _granite(file, config) | {
        "num_local_experts": count,
        "intermediate_size": size,
        "shared_intermediate_size": file.setting("expert_shared_feed_forward_length", 0 if count else size),
    }


def _granite_hybrid(file: GGUFFile, config: Settings) -> Settings:
    heads = file.setting("ssm.time_step_rank")
    file.setting("expert_used_count", 0)  # It has no effect without experts.
    return _granite_moe(file, config) | {
        "layer_types": _layer_types(file, "ssm_a", "linear_attention"),
        "mamba_n_heads": heads,
        "mamba_d_head": file.setting("ssm.inner_size") // heads,
        "mamba_n_groups": file.setting("ssm.group_count"),
        "mamba_d_state": file.setting("ssm.state_size"),
        "mamba_d_conv": file.setting("ssm.conv_kernel"),
        "mamba_conv_bias": _has(file, "ssm_conv1d.bias"),
        "mamba_proj_bias": _has(file, "ssm_in.bias"),
    }


def _qwen3_moe(file: GGUFFile, config: Settings) -> Settings:
    return {"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True}


def _qwen3_5(file: GGUFFile, config: Settings) -> Settings:
    heads = file.setting("ssm.time_step_rank")
    # The tensors say the same as the first two, and text has one position on all of RoPE's axes.
    for key in ("full_attention_interval", "attention.recurrent_layers", "rope.dimension_sections"):
        file.get(f"{file.architecture}.{key}")
    return {
        "layer_types": _layer_types(file, "ssm_a", "linear_attention"),
        "shared_expert_intermediate_size": file.setting("expert_shared_feed_forward_length", 0),
        "linear_conv_kernel_dim": file.setting("ssm.conv_kernel"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file.setting("ssm.inner_size") // heads,
        "linear_num_key_heads": file.setting("ssm.group_count"),
        "linear_key_head_dim": file.setting("ssm.state_size"),
    }


def _gpt_oss(file: GGUFFile, config: Settings) -> Settings:
    """The published models do not round YaRN's ramp, and their files do not say so."""
    return {
        "intermediate_size": file.setting("expert_feed_forward_length"),
        "sliding_window": file.setting("attention.sliding_window"),
        "layer_types": ["full_attention" if i % 2 else "sliding_attention" for i in range(file.layers)],
        "rope_parameters": config["rope_parameters"] | {"truncate": file.setting("rope.scaling.yarn_truncate", False)},
        "swiglu_limit": 7.0,
    }


def _lfm2(file: GGUFFile, config: Settings) -> Settings:
    return {
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "layer_types": _layer_types(file, "shortconv.conv.weight", "conv"),
        "conv_L_cache": file.setting("shortconv.l_cache"),
        "conv_bias": _has(file, "shortconv.conv.bias"),
    }


def _phi3(file: GGUFFile, config: Settings) -> Settings:
    rope = config["rope_parameters"]
    if long_factors := file.numbers("rope_factors_long.weight"):
        rope = rope | {
            "rope_type": "longrope",
            "long_factor": long_factors,
            "short_factor": file.numbers("rope_factors_short.weight"),
            "attention_factor": file.setting("rope.scaling.attn_factor", 1.0),
        }
    return {"rope_parameters": rope, "sliding_window": file.setting("attention.sliding_window", 0)}


def _gptneox(file: GGUFFile, config: Settings) -> Settings:
    return {
        "hidden_act": "gelu",
        "layer_norm_eps": shortest(file.setting("attention.layer_norm_epsilon")),
        "use_parallel_residual": file.setting("use_parallel_residual", True),
        "attention_bias": "blk.0.attn_qkv.bias" in file.tensors,
    }


def _gemma(file: GGUFFile, config: Settings) -> Settings:
    is_second, layers = file.architecture == "gemma2", config["num_hidden_layers"]
    window = file.setting("attention.sliding_window", 4096 if is_second else 0)
    windowed = file.each_layer("attention.sliding_window_pattern")
    if windowed is None:
        period = file.setting("attention.sliding_window_pattern", 2 if is_second else 6)
        windowed = [(i + 1) % period != 0 for i in range(layers)]
    local_rope = {"rope_theta": file.setting("rope.freq_base_swa", 10000.0)}
    by_layer = {"full_attention": config["rope_parameters"], "sliding_attention": local_rope}
    is_27b = layers == _LAYERS_OF_27B.get(file.architecture)
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": window,
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in windowed],
        "rope_parameters": config["rope_parameters"] if is_second else by_layer,
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "attn_logit_softcapping": file.setting("attn_logit_softcapping", 50.0) if is_second else None,
        "final_logit_softcapping": file.setting("final_logit_softcapping", 30.0 if is_second else 0),
    }


def _gemma4(file: GGUFFile, config: Settings) -> Settings:
    settings, layers = _gemma(file, config), config["num_hidden_layers"]
    full = [i for i, kind in enumerate(settings["layer_types"]) if kind == "full_attention"]
    local = [i for i in range(layers) if i not in full]
    if not full or not local:
        raise CheckpointError(f"{file.path} must have layers with a window and layers without")
    widths = file.each_layer("feed_forward_length") or [file.setting("feed_forward_length")]
    kv_heads = file.each_layer("attention.head_count_kv") or [file.setting("attention.head_count_kv")] * layers
    head_dim = file.setting("attention.key_length_swa")
    settings["rope_parameters"]["sliding_attention"]["partial_rotary_factor"] = (
        file.setting("rope.dimension_count_swa", head_dim) / head_dim
    )
    return settings | {
        "intermediate_size": widths[0],
        "enable_moe_block": "num_experts" in config,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": head_dim,
        "num_key_value_heads": kv_heads[local[0]],
        "per_layer_config": {i: {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads[i]} for i in full},
        "attention_k_eq_v": f"blk.{full[0]}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.setting("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": file.setting("embedding_length_per_layer_input", 0),
    }


def _gemma4_assistant(file: GGUFFile, config: Settings) -> Settings:
    return _gemma4(file, config) | {"backbone_hidden_size": file.setting("embedding_length_out")}


_OWN_SETTINGS: dict[str, Callable[[GGUFFile, Settings], Settings]] = {
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "granitehybrid": _granite_hybrid,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
    "phi3": _phi3,
    "gptneox": _gptneox,
    "gemma2": _gemma,
    "gemma3": _gemma,
    "gemma4": _gemma4,
    "gemma4-assistant": _gemma4_assistant,
}
