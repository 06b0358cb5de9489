"""The hub's names for a GGUF file's tensors. A key is a module, or one tensor if it has its suffix."""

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


def _experts(module: str, router: str) -> dict[str, str]:
    stacks = {f"ffn_{part}_exps": f"{module}.{part}_proj" for part in ("gate", "up", "down")}
    return stacks | {"ffn_gate_up_exps.weight": f"{module}.gate_up_proj", "ffn_gate_inp": router}


def _scan(module: str) -> dict[str, str]:
    own = {
        "ssm_a": "A_log",
        "ssm_dt.bias": "dt_bias",
        "ssm_conv1d": "conv1d",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
    }
    return {key: f"{module}.{name}" for key, name in own.items()}


_GRANITE_MOE = {
    **_LLAMA,
    **_experts("block_sparse_moe.experts", "block_sparse_moe.router"),
    **_scan("mamba"),
    "ssm_in": "mamba.in_proj",
    "ssm_d": "mamba.D",
    **dict.fromkeys(("ffn_gate", "ffn_gate_shexp"), "shared_mlp.gate_proj"),
    **dict.fromkeys(("ffn_up", "ffn_up_shexp"), "shared_mlp.up_proj"),
    **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
}
_QWEN3_5 = {
    **_LLAMA,
    **_experts("mlp.experts", "mlp.gate"),
    **_scan("linear_attn"),
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "attn_qkv_gate": "linear_attn.in_proj_qkvz",
    "ssm_beta_alpha": "linear_attn.in_proj_ba",
}
_MODULES = {
    "qwen3moe": _LLAMA | _experts("mlp.experts", "mlp.gate"),
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
    "granitemoe": _GRANITE_MOE,
    "granitehybrid": _GRANITE_MOE,
    "gpt-oss": {
        **_LLAMA,
        **_experts("mlp.experts", "mlp.router"),
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
    },
    "lfm2": {
        **_LLAMA,
        **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
        "token_embd_norm": "model.norm",
    },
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
        "layer_output_scale.weight": "layer_scalar",
        **_experts("experts", "router.proj"),
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    },
    "gemma4-assistant": {
        **_GEMMA,
        "layer_output_scale.weight": "layer_scalar",
        "nextn.pre_projection": "pre_projection",
        "nextn.post_projection": "post_projection",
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


_AROUND_MTP = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}


def mtp_name(architecture: str, layer: int, module: str, suffix: str) -> str:
    """For a layer that only guesses ahead, counted among those."""
    if module in _AROUND_MTP and layer == 0:
        return f"mtp.{_AROUND_MTP[module]}{suffix}"
    return f"mtp.layers.{layer}.{hub_name(architecture, module, suffix) or module + suffix}"


def hub_name(architecture: str, module: str, suffix: str) -> str | None:
    """Within its layer."""
    modules = _MODULES.get(architecture, _LLAMA)
    if module + suffix in modules:
        return modules[module + suffix]
    return modules[module] + suffix if module in modules else None
