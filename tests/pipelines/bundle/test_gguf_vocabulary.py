"""Tokenizers that are rebuilt from GGUF files, against llama.cpp's expected ids and Mistral's own vocabulary."""

import base64
import importlib
import json
import random

import gguf
import pytest
from tokenizers import Tokenizer

from architectures.errors import CheckpointError
from architectures.weights.gguf.file import GGUFFile
from pipelines.checkpoints.gguf_vocabulary import read_gguf_vocabulary
from tests.support.packages import llama_cpp_vocabularies, tekken_packages

VOCABULARIES = [
    "command-r",
    "deepseek-coder",
    "deepseek-llm",
    "falcon",
    "gemma-4",
    "gpt-2",
    "llama-bpe",
    "llama-spm",
    "mpt",
    "phi-3",
    "qwen2",
    "qwen35",
    "refact",
    "starcoder",
]
SEPARATOR = "\n__ggml_vocab_test__\n"
SYMBOLS = gguf.vocab.bytes_to_unicode()


def tokenizer_of(path):
    """As a bundle keeps it."""
    vocabulary, _ = read_gguf_vocabulary(GGUFFile(path))
    return Tokenizer.from_str(vocabulary.tokenizer.to_str())


def written(path, pre, tokens, merges, *, special=1, add_bos=None):
    """A file whose first tokens are special. The last of those is its BOS token."""
    out = gguf.GGUFWriter(path, "llama")
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(pre)
    out.add_token_list([*(f"<SPECIAL_{index}>" for index in range(special)), *tokens])
    out.add_token_types([gguf.TokenType.CONTROL] * special + [gguf.TokenType.NORMAL] * len(tokens))
    out.add_token_merges(merges)
    out.add_bos_token_id(special - 1)
    if add_bos is not None:
        out.add_add_bos_token(add_bos)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return path


def cases_of(name):
    path = llama_cpp_vocabularies() / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    return path, {text: [int(each) for each in line.split()] for text, line in zip(texts, lines, strict=True)}


@pytest.mark.slow
@pytest.mark.parametrize("name", VOCABULARIES)
def test_the_ids_that_llama_cpp_expects(name, monkeypatch):
    others = "command-r", "falcon", "gemma4", "gpt2", "mpt", "phi3", "refact", "starcoder2"
    monkeypatch.setattr("architectures.weights.gguf.file.FAMILIES", ("llama", "qwen2", *others))
    monkeypatch.setattr(GGUFFile, "setting", lambda *_: 0)  # Gemma's model has experts.
    path, expected = cases_of(name)
    tokenizer = tokenizer_of(path)
    assert len(expected) > 40
    assert {text: tokenizer.encode(text, add_special_tokens=False).ids for text in expected} == expected
    assert [tokenizer.decode(ids) for ids in expected.values()] == list(expected)
    if name == "gemma-4":  # llama.cpp takes a run of line breaks whole, so the merges must arrive there too.
        runs = [token for token in tokenizer.get_vocab() if set(token) == {"\n"}]
        assert [tokenizer.encode(run, add_special_tokens=False).tokens for run in runs] == [[run] for run in runs]


@pytest.mark.slow
def test_only_the_wordpiece_vocabulary_is_left_out():
    found = {path.name.removeprefix("ggml-vocab-") for path in llama_cpp_vocabularies().glob("*.inp")}
    assert found == {f"{name}.gguf.inp" for name in (*VOCABULARIES, "bert-bge")}


@pytest.mark.slow
def test_tekken_as_mistral_runs_it(tmp_path, monkeypatch):
    folder = tekken_packages()
    monkeypatch.syspath_prepend(folder)
    tekken = json.loads((folder / "mistral_common" / "data" / "tekken_240718.json").read_bytes())
    config = tekken["config"]
    special = config["default_num_special_tokens"]
    used = tekken["vocab"][: config["default_vocab_size"] - special]
    ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] for entry in used}
    tiktoken = importlib.import_module("tiktoken")
    theirs = tiktoken.Encoding("tekken", pat_str=config["pattern"], mergeable_ranks=ranks, special_tokens={})

    spelled = {token: "".join(SYMBOLS[byte] for byte in token) for token in ranks}
    merges = [
        f"{spelled[token[:cut]]} {spelled[token[cut:]]}"
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    ours = tokenizer_of(written(tmp_path / "a.gguf", "tekken", list(spelled.values()), merges, special=special))

    pieces = [token.decode(errors="ignore") for token in ranks]
    rng = random.Random(0)
    texts = ["HTTPServer getURLs ÉCOLEÉté ПриветМир", "a/b//\n/c ;\r\n\r\n 12345", "re\u0301sume\u0301 हिन्दी ǅa"]
    texts += ["".join(rng.choices(pieces, k=12)) for _ in range(2000)]
    for text in texts:
        assert ours.encode(text).ids == [special - 1, *(special + rank for rank in theirs.encode(text))], text


@pytest.mark.parametrize(
    ("pre", "add_bos", "expected"),
    [
        ("llama3", None, ["<SPECIAL_0>", "abc", "12"]),
        ("llama3", False, ["abc", "12"]),
        ("pixtral", None, ["<SPECIAL_0>", "abc", "1", "2"]),
        ("glm4", None, ["abc", "12"]),
        ("smaug-bpe", None, ["ab", "c", "12"]),
        ("olmo", True, ["<SPECIAL_0>", "ab", "c", "12"]),
        ("megrez", None, ["ab", "c", "1", "2"]),
        ("minerva-7b", None, ["ab", "c", "1", "2"]),
    ],
)
def test_a_name_decides_on_digits_whole_words_and_the_first_token(tmp_path, pre, add_bos, expected):
    tokens = [*SYMBOLS.values(), "ab", "abc", "12"]  # No merge makes "abc".
    path = written(tmp_path / "a.gguf", pre, tokens, ["a b", "1 2"], add_bos=add_bos)
    assert tokenizer_of(path).encode("abc12").tokens == expected


def test_a_name_may_stand_for_pieces_that_are_not_bytes(tmp_path):
    tokens = ["a", "▁", "▁a", "\n", "a\n", "<0xC3>", "<0xA9>"]
    tokenizer = tokenizer_of(written(tmp_path / "a.gguf", "gemma4", tokens, ["a \n", "▁ a"]))
    assert tokenizer.encode("a a\né").tokens == ["<SPECIAL_0>", "a", "▁a", "\n", "<0xC3>", "<0xA9>"]


def test_an_unknown_name_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"'invented' is not supported; these are: .*tekken"):
        tokenizer_of(written(tmp_path / "a.gguf", "invented", ["a", "b", "ab"], ["a b"]))
