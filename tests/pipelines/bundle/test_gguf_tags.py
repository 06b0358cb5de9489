"""Which file `owner/repo:TAG` means. `test_download.py` takes such names to a hub."""

from pathlib import Path

import pytest

from pipelines import PipelinesError
from pipelines.checkpoints.gguf_tags import choose_tagged, draft_file_for, gguf_models
from pipelines.checkpoints.source import Source, covers

FILES = [
    "README.md",
    "model.Q4_K_M.gguf",
    "model-q5_k_m.gguf",
    "model_q6_k.gguf",
    "model-Q4_0_4_4.gguf",
    "model-IQ4_XS-imatrix.gguf",
    "model-BF16.gguf",
    "model-f32.Q3_K_S.gguf",
    "model-Q2_K_XL.gguf",
    "model-UD-Q2_K_XL.gguf",
    "model-UD-Q4_K_XL.gguf",
    "big/model-Q8_0-00002-of-00002.gguf",
    "big/model-Q8_0-00001-of-00002.gguf",
    "TQ1_0/model.gguf",
    "small-Q5_0.gguf",
    "large-Q5_0.gguf",
    "mmproj-F16.gguf",
    "model.mmproj-Q8_0.gguf",
    "model-bf16.imatrix.gguf",
    "imatrix-Q4_K_M.gguf",
    "mtp-model-Q4_K_M.gguf",
    "MTP/mtp-model-F16.gguf",
]


def chosen(tag, files=FILES):
    return str(choose_tagged(gguf_models(files), "owner/repo", tag))


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "model.Q4_K_M.gguf"),
        ("q4_k_m", "model.Q4_K_M.gguf"),
        ("Q5_K_M", "model-q5_k_m.gguf"),
        ("Q6_K", "model_q6_k.gguf"),
        ("Q4_0_4_4", "model-Q4_0_4_4.gguf"),
        ("IQ4_XS", "model-IQ4_XS-imatrix.gguf"),
        ("bf16", "model-BF16.gguf"),
        ("Q3_K_S", "model-f32.Q3_K_S.gguf"),
        ("Q2_K_XL", "model-Q2_K_XL.gguf"),
        ("UD-Q2_K_XL", "model-UD-Q2_K_XL.gguf"),
        ("Q4_K_XL", "model-UD-Q4_K_XL.gguf"),
        ("Q8_0", "big/model-Q8_0-00001-of-00002.gguf"),
        ("TQ1_0", "TQ1_0/model.gguf"),
        ("small-q5_0", "small-Q5_0.gguf"),
        ("large", "large-Q5_0.gguf"),
    ],
)
def test_a_tag_chooses_its_file(tag, file):
    assert chosen(tag) == file


@pytest.mark.parametrize("tag", ["Q4_K", "Q4_0", "F16", "F32", "Q4_XS", "K_M", "UD-Q4_K_M", "00001", "mmproj", "gguf"])
def test_a_tag_that_no_model_has_gets_the_list(tag):
    tags = "BF16, IQ4_XS, Q2_K_XL, Q3_K_S, Q4_0_4_4, Q4_K_M, Q5_0, Q5_K_M, Q6_K, Q8_0, TQ1_0, UD-Q2_K_XL, UD-Q4_K_XL"
    with pytest.raises(PipelinesError, match=f"no GGUF file with the tag {tag}; it has: {tags}$"):
        chosen(tag)


def test_several_files_or_none_at_all():
    with pytest.raises(PipelinesError, match=r"several .*: large-Q5_0\.gguf, small-Q5_0\.gguf; "):
        chosen("Q5_0")
    with pytest.raises(PipelinesError, match="has no GGUF model"):
        chosen("F16", ["model.safetensors", "mmproj-F16.gguf"])


@pytest.mark.parametrize(
    ("model", "draft"),
    [
        ("big-4B-Q4_K_M.gguf", "MTP/mtp-big-4B-Q8_0.gguf"),
        ("Q2_K/big-4B-UD-Q2_K_XL-00001-of-00002.gguf", "MTP/mtp-big-4B-Q8_0.gguf"),
        ("big-4B-it.Q4_0.gguf", "mtp-big-4B-it.gguf"),
        ("big-40B-Q4_K_M.gguf", None),
        ("small-Q4_K_M.gguf", None),
    ],
)
def test_an_mtp_file_goes_with_the_model_that_it_is_named_after(model, draft):
    files = ["mtp-big-4B-BF16.gguf", "MTP/mtp-big-4B-Q8_0.gguf", "mtp-big-4B-it.gguf", "mtp-small.txt", model]
    assert draft_file_for(Path(model), map(Path, files)) == (draft and Path(draft))


def test_each_tag_has_one_identity():
    names = "a/b:Q8_0", "a/b:q8_0", "a/b:Q4_0", "a/b"
    upper, lower, other, bare = (Source.parse(name, None, []).identity("c") for name in names)
    assert upper == lower
    assert upper not in (other, bare)


def test_the_names_that_clear_a_tag_from_the_cache():
    names = "a/b:Q8_0", "a/b:q8_0", "a/b", "a/b:Q4_0", "a/c:Q8_0", "a/c"
    assert [covers(name, "a/b:Q8_0") for name in names] == [True, True, True, False, False, False]
    assert not covers("a/b:Q8_0", "a/b")


def test_a_path_with_a_colon_stays_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner" / "repo:Q4_0").mkdir(parents=True)
    source = Source.parse("owner/repo:Q4_0", None, [])
    assert (source.local, source.tag) == (tmp_path / "owner" / "repo:Q4_0", None)


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("owner/repo:Q4_0", ["a.gguf"], "whose tag chooses the weight file"),
        ("owner/repo:", [], "neither a path"),
        ("owner/repo:Q4_0:Q8_0", [], "neither a path"),
        ("here:Q4_0", [], "here is on this machine"),
    ],
)
def test_a_misplaced_tag_is_refused(tmp_path, monkeypatch, name, weights, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(PipelinesError, match=message):
        Source.parse(name, None, weights)
