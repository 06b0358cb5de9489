"""Tiny checkpoints with random weights, large enough that every feature shows in the output."""

import copy
import io
import json
import random
import re
import shutil

import numpy as np
import sentencepiece
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from benchmarks.hybrids import mtp_module
from benchmarks.workloads import PROSE

VOCABULARY = 300
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_BLOCKS, "num_key_value_heads": 2, "max_position_embeddings": 1024, "tie_word_embeddings": True}
_AWKWARD = {**_LLAMA, "hidden_size": 72, "intermediate_size": 50, "num_attention_heads": 6, "num_hidden_layers": 4}
_GEMMA = {**_AWKWARD, "head_dim": 22, "sliding_window": 37}
_GRANITE = {**_AWKWARD, "embedding_multiplier": 3.0, "attention_multiplier": 0.11, "residual_multiplier": 0.6}
_ENCODER = {"hidden_size": 60, "intermediate_size": 50, "num_attention_heads": 3, "num_hidden_layers": 4}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 41}
_GRANITE_MOE = {**_GRANITE, "logits_scaling": 1.7, "num_local_experts": 7, "num_experts_per_tok": 3}
_QWEN3_5 = {**_AWKWARD, "head_dim": 24, "layer_types": ["linear_attention"] * 2 + [_FULL, "linear_attention"]}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_key_head_dim": 21, "linear_num_value_heads": 6}
_QWEN3_5 |= {"linear_value_head_dim": 37}
_SIZES = {
    "qwen3_moe": {**_AWKWARD, **_EXPERTS, "head_dim": 22, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "gpt_oss": {**_AWKWARD, "hidden_size": 96, "intermediate_size": 64, "head_dim": 22, "sliding_window": 37}
    | {"num_local_experts": 7, "num_experts_per_tok": 3, "tie_word_embeddings": False},
    "granitemoe": _GRANITE_MOE,
    "lfm2": {**_AWKWARD, "full_attn_idxs": [2], "intermediate_size": 70, "block_multiple_of": 10},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": {**_QWEN3_5, **_EXPERTS, "shared_expert_intermediate_size": 50},
    "smollm3": _AWKWARD,
    "granite": {**_GRANITE, "logits_scaling": 1.7},
    "granitemoehybrid": {**_GRANITE, "logits_scaling": 1.7, "intermediate_size": 7, "shared_intermediate_size": 50}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 2, "layer_types": ["attention"] * 4}
    | {"position_embedding_type": "rope"},
    "phi3": {**_AWKWARD, "sliding_window": 45, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 128}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [1.25, 4.0, 9.0]}},
    "gemma2": {**_GEMMA, "query_pre_attn_scalar": 22, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {**_GEMMA, "query_pre_attn_scalar": 22, "num_hidden_layers": 6, "rope_local_base_freq": 500.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": {**_GEMMA, "num_hidden_layers": 6, "layer_types": [_SLIDING, _FULL] * 3, "num_kv_shared_layers": 2}
    | {"global_head_dim": 40, "num_global_key_value_heads": 1, "attention_k_eq_v": True, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 3.0},
    "gpt_neox": {**_ENCODER, "rotary_pct": 0.3, "max_position_embeddings": 1024},
    "modernbert": {**_ENCODER, "local_attention": 46, "cls_token_id": 0, "sep_token_id": 2},
    "nomic_bert": _ENCODER,
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 32},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "t5": {"d_model": 40, "d_ff": 72, "d_kv": 12, "num_heads": 3, "num_layers": 2, "decoder_start_token_id": 1},
    "bart": {"d_model": 48, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 70, "decoder_ffn_dim": 50}
    | {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "scale_embedding": True},
    "bert": _BLOCKS,
    "roberta": {**_BLOCKS, "max_position_embeddings": 514, "type_vocab_size": 1},
    "xlm-roberta": {**_BLOCKS, "max_position_embeddings": 514, "type_vocab_size": 1},
    "mpnet": {**_BLOCKS, "max_position_embeddings": 514},
    "distilbert": {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4},
}
_MAMBA = {"layer_types": ["mamba", "mamba", "attention", "mamba"], "position_embedding_type": "nope"}
_MAMBA |= {"mamba_n_heads": 4, "mamba_d_state": 19}
VARIANTS = {
    "granite-mamba": ("granitemoehybrid", {**_GRANITE_MOE, **_MAMBA, "intermediate_size": 41, "mamba_n_groups": 2}),
    "granite-mamba-dense": ("granitemoehybrid", {**_MAMBA, "mamba_conv_bias": False, "mamba_proj_bias": True}),
    "gemma4-experts": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 41}
        | {"hidden_size_per_layer_input": 0, "num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2},
    ),
}
"""Each is a family with other settings."""
_LEARNED_BUFFERS = ("logits_bias", "layer_scalar")
WINDOWED = {
    "mistral": {"sliding_window": 40},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
}


