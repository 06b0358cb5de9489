"""Tiny checkpoints with random weights, large enough that every feature shows in the output."""

import io
import json
import random
import re
import shutil

import sentencepiece
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from benchmarks.workloads import PROSE

VOCABULARY = 300
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_BLOCKS, "num_key_value_heads": 2, "max_position_embeddings": 1024, "tie_word_embeddings": True}
_SIZES = {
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
    config = transformers.AutoConfig.for_model(family, **{**_IDS, **_SIZES[family], **settings})
    model = getattr(transformers, auto).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    tensors = [*model.named_parameters(), *(each for each in model.named_buffers() if "logits_bias" in each[0])]
    for name, tensor in tensors:
        noise = torch.randn(tensor.shape, generator=generator)
        gain = tensor.ndim == 1 and name.endswith("weight")
        tensor.data = 1 + 0.3 * noise if gain else noise * (1.0 if "relative" in name else 0.2)
    model.save_pretrained(folder)
    causal = auto == "AutoModelForCausalLM"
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
