"""The files that llama.cpp's converter writes give their folders' tokens and scores."""

import json
import shutil

import pytest
import transformers

import pipelines
from benchmarks.converter import convert
from benchmarks.hub import checkpoint_folder
from benchmarks.workloads import PROSE
from pipelines.bundle import drafts
from tests.support import GRANITE, GRANITE_MOE, PYTHIA, our_warnings, reference
from tests.support.checkpoints import (
    VARIANTS,
    edit_json,
    in_mxfp4,
    random_ids,
    sentencepiece_model,
    tiny,
    tiny_assistant,
)
from tests.support.drafts import draft_passes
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
    # Or transformers adds one past the vocabulary
    edit_json(root / "qwen3_5_moe_text" / "tokenizer_config.json", unk_token="<pad>")
    edit_json(root / "gpt_neox" / "config.json", rotary_pct=0.3)
    edit_json(root / "granitemoehybrid" / "config.json", layer_types=["attention"] * 4)
    for family in ("granite-mamba", "granite-mamba-dense"):
        edit_json(root / family / "config.json", layer_types=VARIANTS[family][1]["layer_types"])
    convert(llama_cpp_tree(), {root / family: root / f"{family}.gguf" for family in FAMILIES})
    return root


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny(converted, family, caplog):
    file, folder = (pipelines.load(converted / name, max_length=1024) for name in (f"{family}.gguf", family))
    assert_close(echoed(file, IDS), echoed(folder, IDS), 1e-4)
    assert file.tokenize(TEXT) == folder.tokenize(TEXT)
    assert [message for message in our_warnings(caplog) if "long RoPE" not in message] == []


def guessed_logits(path, **options):
    runs = draft_passes(pipelines.load(path, max_length=1024, **options), IDS, [40, 7])
    return [run.head.logits for run in runs]


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_layer_for_guessing_in_the_file_or_beside_it(tmp_path, family, monkeypatch):
    monkeypatch.setattr(drafts, "_in_eight_bits", lambda draft: draft)
    folder = tiny(tmp_path / "folder", family, mtp_num_hidden_layers=1)
    edit_json(folder / "tokenizer_config.json", unk_token="<pad>")
    for name, flag in (("whole", ""), ("model-F32", "--no-mtp"), ("mtp-model-F32", "--mtp")):
        convert(llama_cpp_tree(), {folder: tmp_path / f"{name}.gguf"}, flag=flag)
    expected = guessed_logits(folder)
    assert_close(guessed_logits(tmp_path / "whole.gguf"), expected, 1e-4)
    assert_close(guessed_logits(tmp_path / "model-F32.gguf"), expected, 1e-4)
    elsewhere = (tmp_path / "mtp-model-F32.gguf").rename(tmp_path / "other.gguf")
    assert pipelines.load(tmp_path / "model-F32.gguf", max_length=1024)._hosted.draft is None
    assert_close(guessed_logits(tmp_path / "model-F32.gguf", draft=elsewhere), expected, 1e-4)


def test_an_assistant_beside_the_file(converted, tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "_in_eight_bits", lambda draft: draft)
    assistant = tiny_assistant(tmp_path / "assistant")
    with_sentencepiece(assistant, "gemma4_text")
    convert(llama_cpp_tree(), {assistant: tmp_path / "mtp-gemma.gguf"})
    file = shutil.copyfile(converted / "gemma4_text.gguf", tmp_path / "gemma-F32.gguf")
    assert_close(guessed_logits(file), guessed_logits(converted / "gemma4_text", draft=assistant), 1e-4)


@pytest.mark.parametrize(("name", "kind"), [(GRANITE, "bf16"), (GRANITE_MOE, "bf16"), (PYTHIA, "f16")])
def test_real(tmp_path, name, kind):
    convert(llama_cpp_tree(), {checkpoint_folder(name): tmp_path / "model.gguf"}, kind)
    file, original = (pipelines.load(each, draft="none") for each in (tmp_path / "model.gguf", name))
    ids = file.tokenize(TEXT)
    assert ids == reference.tokenizer(name).encode(TEXT)
    assert echoed(file, ids) == echoed(original, ids)
    assert file.generate("Say hi.", max_new_tokens=20).text == original.generate("Say hi.", max_new_tokens=20).text
