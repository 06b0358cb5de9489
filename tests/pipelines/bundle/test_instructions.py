"""Limiting the graphs to AVX2."""

import json

import pytest

import pipelines
from pipelines.system import processor
from tests.support import reference
from tests.support.checkpoints import random_ids
from tests.support.reference import assert_close, echoed


@pytest.mark.parametrize(
    ("features", "kept", "target"),
    [
        ("avx avx2 fma sse4a", "avx avx2 fma sse4a", None),
        ("avx avx2 sse4a avx512f avx512_vnni gfni", "avx avx2 sse4a", "znver3"),
        ("avx avx2 avx_vnni amx_tile", "avx avx2", "broadwell"),
    ],
)
def test_the_limit_leaves_out_what_came_after_avx2(monkeypatch, features, kept, target):
    monkeypatch.setattr(processor, "processor", lambda: ("x86_64-linux", frozenset(features.split())))
    monkeypatch.setenv("PIPELINES_INSTRUCTIONS", "avx2")
    assert (processor.allowed_features(), processor.cpu_target()) == (set(kept.split()), target)


@pytest.mark.parametrize(("limit", "message"), [("sse", "set it to avx2"), ("avx2", "which this processor lacks")])
def test_a_limit_that_cannot_be_followed_is_refused(tiny_llama, monkeypatch, limit, message):
    monkeypatch.setattr(processor, "processor", lambda: ("aarch64-linux", frozenset(["asimd"])))
    monkeypatch.setenv("PIPELINES_INSTRUCTIONS", limit)
    with pytest.raises(pipelines.PipelinesError, match=message):
        pipelines.load(tiny_llama)


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in processor.processor()[1], reason="needs AVX2")
def test_a_bundle_for_avx2(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINES_INSTRUCTIONS", "avx2")
    pipelines.export(tiny_llama, tmp_path / "bundle")
    assert "avx512f" not in json.loads((tmp_path / "bundle" / "manifest.json").read_text())["graphs"]["cpu_features"]
    ids = random_ids(40)
    assert_close(echoed(pipelines.load(tmp_path / "bundle"), ids), reference.logprobs(tiny_llama, ids))