def random_ids(count, seed=0):
    return random.Random(seed).choices(range(3, 259), k=count)


def byte_tokenizer(extra=(), *, frame=None):
    """One token a byte and a few merges. `frame` is a template such as "<s> $A"."""
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n")]
    specials = ["<s>", "<pad>", "<|im_end|>"]
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "<|im_start|>", *extra]
    pieces += [f"unused{i}" for i in range(VOCABULARY - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*specials, "<|im_start|>", *extra])
    if frame:
        tokenizer.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<s>", 0), ("<|im_end|>", 2)])
    return tokenizer


def sentencepiece_model():
    """Trained as Llama's was. Its special tokens are <unk>, <s> and </s>."""
    usual = {"model_type": "bpe", "byte_fallback": True, "character_coverage": 0.98, "vocab_size": VOCABULARY}
    usual |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    saved, lines = io.BytesIO(), iter(re.findall("[a-z ]+", PROSE[:20000]))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=saved, **usual)
    return sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())


def save_tokenizer(folder, tokenizer, template=TEMPLATE):
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "<|im_end|>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **roles}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def tiny(folder, family="llama", *, auto="AutoModelForCausalLM", seed=0, **settings):
    family, usual = VARIANTS.get(family, (family, {}))
    config = transformers.AutoConfig.for_model(family, **tiny_settings(family, **usual | settings))
    model = getattr(transformers, auto).from_config(config)
    if settings.get("mtp_num_hidden_layers"):
        model.mtp = mtp_module(model)
    return with_random_weights(model, folder, seed)


def tiny_assistant(folder, *, width=72, **settings):
    """For `tiny(..., "gemma4_text")`."""
    text = tiny_settings("gemma4_text", hidden_size=40, num_attention_heads=2, num_hidden_layers=3)
    text |= {"layer_types": [_SLIDING, _SLIDING, _FULL], "num_kv_shared_layers": 3, "use_double_wide_mlp": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "final_logit_softcapping": None}
    text_config = transformers.Gemma4TextConfig(**text | settings)
    config = transformers.Gemma4AssistantConfig(text_config=text_config, backbone_hidden_size=width)
    return with_random_weights(transformers.Gemma4AssistantForCausalLM(config), folder, seed=1)


def tiny_settings(family, **settings):
    return copy.deepcopy({**_IDS, **_SIZES[family], **settings})


def with_random_weights(model, folder, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tensors = [
        *model.named_parameters(),
        *(each for each in model.named_buffers() if each[0].endswith(_LEARNED_BUFFERS)),
    ]
    for name, tensor in tensors:
        noise = torch.randn(tensor.shape, generator=generator)
        gain = tensor.ndim == 1 and name.endswith(("weight", "layer_scalar", "scale"))
        tensor.data = 1 + 0.3 * noise if gain else noise * (1.0 if "relative" in name else 0.2)
        if name.endswith("A_log"):  # Some heads forget at once, and some remember hundreds of tokens.
            tensor.data = torch.linspace(-6, 1, len(tensor))
    model.save_pretrained(folder)
    causal = model.can_generate() and not model.config.is_encoder_decoder
    save_tokenizer(folder, byte_tokenizer(frame=None if causal else "<s> $A <|im_end|>"), TEMPLATE if causal else None)
    return folder


def edit_json(path, **changes):
    """None removes a key."""
    edited = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in edited.items() if changes.get(key, 0) is not None}))


def copy_of(source, target, *, tensors=None, **config):
    """With an edited config, and with `tensors` applied to the dictionary of its weights."""
    shutil.copytree(source, target)
    edit_json(target / "config.json", **config)
    if tensors:
        weights = load_file(target / "model.safetensors")
        tensors(weights)
        save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


def in_mxfp4(source, target):
    """A tiny gpt-oss with random experts in the form in which the real ones are published."""
    chance = np.random.default_rng(0)

    def replace_experts(weights):
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            weights[f"{name}_blocks"] = chance.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
            weights[f"{name}_scales"] = chance.integers(121, 125, (experts, outputs, inputs // 32), np.uint8)

    return copy_of(source, target, tensors=replace_experts, quantization_config={"quant_method": "mxfp4"})
