"""The configs of published checkpoints parse, and call for the tensors that transformers gives such a model.

Those that are written out here have the settings that shape the model, in the published file's spelling.
"""

import json

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from transformers.core_model_loading import revert_weight_conversion

from architectures.registry import ARCHITECTURES
from architectures.weights.stacks import stack_experts
from architectures.weights.stored import Stored
from pipelines.checkpoints.description import read_config
from tests.support import GRANITE, GRANITE_MOE, MODERNBERT, PYTHIA


def sizes(family, vocabulary, hidden, inner, layers, heads, kv_heads, positions, **others):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    values = dict(zip(names.split(), (vocabulary, hidden, inner, layers, heads, kv_heads), strict=True))
    return {"model_type": family, **values, "max_position_embeddings": positions, **others}


GEMMA3 = {"head_dim": 256, "query_pre_attn_scalar": 256, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
WRITTEN_OUT = {
    "gemma-2-2b": sizes("gemma2", 256000, 2304, 9216, 26, 8, 4, 8192, head_dim=256, sliding_window=4096)
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "query_pre_attn_scalar": 256},
    "gemma-3-1b-it": sizes("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 32768, **GEMMA3)
    | {"sliding_window": 512, "sliding_window_pattern": 6, "rope_scaling": None},
    "gemma-3-4b-it": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
        | {"model_type": "gemma3_text", "sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
    },
    "embeddinggemma-300m": sizes("gemma3_text", 262144, 768, 1152, 24, 3, 1, 2048, **GEMMA3)
    | {"architectures": ["Gemma3TextModel"], "sliding_window": 512, "use_bidirectional_attention": True},
    "gemma-4-E2B": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        "text_config": sizes("gemma4_text", 262144, 1536, 6144, 35, 8, 1, 131072, head_dim=256, global_head_dim=512)
        | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}
        | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144, "sliding_window": 512}
        | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    },
    "Phi-4-mini-instruct": sizes("phi3", 200064, 3072, 8192, 32, 24, 8, 131072, partial_rotary_factor=0.75)
    | {"original_max_position_embeddings": 4096, "sliding_window": 262144, "tie_word_embeddings": True}
    # Only the number of these factors is the published one.
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}},
    "granite-3.3-2b-instruct": sizes("granite", 49159, 2048, 8192, 40, 32, 8, 131072, tie_word_embeddings=True)
    | {"attention_multiplier": 0.015625, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
    | {"logits_scaling": 8.0, "rope_theta": 1e7},
    "Qwen3-30B-A3B": sizes("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960, head_dim=128, rope_theta=1e6)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "gpt-oss-20b": sizes("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 131072, head_dim=64, sliding_window=128)
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}},
    "LFM2-350M": sizes("lfm2", 65536, 1024, 6656, 16, 16, 8, 128000, block_ff_dim=6656, block_multiple_of=256)
    | {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "block_auto_adjust_ff_dim": True, "conv_L_cache": 3},
    "granite-4.0-h-tiny": sizes("granitemoehybrid", 100352, 1536, 512, 40, 12, 4, 131072, tie_word_embeddings=True)
    | {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024, "mamba_n_heads": 48}
    | {"mamba_d_state": 128, "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4},
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": {
            "model_type": "qwen3_5_moe_text",
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
            | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        },
    },
    "Qwen3-Embedding-0.6B": sizes("qwen3", 151669, 1024, 3072, 28, 16, 8, 32768, head_dim=128, rope_theta=1e6)
    | {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True},
    "nomic-embed-text-v1.5": {"model_type": "nomic_bert", "architectures": ["NomicBertModel"], "vocab_size": 30528}
    | {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": 3072, "n_positions": 8192, "type_vocab_size": 2}
    | {"activation_function": "swiglu", "prenorm": False, "parallel_block": False, "causal": False}
    | {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False}
    | {"qkv_proj_bias": False, "mlp_fc1_bias": False, "mlp_fc2_bias": False, "layer_norm_epsilon": 1e-12},
}


@pytest.mark.parametrize("name", [*WRITTEN_OUT, GRANITE, GRANITE_MOE, PYTHIA, MODERNBERT, "HuggingFaceTB/SmolLM3-3B"])
def test_published_config(tmp_path, name):
    if name in WRITTEN_OUT:
        (tmp_path / "config.json").write_text(json.dumps(WRITTEN_OUT[name]))
    else:
        (tmp_path / "config.json").symlink_to(hf_hub_download(name, "config.json"))
    family, config = read_config(tmp_path, name)
    architecture = ARCHITECTURES[family]
    ours = {name: shape for spec in architecture.weights(config).values() for name, shape in spec.sources.items()}

    auto = transformers.AutoModel if architecture.kind == "encoder" else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.from_pretrained(tmp_path).get_text_config())
    saved = revert_weight_conversion(model, model.state_dict())
    saved = {name: Stored("float32", tuple(tensor.shape), None) for name, tensor in saved.items()}
    saved = stack_experts(saved, interleaved=architecture.interleaves_experts)
    theirs = {name: tuple(saved[spelling].shape) for name, spelling in architecture.names(saved).items()}
    assert ours == {name: shape for name, shape in theirs.items() if name in ours or name != "lm_head.weight"}
