"""The files that llama.cpp's converter writes give their folders' tokens and scores."""

import json

import pytest
import transformers
from safetensors.numpy import load_file, save_file

import pipelines
from benchmarks.converter import convert
from benchmarks.hub import checkpoint_folder
from benchmarks.workloads import PROSE
from tests.support import GRANITE, GRANITE_MOE, PYTHIA, our_warnings, reference
from tests.support.checkpoints import VARIANTS, edit_json, in_mxfp4, random_ids, sentencepiece_model, tiny
from tests.support.packages import llama_cpp_tree
from tests.support.reference import assert_close, echoed

pytestmark = pytest.mark.slow
IDS = random_ids(300)
FAMILIES = ["gemma2", "gemma3_text", "gemma4_text", "phi3", "smollm3", "granite", "granitemoehybrid", "gpt_neox"]
FAMILIES += ["qwen3_moe", "gpt_oss", "gpt_oss-mxfp4", "granitemoe", "gemma4-experts"]
FAMILIES += ["lfm2", "qwen3_5_text", "qwen3_5_moe_text", "granite-mamba", "granite-mamba-dense"]
TEXT = "In 2024, I've  paid 12345 €\n\n\tfor 東京 HelloWorld 😀 " + PROSE[:2000]


def with_sentencepiece(folder, family):
    """The converter takes no other kind of tokenizer for these families."""
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model().serialized_model_proto())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_prefix_space": family == "phi3"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    edit_json(folder / "config.json", bos_token_id=1)
    if family.startswith("gemma4"):
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for family in FAMILIES:
        if family == "gpt_oss-mxfp4":
            in_mxfp4(root / "gpt_oss", root / family)
        else:  # No GGUF file has dense layers among those with experts.
            tiny(root / family, family, **{"mlp_only_layers": []} if family == "qwen3_moe" else {})
        if family.startswith(("gemma", "phi")):
            with_sentencepiece(root / family, family)
    edit_json(root / "gpt_neox" / "config.json", rotary_pct=0.3)
    edit_json(root / "granitemoehybrid" / "config.json", layer_types=["attention"] * 4)
    for family in ("granite-mamba", "granite-mamba-dense"):
        edit_json(root / family / "config.json", layer_types=VARIANTS[family][1]["layer_types"])
    guessing = root / "qwen3_5_moe_text"  # As published, with a layer that only guesses ahead
    edit_json(guessing / "config.json", mtp_num_hidden_layers=1)
    edit_json(guessing / "tokenizer_config.json", unk_token="<pad>")  # Or transformers adds one past the vocabulary.
    weights = load_file(guessing / "model.safetensors")
    save_file(weights | {"mtp.norm.weight": weights["model.norm.weight"]}, guessing / "model.safetensors")
    convert(llama_cpp_tree(), {root / family: root / f"{family}.gguf" for family in FAMILIES})
    return root


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny(converted, family, caplog):
    file, folder = (pipelines.load(converted / name, max_length=1024) for name in (f"{family}.gguf", family))
    assert_close(echoed(file, IDS), echoed(folder, IDS), 1e-4)
    assert file.tokenize(TEXT) == folder.tokenize(TEXT)
    assert [message for message in our_warnings(caplog) if "long RoPE" not in message] == []


@pytest.mark.parametrize(("name", "kind"), [(GRANITE, "bf16"), (GRANITE_MOE, "bf16"), (PYTHIA, "f16")])
def test_real(tmp_path, name, kind):
    convert(llama_cpp_tree(), {checkpoint_folder(name): tmp_path / "model.gguf"}, kind)
    file, original = (pipelines.load(each, draft="none") for each in (tmp_path / "model.gguf", name))
    ids = file.tokenize(TEXT)
    assert ids == reference.tokenizer(name).encode(TEXT)
    assert echoed(file, ids) == echoed(original, ids)
    assert file.generate("Say hi.", max_new_tokens=20).text == original.generate("Say hi.", max_new_tokens=20).text
