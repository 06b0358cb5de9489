"""What a GGUF file says about itself is followed, announced or refused."""

import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipelines
from tests.support import reference
from tests.support.checkpoints import copy_of, edit_json, random_ids, sentencepiece_model
from tests.support.gguf_files import Type, as_gguf, edited_gguf
from tests.support.reference import assert_close, echoed

IDS = random_ids(300)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.fixture
def path(tiny_llama, tmp_path):
    return as_gguf(tiny_llama, tmp_path / "a.gguf")


@pytest.fixture(scope="module")
def spm(tiny_llama, tmp_path_factory):
    """A file with a SentencePiece vocabulary, and SentencePiece itself."""
    theirs, kinds = sentencepiece_model(), gguf.TokenType
    ids = range(theirs.vocab_size())
    special = {0: kinds.UNKNOWN, 1: kinds.CONTROL, 2: kinds.CONTROL}
    vocabulary = {
        "model": "llama",
        "tokens": [theirs.id_to_piece(i) for i in ids],
        "scores": [theirs.get_score(i) for i in ids],
        "token_type": [int(special.get(i, kinds.BYTE if theirs.is_byte(i) else kinds.NORMAL)) for i in ids],
        "unknown_token_id": 0,
        "bos_token_id": 1,
        **dict.fromkeys(("merges", "pre", "add_bos_token")),
    }
    fields = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return pipelines.load(edited_gguf(as_gguf(tiny_llama, tmp_path_factory.mktemp("spm") / "a.gguf"), fields)), theirs


@given(st.lists(st.sampled_from([" ", "  ", "\n", "\t", "the", "Hello", "in", "é", "日本", "😀", "42"]), min_size=1))
def test_a_sentencepiece_vocabulary(spm, pieces):
    (loaded, theirs), text = spm, "".join(pieces)
    assert loaded.tokenize(text) == theirs.encode(text, add_bos=True)
    assert loaded.detokenize(theirs.encode(text)) == text


def test_a_chat_reply_loses_sentencepieces_first_space_and_a_completion_keeps_it(spm):
    loaded, theirs = spm
    forced = {"logit_bias": {theirs.piece_to_id("▁t"): 100}, "max_new_tokens": 2}
    assert loaded.generate("Hi", **forced).text == "".join(loaded.stream("Hi", **forced)) == "t t"
    assert loaded.generate("Hi", raw=True, **forced).text == " t t"
    assert loaded.generate(" Hi", raw=True, echo=True, **forced).text == " Hi t t"


def test_sampling_defaults_are_those_of_the_folder(tiny_llama, model, path, tmp_path):
    settings = {"temperature": 1.7, "top_k": 9, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.2}
    keys = [f"general.sampling.{key}" for key in ("temp", "top_k", "top_p", "min_p", "penalty_repeat")]
    folder = copy_of(tiny_llama, tmp_path / "copy")
    edit_json(folder / "generation_config.json", do_sample=True, **settings)
    file = edited_gguf(path, dict(zip(keys, settings.values(), strict=True)))
    ours, theirs, greedy = (
        each.generate([5], seed=1, max_new_tokens=40, ignore_eos=True).token_ids
        for each in (pipelines.load(file), pipelines.load(folder), model)
    )
    assert ours == theirs != greedy


@pytest.mark.parametrize(
    ("fields", "scaling"),
    [
        ({"factor": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        (
            {
                "type": "yarn",
                "factor": 4.0,
                "original_context_length": 256,
                "yarn_beta_fast": 4.0,
                "yarn_attn_factor": 0.9,
            },
            {**YARN, "beta_fast": 4, "attention_factor": 0.9},
        ),
    ],
)
def test_rope_scaling(tiny_llama, path, tmp_path, fields, scaling):
    loaded = pipelines.load(edited_gguf(path, {f"llama.rope.scaling.{key}": value for key, value in fields.items()}))
    folder = copy_of(tiny_llama, tmp_path / "copy", rope_parameters=None, rope_scaling=scaling)
    assert_close(echoed(loaded, IDS), reference.logprobs(folder, IDS))


def test_a_setting_that_is_not_followed_is_refused_until_it_is_named(path, caplog):
    pipelines.load(path)
    assert not caplog.text
    fields = {"general.sampling.mirostat": 2, "llama.logit_scale": 0.5}
    file = edited_gguf(path, fields | {"general.sampling.mirostat_tau": 5.0, "tokenizer.ggml.add_eos_token": True})
    with pytest.raises(pipelines.PipelinesError, match=r"mirostat = 2, llama.logit_scale = 0.5$"):
        pipelines.load(file)
    pipelines.load(file, ignore_setting=list(fields))
    assert "add_eos_token" in caplog.text


def test_suppressed_tokens(tiny_llama, model, path):
    banned = model.generate(IDS, max_new_tokens=8).token_ids[2:6]
    loaded = pipelines.load(edited_gguf(path, {"tokenizer.ggml.suppress_tokens": banned}))
    expected = reference.generate(tiny_llama, IDS, max_new_tokens=8, suppress_tokens=banned)
    assert loaded.generate(IDS, max_new_tokens=8).token_ids == expected


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"llama.attention.causal": False}, {}, "is_causal"),
        ({"llama.attention.head_count": [4, 2]}, {}, "head_count for each layer"),
        ({}, {"blk.0.attn_sinks.weight": (Type.F32, np.ones(4, np.float32))}, "attn_sinks"),
        ({}, {"blk.0.attn_q.weight": (Type.Q8_1, np.zeros((64, 80), np.uint8))}, "type Q8_1"),
    ],
)
def test_what_cannot_run_is_refused_by_name(path, fields, tensors, message):
    with pytest.raises(pipelines.PipelinesError, match=message):
        pipelines.load(edited_gguf(path, fields, lambda stored: stored.update(tensors)))


@pytest.mark.parametrize(("number", "name"), [(31, "Q4_0_4_4"), (144, "number 144")])
def test_a_type_that_the_reader_lacks_is_named(path, number, name):
    field = gguf.GGUFReader(path).tensors[0].field
    with path.open("r+b") as file:
        file.seek(field.offset + sum(part.nbytes for part in field.parts[:4]))
        file.write(struct.pack("<I", number))
    with pytest.raises(pipelines.PipelinesError, match=f"type {name}, which is not supported; use another quant"):
        pipelines.load(path)
