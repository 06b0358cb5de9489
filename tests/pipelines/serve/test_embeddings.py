from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer

import pipelines
from benchmarks.workloads import PROSE, mixed_texts
from tests.support import MINILM, RERANKER
from tests.support.processes import as_results, serving, serving_here
from tests.support.reference import assert_close


@pytest.fixture(scope="module")
def server():
    with serving(MINILM) as running:
        yield running


def embed(server, texts, **options):
    data = server.client.embeddings.create(model=MINILM, input=texts, **options).data
    assert [each.index for each in data] == list(range(len(data)))
    return [each.embedding for each in data]


@pytest.mark.parametrize("texts", [["Hello"], [" "], [""], ["a", "", "b"], ["Hi", PROSE[:4000]]])
def test_both_formats_give_the_librarys_vectors(server, minilm, texts):
    assert embed(server, texts) == embed(server, texts, encoding_format="float") == minilm.embed(texts).tolist()


def test_ids_dimensions_and_cuts(server, minilm):
    whole = minilm.embed("Hello")
    assert embed(server, minilm.tokenize("Hello")) == [whole.tolist()]
    assert embed(server, "Hello", dimensions=8)[0] == pytest.approx(whole[:8] / np.linalg.norm(whole[:8]), abs=1e-6)
    assert server.http("/v1/embeddings", {"input": PROSE[:4000], "truncate": True})[2]["X-Truncated-Inputs"] == "1"
    for body in ({"input": []}, {"input": "a", "dimensions": 385}, {"input": PROSE[:4000], "truncate": False}):
        assert server.http("/v1/embeddings", body)[0] == 400


@pytest.mark.parametrize("ids", [[9906, 1917], [101, 7592], [101, 99999, 102], [[101, 102], [9906]]])
def test_another_tokenizers_ids_are_refused(server, ids):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embed(server, ids)


def test_concurrent_requests_give_the_same_bits(server, minilm):
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(lambda text: embed(server, text)[0], mixed_texts(48)))
    assert found == minilm.embed(mixed_texts(48)).tolist()


def test_routes_that_do_not_fit(server):
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        server.complete("Hi")
    assert server.http("/v1/rerank", {"query": "a", "documents": ["b"]})[0] == 400
    assert "cannot classify" in server.http("/classify", {"input": "a"})[1]["error"]["message"]


def test_rerank():
    query, documents = "How many people live in Berlin?", [PROSE[:3000], "Berlin has 3.7 million people.", "Berlin."]
    with serving_here(RERANKER) as server:
        results = server.http("/v1/rerank", {"query": query, "documents": documents, "top_n": 2})[1]["results"]
        body = {"query": query, "documents": [{"text": text} for text in documents], "return_documents": True}
        others = [server.http(path, body | {"top_n": 2})[1]["results"] for path in ("/v2/rerank", "/rerank")]
        (cut,) = server.http("/rerank", {"query": query, "documents": documents[1:2], "max_tokens_per_doc": 2})[1][
            "results"
        ]
    ranker = pipelines.load(RERANKER)
    assert results == as_results(ranker.rerank(query, documents)[:2])
    assert results[0]["index"] == 1
    assert others == [[{**each, "document": {"text": documents[each["index"]]}} for each in results]] * 2
    assert [cut] == as_results(ranker.rerank(query, ["Berlin has"]))


def test_coheres_and_jinas_fields_choose_the_models_prompts(tmp_path):
    theirs = SentenceTransformer(MINILM, prompts={"query": "query: ", "document": "passage: "})
    theirs.save(str(tmp_path), create_model_card=False)
    query, document, plain = theirs.encode_query(["Hi"]), theirs.encode_document(["Hi"]), theirs.encode(["Hi"])
    with serving_here(tmp_path) as server:
        for purpose, expected in (("search_query", query), ("search_document", document), ("clustering", plain)):
            body = {"texts": ["Hi"], "input_type": purpose}
            assert_close(server.http("/v1/embed", body)[1]["embeddings"], expected, 1e-4)
            assert_close(server.http("/v2/embed", body)[1]["embeddings"]["float"], expected, 1e-4)
        for task, expected in (("retrieval.query", query), ("retrieval.passage", document)):
            body = {"input": [{"text": "Hi"}], "task": task, "normalized": True, "embedding_type": "float"}
            assert_close([server.http("/v1/embeddings", body)[1]["data"][0]["embedding"]], expected, 1e-4)
        for path, body, message in (
            ("/v2/embed", {"texts": ["Hi"], "input_type": "image"}, "input_type must be one of"),
            ("/v2/embed", {"texts": ["Hi"], "embedding_types": ["int8"]}, "must be 'float' or 'base64'"),
            ("/v2/embed", {"texts": [PROSE[:9000]], "truncate": "NONE"}, "too long"),
            ("/v1/embeddings", {"input": "Hi", "encoding_type": "binary"}, "vectors are float32"),
            ("/v1/embeddings", {"input": "Hi", "task": "query", "prompt_name": "query"}, "does not go with"),
        ):
            assert message in server.http(path, body)[1]["error"]["message"]
