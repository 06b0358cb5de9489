"""Texts past a model's limit: all of one counts, in memory that does not grow with it."""

import numpy as np
import pytest
import sentence_transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import pipelines
from benchmarks.workloads import PROSE
from dataprocessing import long_texts
from pipelines.prompts.framing import Framer
from tests.support import MINILM, RERANKER, SENTIMENT, SMOL, T5, reference
from tests.support.processes import serving

REVIEW = "the box came on time and it was packed well . " * 100
ENDINGS = ["i love it , it is wonderful .", "it broke at once , it is awful ."]
PIECES = ["Grüße ", "日本語の", "🙂", " ", "\n\n", "12345", "don't", "שלום ", "a" * 30, ". ", "é"]


def windows_of(name, text, room):
    """Each word of these texts is one token."""
    words = text.split()
    assert len(reference.tokenizer(name).tokenize(text)) == len(words)
    parts = [words[start : start + room] for start in range(0, len(words), room)]
    return [" ".join(part) for part in parts], [len(part) for part in parts]


def test_a_vector_is_the_mean_of_its_windows(minilm):
    theirs, texts = sentence_transformers.SentenceTransformer(MINILM), [REVIEW + ending for ending in ENDINGS]
    vectors = minilm.embed([*texts, "It fits."])
    for text, vector in zip(texts, vectors, strict=False):
        parts, lengths = windows_of(MINILM, text, 254)
        mean = np.average(theirs.encode(parts), axis=0, weights=lengths)
        reference.assert_close(vector, mean / np.linalg.norm(mean), 1e-4)
    assert not np.allclose(vectors[0], vectors[1], atol=1e-3)
    assert np.array_equal(vectors[0], minilm.embed(texts[0]))
    reference.assert_close(minilm.embed([*texts, "It fits."], truncate=True), theirs.encode([*texts, "It fits."]), 1e-4)
    with pytest.raises(pipelines.PipelinesError, match="takes 256 tokens"):
        minilm.embed(texts, truncate=False)


def test_text_that_makes_no_tokens_may_be_of_any_length(minilm):
    gap = "\n" * 1_100_000
    assert (
        minilm.embed([f"hello world{gap}", f"hello{gap}world"]).tolist() == [minilm.embed("hello world").tolist()] * 2
    )


@pytest.mark.extra_compile
def test_a_classifier_gives_the_mean_of_its_scores():
    model, text = pipelines.load(SENTIMENT), REVIEW + ENDINGS[1]
    parts, lengths = windows_of(SENTIMENT, text, 510)
    theirs = reference.model(SENTIMENT, "AutoModelForSequenceClassification")
    scores = [
        theirs(**reference.tokenizer(SENTIMENT)(part, return_tensors="pt")).logits[0].softmax(0) for part in parts
    ]
    result = model.classify(text)
    reference.assert_close(list(result.scores.values()), np.average(scores, axis=0, weights=lengths), 1e-4)
    assert (result.truncated, model.classify(text, truncate=True).truncated) == (False, True)


def test_a_reranker_finds_an_answer_wherever_it_stands():
    model, query = pipelines.load(RERANKER), "How many people live in Berlin?"
    answer = "Berlin has a population of 3,520,031 registered inhabitants. "
    documents = [REVIEW[:at] + answer + REVIEW[at:] for at in (0, 920, 2070, len(REVIEW))]
    scores = {each.index: each.relevance_score for each in model.rerank(query, [*documents, REVIEW])}
    assert min(scores[index] for index in range(4)) > 100 * scores[4]
    (cut,) = model.rerank(query, documents[-1:], truncate=True)
    assert (cut.truncated, cut.relevance_score < 2 * scores[4]) == (True, True)


@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from(PIECES), min_size=8, max_size=60).map("".join), min_size=1, max_size=2))
def test_every_character_is_in_a_window_that_fits(minilm, texts):
    builder = minilm._pooling_builder
    framer, seen = Framer(builder.model, builder.recipe, "query: ", 24, truncate=None), []
    first_window = framer._first_window

    def noting(parts, *limit):
        segment, is_cut = first_window(parts, *limit)
        seen.extend([] if is_cut or list(parts) == ["a"] * len(parts) else [parts])
        return segment, is_cut

    framer._first_window = noting
    assert all(len(window.tokens) <= 24 for window in framer.frame(*texts).windows)
    for number, text in enumerate(texts):
        remaining = iter("".join(parts[number] for parts in seen))
        assert all(character in remaining for character in text.strip())


@pytest.mark.parametrize("name", [SMOL, MINILM, T5])
def test_parts_have_the_tokens_of_the_whole(name, monkeypatch):
    monkeypatch.setattr(long_texts, "PART_CHARACTERS", 300)
    monkeypatch.setattr(long_texts, "_MARGIN", 150)
    tokenizer, random = pipelines.load(name)._hosted.model.tokenizer, np.random.default_rng(0)
    for text in (PROSE[:5000], "".join(random.choice(PIECES[:8], 2000)), " " * 1000 + "end"):
        ids = [token for part in long_texts.tokenized_parts(tokenizer, text) for token in part.ids]
        expected = tokenizer.encode(text, add_special_tokens=False)
        assert ids == expected or (text.startswith("  ") and tokenizer.decode(ids) == tokenizer.decode(expected))


def test_each_cut_result_says_so_over_http(minilm):
    texts = ["It fits.", REVIEW]
    with serving(MINILM, "--model", RERANKER) as server:
        whole = server.client.embeddings.create(model=MINILM, input=texts).data
        assert np.array_equal(np.float32([each.embedding for each in whole]), minilm.embed(texts))
        for truncate, marks in ((None, [None, None]), (True, [None, True])):
            data = server.http("/v1/embeddings", {"input": texts, "truncate": truncate})[1]["data"]
            ranked = server.http("/v1/rerank", {"query": "Fit?", "documents": texts, "truncate": truncate})[1][
                "results"
            ]
            for results in (data, ranked):
                assert [each.get("truncated") for each in sorted(results, key=lambda each: each["index"])] == marks


def test_scoring_holds_a_few_windows_and_reads_ahead_only_so_far(tiny_llama, monkeypatch):
    model, text = pipelines.load(tiny_llama, max_length=64), PROSE[:6000] + "Żółw 🙂"
    expected = model.score(text)
    assert len(model._model.cache.primary.pool._idle) == 0
    assert model._model.cache.hidden.any(axis=1).sum() <= 2048
    for module in (long_texts, pipelines.prompts.requests):
        monkeypatch.setattr(module, "PART_CHARACTERS", 500)
    assert model.score(text) == expected
    assert next(model._builder.echoed(text * 2000)) == next(model._builder.echoed(text))
