"""Encoders against transformers and sentence-transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import pipelines
from benchmarks.workloads import PROSE, mixed_texts
from pipelines.models.pooling import Segment
from tests.support import MINILM, MODERNBERT, RERANKER, reference
from tests.support.adapters import adapter
from tests.support.checkpoints import copy_of, edit_json, random_ids, tiny
from tests.support.reference import assert_close

TEXTS = ["A cat sits on the mat.", "", " ", "  Größe, 東京 and 😀 ", PROSE[:4000]]


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def tiny_bert(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("bert"), "bert", auto="AutoModel")


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        *slow("sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"),
        *slow("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    ],
)
def test_vectors(name):
    assert_close(pipelines.load(name).embed(TEXTS, truncate=True), SentenceTransformer(name).encode(TEXTS), 1e-4)


@pytest.mark.parametrize(
    "name", slow("FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "distilbert/distilbert-base-uncased")
)
def test_hidden_states(name):
    segments = [reference.tokenizer(name).encode(text, truncation=True, max_length=512) for text in TEXTS]
    for ids, states in zip(segments, pipelines.load(name).text_encoder().encode(segments), strict=True):
        assert_close(states, reference.hidden_states(name, ids))


@pytest.mark.parametrize(
    "family", ["roberta", "xlm-roberta", "distilbert", pytest.param("mpnet", marks=pytest.mark.extra_compile)]
)
@pytest.mark.extra_compile
def test_a_masked_language_model_runs_as_its_encoder(tmp_path, family):
    loaded = pipelines.load(tiny(tmp_path, family, auto="AutoModelForMaskedLM"))
    segments = [random_ids(512), [0, 7, 1, 9, 2]]
    for ids, states in zip(segments, loaded.text_encoder().encode(segments), strict=True):
        assert_close(states, reference.hidden_states(tmp_path, ids))
    first = reference.hidden_states(tmp_path, loaded.tokenize("Hi"))[0]
    assert_close(loaded.embed("Hi"), first / np.linalg.norm(first), 1e-4)


@pytest.mark.parametrize("strategy", ["continuous", *slow("naive")])
@pytest.mark.parametrize("family", ["modernbert", "nomic_bert"])
@pytest.mark.extra_compile
def test_an_encoder_with_rope(tmp_path, family, strategy):
    loaded = pipelines.load(tiny(tmp_path, family, auto="AutoModelForMaskedLM"), cache_strategy=strategy)
    segments = [random_ids(1100), random_ids(24), [0]]
    together = loaded.text_encoder().encode(segments)
    for ids, states in zip(segments, together, strict=True):
        assert_close(states, reference.hidden_states(tmp_path, ids))
    assert strategy == "naive" or np.array_equal(loaded.text_encoder().encode(segments[1:2])[0], together[1])


@pytest.mark.parametrize(
    ("family", "without"),
    [
        ("modernbert", {"local_attention": 48}),
        ("modernbert", {"layer_types": ["sliding_attention"] * 4}),
        ("modernbert", {"rope_parameters": None, "local_rope_theta": 160000.0}),
        ("nomic_bert", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
    ],
)
def test_each_feature_shows_in_the_states(tmp_path, family, without):
    folder = tiny(tmp_path / "whole", family, auto="AutoModel")
    states = [
        reference.hidden_states(each, random_ids(200))
        for each in (folder, copy_of(folder, tmp_path / "copy", **without))
    ]
    assert np.abs(states[0] - states[1]).max() > 0.02


@pytest.mark.slow
def test_modernbert():
    loaded = pipelines.load(MODERNBERT)
    segments = [reference.tokenizer(MODERNBERT).encode(text) for text in TEXTS]
    assert [loaded.tokenize(text) for text in TEXTS] == segments
    for ids, states in zip(segments, loaded.text_encoder().encode(segments), strict=True):
        assert_close(states, reference.hidden_states(MODERNBERT, ids))


def test_reranking():
    loaded, theirs = pipelines.load(RERANKER), CrossEncoder(RERANKER, activation_fn=torch.nn.Sigmoid())
    documents = ["Berlin has 3.7 million people.", "Python has types.", PROSE[:3000], ""]
    for query in ("How many people live in Berlin?", PROSE[:1500], PROSE[500:4000]):
        expected = theirs.predict([(query, document) for document in documents])
        ranked = loaded.rerank(query, documents, truncate=True)
        assert [each.index for each in ranked] == np.argsort(-expected).tolist()
        assert_close([each.relevance_score for each in ranked], np.sort(expected)[::-1], 1e-4)
    with pytest.raises(pipelines.PipelinesError, match="cross-encoder"):
        loaded.embed("Hi")


def test_same_bits_in_any_batch(minilm):
    texts = mixed_texts(40)
    alone = pipelines.load(MINILM, threads=1)
    assert np.array_equal(minilm.embed(texts), [alone.embed(text) for text in texts])


def test_only_the_rows_that_a_head_reads_pass_the_last_layer(minilm, tmp_path):
    model, ids = minilm._hosted.model, [random_ids(length) for length in (40, 1, 9, 70)]
    adapted = minilm.with_adapter(adapter(MINILM, tmp_path, auto="AutoModel", size=0.05))
    whole = [Segment(each, adapter=adapted._adapter if number % 2 else None) for number, each in enumerate(ids)]
    cut = [replace(each, needed=needed) for each, needed in zip(whole, (1, 3, None, 2), strict=True)]
    found = model.execute(cut)
    assert [len(states) for states in found] == [1, 1, 9, 2]
    for states, expected in zip(found, model.execute(whole), strict=True):
        assert np.array_equal(states, expected[: len(states)])
    for loaded in (minilm, adapted):
        firsts = [states[0] for states in loaded.text_encoder().encode(ids)]
        assert np.array_equal(loaded.embed(ids, pooling="cls", normalize=False), firsts)


def test_the_limit_is_the_references(minilm):
    assert minilm.max_length == 256
    with pytest.raises(pipelines.PipelinesError, match="takes 256"):
        minilm.embed(TEXTS, truncate=False)
    assert minilm.embed([]).shape == (0, 384)


@pytest.mark.parametrize("mode", ["cls", "mean", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"])
@pytest.mark.extra_compile
def test_pooling_dense_layers_and_prompts(tiny_bert, tmp_path, mode):
    torch.manual_seed(0)
    pooling = modules.Pooling(64, mode, include_prompt=mode not in ("mean", "cls"))
    stack = [
        modules.Transformer(str(tiny_bert), max_seq_length=40),
        pooling,
        modules.Dense(64, 24),
        modules.Normalize(),
    ]
    theirs = SentenceTransformer(modules=stack, prompts={"query": "query: "})
    theirs.save(str(tmp_path), create_model_card=False)
    loaded, texts = pipelines.load(tmp_path), ["in the end", PROSE[:300]]
    for name in (None, "query"):
        assert_close(loaded.embed(texts, prompt_name=name, truncate=True), theirs.encode(texts, prompt_name=name), 1e-4)
    with pytest.raises(pipelines.PipelinesError, match="not before token ids"):
        loaded.embed([[5, 6]], prompt_name="query")


@pytest.mark.extra_compile
def test_overrides(tiny_bert):
    loaded = pipelines.load(tiny_bert)
    states = reference.hidden_states(tiny_bert, loaded.tokenize("in the end"))
    for pooling, expected in {"mean": states.mean(0), "max": states.max(0), "last": states[-1]}.items():
        assert_close(loaded.embed("in the end", pooling=pooling, normalize=False), expected, 1e-4)
    assert_close(loaded.embed("in the end", dimensions=5), states[0, :5] / np.linalg.norm(states[0, :5]), 1e-4)


def test_an_unknown_module_is_refused_by_name(tmp_path):
    tiny(tmp_path, "bert", auto="AutoModel")
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.LSTM", "path": "1"}]))
    with pytest.raises(pipelines.PipelinesError, match="LSTM"):
        pipelines.load(tmp_path)
    edit_json(tmp_path / "config.json", position_embedding_type="relative_key")
    with pytest.raises(pipelines.PipelinesError, match="relative_key"):
        pipelines.load(tmp_path)
