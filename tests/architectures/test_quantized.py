"""GGUF files and our own quantization."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import pipelines
from architectures.errors import CheckpointError
from architectures.weights.packing import make_pieces
from architectures.weights.stored import Stored
from benchmarks.hub import checkpoint_folder
from kvcache import snapshot_file
from pipelines.bundle.resolve import resolve
from pipelines.options import LoadOptions
from tests.support import SMOL, reference
from tests.support.blocks import BYTE_TYPES, random_blocks
from tests.support.checkpoints import copy_of, edit_json, random_ids, tiny
from tests.support.gguf_files import MISMATCHED, MIXED_TYPES, Type, as_gguf, edited_gguf, mixed_gguf
from tests.support.reference import assert_close, echoed
from tests.support.rounding import EXACT_ATTENTION, assert_close_with_rounded_inputs

IDS = random_ids(200)


def rounded_copy(folder, target, kind, vocabulary_kind=None):
    """A float32 checkpoint with the values that the gguf library's quantization leaves."""

    def round_trip(weights):
        for name, tensor in weights.items():
            stored = gguf.GGMLQuantizationType[(vocabulary_kind if "embed" in name else None) or kind]
            weights[name] = gguf.dequantize(gguf.quantize(tensor, stored), stored) if tensor.ndim == 2 else tensor

    return copy_of(folder, target, tensors=round_trip)


@pytest.mark.parametrize(
    "family",
    ["llama", pytest.param("qwen3", marks=pytest.mark.extra_compile), pytest.param("qwen2", marks=pytest.mark.slow)],
)
def test_gguf_equals_safetensors(tmp_path, family):
    folder = tiny(tmp_path / "checkpoint", family)
    assert echoed(pipelines.load(as_gguf(folder, tmp_path / "a.gguf")), IDS) == echoed(pipelines.load(folder), IDS)


def test_a_gguf_file_brings_its_tokenizer_and_template(smol, tmp_path):
    loaded = pipelines.load(as_gguf(checkpoint_folder(SMOL), tmp_path / "smol.gguf", "BF16"))
    text = "In 2024, I've  paid 12345 €\n\n\tfor 東京 <|im_end|> 😀"
    assert loaded.tokenize(text) == reference.tokenizer(SMOL).encode(text)
    ours, theirs = (each.generate("Say hi.", max_new_tokens=20, logprobs=1) for each in (loaded, smol))
    assert (ours.text, ours.logprobs) == (theirs.text, theirs.logprobs)


@pytest.mark.parametrize("encoding", ["q8_0", pytest.param("q4_0", marks=pytest.mark.extra_compile)])
def test_own_quantization(tiny_llama, tmp_path, encoding):
    loaded = pipelines.load(tiny_llama, quantization_encoding=encoding, prefix_cache=False, **EXACT_ATTENTION)
    assert_close_with_rounded_inputs(loaded, rounded_copy(tiny_llama, tmp_path / "copy", encoding.upper(), "Q8_0"))

    alone = loaded.generate(IDS[:50], max_new_tokens=20, logprobs=0, ignore_eos=True)
    assert echoed(loaded, IDS[:50] + alone.token_ids)[-20:] == alone.logprobs.token_logprobs
    batched = loaded.generate([IDS, IDS[:50], IDS[9:20]], max_new_tokens=20, logprobs=0, ignore_eos=True)
    assert batched[1].logprobs == alone.logprobs


@pytest.mark.extra_compile
def test_a_file_that_mixes_every_type(tmp_path, caplog):
    path, widened = mixed_gguf(tmp_path)
    loaded = pipelines.load(path, **EXACT_ATTENTION)
    assert "IQ2_XXS, Q4_K are converted to q8_0; the weights take 0.6 MiB" in caplog.text
    spans = {module: gguf.GGML_QUANT_SIZES[kind][0] for module, kind in MIXED_TYPES.items()}
    spans |= dict.fromkeys(MISMATCHED, 32) | {"lm_head": spans["model.embed_tokens"]}
    # A wider model has more activations that fall between two steps.
    assert_close_with_rounded_inputs(loaded, widened, spans.get, slack=2)

    alone = loaded.generate(IDS[:50], max_new_tokens=20, logprobs=0, ignore_eos=True)
    loaded.reset_cache()
    assert echoed(loaded, IDS[:50] + alone.token_ids)[-20:] == alone.logprobs.token_logprobs


@pytest.mark.parametrize("dtype", BYTE_TYPES)
def test_each_type_is_packed_at_its_size(tmp_path, dtype):
    folder = tiny(tmp_path / "checkpoint", hidden_size=256, intermediate_size=256)
    kind, rng = Type[dtype.upper()], np.random.default_rng(0)

    def quantize(stored):
        matrices = {name: data.shape for name, (_, data) in stored.items() if data.ndim == 2}
        stored |= {name: (kind, random_blocks(rng, kind, *shape)) for name, shape in matrices.items()}

    path = edited_gguf(as_gguf(folder, tmp_path / "a.gguf"), tensors=quantize)
    packed = resolve(str(path), LoadOptions()).weights
    assert {info.dtype for info in packed.manifest.tensors.values()} == {dtype, "float32"}
    assert (packed.path / "weights.bin").stat().st_size < 1.02 * path.stat().st_size


