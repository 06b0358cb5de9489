"""Sequence classification against transformers' pipeline."""

import numpy as np
import pytest
import transformers

import pipelines
from benchmarks.workloads import PROSE
from tests.support import RERANKER, SENTIMENT, reference
from tests.support.checkpoints import copy_of, tiny
from tests.support.reference import assert_close

AUTO = "AutoModelForSequenceClassification"
TEXTS = ["A fine film.", "Dull, and far too long.", PROSE[:4000]]
PAIRS = [("It rains.", "The street is wet."), (PROSE[:3000], PROSE[3000:3100])]
LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}

pytestmark = pytest.mark.extra_compile


def assert_classifies_alike(name, *, pairs=True):
    loaded = pipelines.load(name, max_length=200)
    theirs = transformers.pipeline("text-classification", str(name), top_k=None, truncation=True, max_length=200)
    items = TEXTS + PAIRS * pairs
    for item, found in zip(items, loaded.classify(items, truncate=True), strict=True):
        (ranked,) = theirs([item if isinstance(item, str) else {"text": item[0], "text_pair": item[1]}])
        assert found.label == ranked[0]["label"]
        assert_close([found.scores[each["label"]] for each in ranked], [each["score"] for each in ranked], 1e-4)
        assert found == loaded.classify([item], truncate=True)[0]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", LABELS),
        ("bert", {**LABELS, "problem_type": "multi_label_classification"}),
        ("bert", {**LABELS, "problem_type": "regression"}),
        ("bert", {"num_labels": 1}),
        ("roberta", LABELS),
        pytest.param("mpnet", LABELS, marks=pytest.mark.extra_compile),
        ("distilbert", LABELS),
        ("nomic_bert", LABELS),
        ("modernbert", LABELS),
        ("modernbert", {**LABELS, "classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True}),
        ("modernbert", {**LABELS, "classifier_activation": "silu"}),
        ("qwen3", LABELS),
    ],
)
def test_family(tmp_path, family, settings, caplog):
    assert_classifies_alike(tiny(tmp_path, family, auto=AUTO, **settings))
    assert "not used" not in caplog.text


@pytest.mark.parametrize("name", [pytest.param(SENTIMENT, marks=pytest.mark.slow), RERANKER])
def test_real_weights(name):
    assert_classifies_alike(name)


def test_a_classifier_still_embeds_even_without_its_head(tmp_path):
    folder = tiny(tmp_path / "whole", "bert", auto=AUTO, **LABELS)
    headless = copy_of(folder, tmp_path / "copy", tensors=lambda weights: weights.pop("classifier.weight"))
    for loaded in map(pipelines.load, (folder, headless)):
        first = reference.hidden_states(folder, loaded.tokenize("Hi"))[0]
        assert_close(loaded.embed("Hi"), first / np.linalg.norm(first), 1e-4)
    with pytest.raises(pipelines.PipelinesError, match="no sequence classification head"):
        loaded.classify("Hi")


def test_labels_survive_an_export_and_stay_distinct(tmp_path):
    folder = tiny(tmp_path / "checkpoint", "bert", auto=AUTO, id2label={0: "a", 1: "a", 2: "b"})
    pipelines.export(folder, tmp_path / "bundle")
    found = pipelines.load(tmp_path / "bundle").classify("Hi")
    assert found == pipelines.load(folder).classify("Hi")
    assert list(found.scores) == ["a (0)", "a (1)", "b (2)"]


@pytest.mark.parametrize("texts", [5, None, [5], [("a",)], [("a", "b", "c")], [("a", 5)], {"text": "a"}])
def test_what_is_no_text_or_pair_is_refused(texts):
    with pytest.raises(pipelines.PipelinesError, match="text"):
        pipelines.load(RERANKER).classify(texts)
