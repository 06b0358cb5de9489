"""GGUF files and our own quantization."""

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

import pipelines
from tests.support import SMOL, reference
from tests.support.checkpoints import copy_of, random_ids, tiny
from tests.support.gguf_files import Type, as_gguf, edited_gguf, random_k_blocks
from tests.support.reference import assert_close, echoed

IDS = random_ids(200)


def assert_close_with_rounded_inputs(loaded, folder, is_quantized=lambda name: True, slack=1):
    """Against transformers, with each quantized product's input rounded to int8 as the kernels round it."""
    theirs = reference.model.__wrapped__(folder)
    for name, module in theirs.named_modules():
        if isinstance(module, torch.nn.Linear) and is_quantized(name):
            module.register_forward_pre_hook(
                lambda _, x: torch.tensor(reference.rounded_to_int8(x[0][0].numpy()))[None]
            )

    def expected(ids):
        return reference.picked(theirs(torch.tensor([ids])).logits[0, :-1], ids[1:])

    # An activation that falls between two steps may round either way, even in transformers on two processors.
    # That moves every later score of its prompt, so only short prompts can be held to the last digits.
    prompts = [IDS[start : start + 5] for start in range(0, len(IDS), 5)]
    short = np.abs([echoed(loaded, ids) - expected(ids) for ids in prompts])
    assert np.quantile(short, 0.85) < 1e-4

    # A long prompt's scores still move less than they do by rounding itself.
    found = echoed(loaded, IDS)
    errors = np.abs(found - expected(IDS))
    rounding = np.abs(found - reference.logprobs(folder, IDS))
    assert errors.mean() < slack * rounding.mean() / 4
    assert errors.max() < slack * rounding.max() / 2


def rounded_copy(folder, target, kind, vocabulary_kind=None):
    """A float32 checkpoint with the values that the gguf library's quantization leaves."""

    def round_trip(weights):
        for name, tensor in weights.items():
            stored = gguf.GGMLQuantizationType[(vocabulary_kind if "embed" in name else None) or kind]
            weights[name] = gguf.dequantize(gguf.quantize(tensor, stored), stored) if tensor.ndim == 2 else tensor

    return copy_of(folder, target, tensors=round_trip)


@pytest.mark.parametrize("family", ["llama", "qwen3", pytest.param("qwen2", marks=pytest.mark.slow)])
def test_gguf_equals_safetensors(tmp_path, family):
    folder = tiny(tmp_path / "checkpoint", family)
    assert echoed(pipelines.load(as_gguf(folder, tmp_path / "a.gguf")), IDS) == echoed(pipelines.load(folder), IDS)


def test_a_gguf_file_brings_its_tokenizer_and_template(smol, tmp_path):
    folder = snapshot_download(SMOL, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"])
    loaded = pipelines.load(as_gguf(tmp_path / folder, tmp_path / "smol.gguf", "BF16"))
    text = "In 2024, I've  paid 12345 €\n\n\tfor 東京 <|im_end|> 😀"
    assert loaded.tokenize(text) == reference.tokenizer(SMOL).encode(text)
    ours, theirs = (each.generate("Say hi.", max_new_tokens=20, logprobs=1) for each in (loaded, smol))
    assert (ours.text, ours.logprobs) == (theirs.text, theirs.logprobs)


@pytest.mark.parametrize("encoding", ["q8_0", "q4_0"])
def test_own_quantization(tiny_llama, tmp_path, encoding):
    loaded = pipelines.load(tiny_llama, quantization_encoding=encoding, prefix_cache=False)
    assert_close_with_rounded_inputs(loaded, rounded_copy(tiny_llama, tmp_path / "copy", encoding.upper(), "Q8_0"))

    alone = loaded.generate(IDS[:50], max_new_tokens=20, logprobs=0, ignore_eos=True)
    assert echoed(loaded, IDS[:50] + alone.token_ids)[-20:] == alone.logprobs.token_logprobs
    batched = loaded.generate([IDS, IDS[:50], IDS[9:20]], max_new_tokens=20, logprobs=0, ignore_eos=True)
    assert batched[1].logprobs == alone.logprobs


def test_a_file_of_k_types_mixed_within_its_layers(tmp_path, caplog):
    """As in Q4_K_M, values and down projections have more bits. A gate and its partner that differ become floats."""
    folder = tiny(tmp_path / "checkpoint", "qwen3", hidden_size=256, intermediate_size=256, head_dim=64)
    names, rng = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2), np.random.default_rng(0)
    blocks = {}

    def dequantized(weights):
        for name, tensor in weights.items():
            if tensor.ndim == 2:
                finer = any(part in name for part in ("embed", "v_proj", "down_proj", "1.mlp.up_proj"))
                kind = Type.Q6_K if finer else Type.Q4_K
                stored = random_k_blocks(rng, kind, *tensor.shape)
                blocks[names.get_name(name, try_suffixes=[".weight"])] = kind, stored
                weights[name] = gguf.dequantize(stored, kind)

    copy = copy_of(folder, tmp_path / "copy", tensors=dequantized)
    path = edited_gguf(as_gguf(folder, tmp_path / "a.gguf"), tensors=lambda stored: stored.update(blocks))
    loaded = pipelines.load(path)
    assert "Q4_K, Q6_K are converted to float32" in caplog.text
    widened = ("1.mlp.gate_proj", "1.mlp.up_proj")
    # A wider model has more activations that fall between two steps.
    assert_close_with_rounded_inputs(loaded, copy, lambda name: not name.endswith(widened), slack=2)


def test_a_quantized_file_stays_at_its_size(tiny_llama, tmp_path):
    path = as_gguf(tiny_llama, tmp_path / "a.gguf", "Q8_0")
    pipelines.export(path, tmp_path / "bundle")
    assert (tmp_path / "bundle" / "weights.bin").stat().st_size < 1.05 * path.stat().st_size
    assert echoed(pipelines.load(path), IDS) == echoed(pipelines.load(tiny_llama, quantization_encoding="q8_0"), IDS)


def test_other_types_are_widened_with_a_notice(tiny_llama, tmp_path, caplog):
    loaded = pipelines.load(tiny_llama, weight_path=as_gguf(tiny_llama, tmp_path / "a.gguf", "Q5_1"))
    assert "Q5_1 are converted to float32" in caplog.text
    assert_close(echoed(loaded, IDS), reference.logprobs(rounded_copy(tiny_llama, tmp_path / "copy", "Q5_1"), IDS))


@pytest.mark.parametrize("kept", [0, 3, 100, 3000, -1000])
def test_a_truncated_file_is_refused(tiny_llama, tmp_path, kept):
    path = as_gguf(tiny_llama, tmp_path / "a.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(pipelines.PipelinesError, match="truncated"):
        pipelines.load(path)