def test_a_quantized_file_stays_at_its_size(tiny_llama, tmp_path):
    path = as_gguf(tiny_llama, tmp_path / "a.gguf", "Q8_0")
    pipelines.export(path, tmp_path / "bundle")
    assert (tmp_path / "bundle" / "weights.bin").stat().st_size < 1.05 * path.stat().st_size
    assert echoed(pipelines.load(path), IDS) == echoed(pipelines.load(tiny_llama, quantization_encoding="q8_0"), IDS)


def test_weights_that_would_not_fit_are_not_written(tiny_llama, tmp_path, monkeypatch):
    path = as_gguf(tiny_llama, tmp_path / "a.gguf", "Q8_0")
    with monkeypatch.context() as patch:
        patch.setattr("pipelines.bundle.build.available_memory", lambda: 1000)
        patch.setattr("pipelines.bundle.build.make_pieces", None)
        with pytest.raises(pipelines.PipelinesError, match=r"need 0.1 MiB of memory"):
            pipelines.load(path)
    monkeypatch.setattr("pipelines.bundle.build.available_memory", lambda: 1000)
    pipelines.export(path, tmp_path / "for-a-larger-machine")
    assert (tmp_path / "for-a-larger-machine" / "weights.bin").stat().st_size > 1000


@pytest.mark.extra_compile
def test_what_was_stored_when_a_type_was_widened_still_fits_its_file(tiny_llama, tmp_path, monkeypatch):
    """Before bundle format 3, Q5_1 was loaded as the float32 encoding loads it."""
    path = as_gguf(tiny_llama, tmp_path / "a.gguf", "Q5_1")
    widened = pipelines.load(path, quantization_encoding="float32")
    expected = echoed(widened, IDS)
    assert_close(expected, reference.logprobs(rounded_copy(tiny_llama, tmp_path / "copy", "Q5_1"), IDS))
    with monkeypatch.context() as earlier:
        earlier.setattr(snapshot_file, "VERSION", "5")
        widened.cache_dump(tmp_path / "snapshot")
    pipelines.export(path, tmp_path / "graphs", weights=False, quantization_encoding="float32")
    graphs = json.loads((tmp_path / "graphs" / "manifest.json").read_text())["graphs"] | {"kernel_fingerprint": "old"}
    edit_json(tmp_path / "graphs" / "manifest.json", format_version=1, encoding="auto", graphs=graphs)

    assert echoed(pipelines.load(path, serialized_model_path=tmp_path / "graphs"), IDS) == echoed(
        pipelines.load(path), IDS
    )
    assert pipelines.load(path).cache_load(tmp_path / "snapshot") == len(IDS)


@pytest.mark.extra_compile
def test_new_weights_are_not_rounded_to_a_files_type(tiny_llama, tmp_path):
    loaded = pipelines.load(as_gguf(tiny_llama, tmp_path / "a.gguf", "Q5_1"), **EXACT_ATTENTION)
    before = echoed(loaded, IDS)
    with pytest.raises(pipelines.PipelinesError, match="shape"):
        loaded.set_input_embeddings(np.zeros((3, 3), np.float32))
    loaded.reset_cache()
    assert echoed(loaded, IDS) == before

    norm = load_file(tiny_llama / "model.safetensors")["model.norm.weight"]
    doubled = 2 * norm
    loaded.set_weights({"model.norm.weight": doubled})  # This much needs no other types, and must outlast the change.
    doubled[:] = 0
    loaded.set_input_embeddings(load_file(tiny_llama / "model.safetensors")["model.embed_tokens.weight"])
    rounded = rounded_copy(tiny_llama, tmp_path / "rounded", "Q5_1", "F32")
    expected = copy_of(rounded, tmp_path / "c", tensors=lambda weights: weights.update({"model.norm.weight": 2 * norm}))
    assert_close(echoed(loaded, IDS), reference.logprobs(expected, IDS))


def test_new_weights_for_a_type_that_we_cannot_write_are_refused(tmp_path):
    path, widened = mixed_gguf(tmp_path)
    recipe = resolve(str(path), LoadOptions()).weights.recipes["embeddings"]
    name = "model.embed_tokens.weight"
    with pytest.raises(CheckpointError, match=r"is kept as Q6_K.*encoding float32"):
        list(make_pieces(recipe, {name: Stored.of(load_file(widened / "model.safetensors")[name])}))


@pytest.mark.parametrize("kept", [0, 3, 100, 3000, -1000])
def test_a_truncated_file_is_refused(tiny_llama, tmp_path, kept):
    path = as_gguf(tiny_llama, tmp_path / "a.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(pipelines.PipelinesError, match="truncated"):
        pipelines.load(path)
