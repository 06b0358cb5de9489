"""litellm and LangChain with their defaults. They are large, so they get an environment of their own."""

import json
import os
import subprocess
import sys

import pytest

import pipelines
from tests.support import CACHE, MINILM, RERANKER
from tests.support.processes import serving

pytestmark = pytest.mark.slow
PACKAGES = "litellm==1.114.2", "langchain-openai==1.8.11", "langchain-cohere==0.6.0"
EMBEDDING = """
from langchain_openai import OpenAIEmbeddings
import openai

settings = {"model": name, "base_url": f"{url}/v1", "api_key": "none"}
try:
    OpenAIEmbeddings(**settings).embed_query("Hello world")
except openai.BadRequestError as error:
    found = [error.message, OpenAIEmbeddings(**settings, check_embedding_ctx_length=False).embed_query("Hello world")]
"""
OVERFLOW = """
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
import litellm

found, messages = [], [{"role": "user", "content": "word " * 9000}]
try:
    ChatOpenAI(model=name, base_url=f"{url}/v1", api_key="none").invoke(messages)
except ContextOverflowError:
    found.append("langchain")
for provider in ("openai", "hosted_vllm"):
    try:
        litellm.completion(f"{provider}/{name}", messages, api_base=f"{url}/v1", api_key="none")
    except litellm.ContextWindowExceededError:
        found.append(provider)
"""
RERANKING = """
from langchain_cohere import CohereRerank
import litellm

query, documents = "Where is Paris?", ["Cats purr.", "Paris is in France."]
results = [CohereRerank(model=name, base_url=url, cohere_api_key="none").rerank(documents, query)]
for provider in ("cohere", "hosted_vllm", "jina_ai"):
    results.append(litellm.rerank(f"{provider}/{name}", query, documents, api_base=url, api_key="none").results)
found = [[[each["index"], each["relevance_score"]] for each in ranked] for ranked in results]
"""


@pytest.fixture(scope="module")
def client():
    """Runs a script that has a server's `url` and `name`, and gives what it leaves in `found`."""
    folder = CACHE / "clients"
    subprocess.check_call([sys.executable, "-m", "venv", folder])
    subprocess.check_call([folder / "bin" / "pip", "install", "--quiet", *PACKAGES])
    (tokenizers,) = folder.glob("lib/*/site-packages/litellm/litellm_core_utils/tokenizers")
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "TIKTOKEN_CACHE_DIR": str(tokenizers)}
    offline |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "HF_HUB_OFFLINE": "1"}

    def run(script, server):
        program = f"import json, sys\nurl, name = sys.argv[1:]\n{script}\nprint(json.dumps(found))"
        command = folder / "bin" / "python", "-c", program, server.url, server.name
        return json.loads(subprocess.check_output(command, env=os.environ | offline).splitlines()[-1])

    return run


def test_langchains_embeddings(client, minilm):
    with serving(MINILM) as server:
        refusal, vector = client(EMBEDDING, server)
    assert "check_embedding_ctx_length=False" in refusal
    assert vector == minilm.embed("Hello world").tolist()


def test_an_overflow_raises_the_clients_own_exception(client, server):
    assert client(OVERFLOW, server) == ["langchain", "openai", "hosted_vllm"]


def test_reranking(client):
    ranked = pipelines.load(RERANKER).rerank("Where is Paris?", ["Cats purr.", "Paris is in France."])
    with serving(RERANKER) as server:
        assert client(RERANKING, server) == [[[each.index, each.relevance_score] for each in ranked]] * 4
