"""litellm, LangChain, LlamaIndex, Cohere and the agent frameworks. They are large, so they are installed apart."""

import json
import os
import subprocess
import sys

import pytest

import pipelines
from tests.support import CACHE, GRANITE, MINILM, RERANKER, SMOL
from tests.support.agents import TASK
from tests.support.processes import serving

pytestmark = pytest.mark.slow
PACKAGES = "litellm==1.114.2", "langchain-openai==1.8.11", "langchain-cohere==0.6.0"
PACKAGES += "langchain-community==0.4.2", "llama-index-embeddings-openai-like==0.4.0"
PACKAGES += "llama-index-embeddings-cohere==0.9.0", "llama-index-postprocessor-cohere-rerank==0.10.0"
PACKAGES += "llama-index-embeddings-jinaai==0.7.0", "llama-index-postprocessor-jinaai-rerank==0.6.0"
AGENT_PACKAGES = (
    "pydantic-ai-slim[openai,anthropic]==2.84.0",
    "openai-agents==0.30.0",
    "langchain==1.7.1",
    "langchain-openai==1.8.11",
)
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

import cohere
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.postprocessor import cohere_rerank, jinaai_rerank

for kind in (cohere.Client, cohere.ClientV2):
    ranked = kind(api_key="none", base_url=url).rerank(model=name, query=query, documents=documents).results
    found.append([[each.index, each.relevance_score] for each in ranked])
nodes = [NodeWithScore(node=TextNode(text=text)) for text in documents]
for kind, base in ((cohere_rerank.CohereRerank, url), (jinaai_rerank.JinaRerank, f"{url}/v1")):
    ranked = kind(model=name, base_url=base, api_key="none").postprocess_nodes(nodes, query_str=query)
    found.append([[documents.index(each.text), each.score] for each in ranked])
"""
OTHER_EMBEDDERS = """
import cohere, litellm
from langchain_cohere import CohereEmbeddings
from langchain_community.embeddings import jina
from llama_index.embeddings.cohere import CohereEmbedding
from llama_index.embeddings.jinaai import JinaEmbedding
from llama_index.embeddings.openai_like import OpenAILikeEmbedding

text, key = "Hello world", {"api_key": "none"}
asked = {"model": name, "texts": [text], "input_type": "search_query"}
found = [
    cohere.Client(base_url=url, **key).embed(**asked).embeddings[0],
    cohere.ClientV2(base_url=url, **key).embed(**asked, embedding_types=["float"]).embeddings.float_[0],
    CohereEmbeddings(model=name, base_url=url, cohere_api_key="none").embed_query(text),
    CohereEmbedding(model_name=name, base_url=url, **key).get_query_embedding(text),
    OpenAILikeEmbedding(model_name=name, api_base=f"{url}/v1", **key).get_query_embedding(text),
]
for provider, base in (("openai", "/v1"), ("hosted_vllm", "/v1"), ("jina_ai", "/v1"), ("cohere", "/v2/embed")):
    found.append(litellm.embedding(f"{provider}/{name}", [text], api_base=url + base, **key).data[0]["embedding"])
# These two have no argument for the address.
jina.JINA_API_URL = f"{url}/v1/embeddings"
found.append(jina.JinaEmbeddings(model_name=name, jina_api_key="none").embed_query(text))
embedder = JinaEmbedding(model=name, task="retrieval.query", **key)
embedder._api.api_url = f"{url}/v1/embeddings"
found.append(embedder.get_query_embedding(text))
"""
SEARCH = f"""
from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

openai = dict(base_url=url + "/v1", api_key="none")
texts = ["Cats purr.", "The kettle costs 23 euros.", "The lamp costs 40 euros.", "Paris is in France."]
embedder = OpenAIEmbeddings(model={MINILM!r}, check_embedding_ctx_length=False, **openai)
store = InMemoryVectorStore.from_texts(texts, embedder)
question = "How much does the kettle cost?"
reranker = CohereRerank(model={RERANKER!r}, base_url=url, cohere_api_key="none", top_n=1)
(best,) = reranker.compress_documents(store.similarity_search(question, k=3), question)
answer = ChatOpenAI(model={SMOL!r}, temperature=0, **openai).invoke(best.page_content + " " + question)
found = [best.page_content, answer.text]
"""
AGENT = f"""
import asyncio
task, found, calls = {TASK!r}, [], []

def get_city(person: str) -> str:
    "Get the city where a person lives."
    calls.append(person)
    return '{{"city": "Lisbon"}}'

def get_temperature(city: str) -> str:
    "Get the current temperature in a city."
    calls.append(city)
    return '{{"celsius": 23}}'

def note(answer):
    found.append([calls.copy(), answer])
    calls.clear()
"""
PYDANTIC_AI = """
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

async def main():
    provider = OpenAIProvider(base_url=f"{url}/v1", api_key="none")
    models = [kind(name, provider=provider) for kind in (OpenAIChatModel, OpenAIResponsesModel)]
    for model in [*models, AnthropicModel(name, provider=AnthropicProvider(base_url=url, api_key="none"))]:
        agent = Agent(model, tools=[get_city, get_temperature], model_settings={"temperature": 0})
        note((await agent.run(task)).output)
        async with agent.run_stream(task) as stream:
            note(await stream.get_output())

asyncio.run(main())
"""
OPENAI_AGENTS = """
import agents, openai

async def main():
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
    tools, settings = [*map(agents.function_tool, (get_city, get_temperature))], agents.ModelSettings(temperature=0)
    for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        agent = agents.Agent("helper", model=kind(name, client), tools=tools, model_settings=settings)
        note((await agents.Runner.run(agent, task)).final_output)
        stream = agents.Runner.run_streamed(agent, task)
        async for _ in stream.stream_events():
            pass
        note(stream.final_output)

asyncio.run(main())
"""
LANGCHAIN = """
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

for responses in (False, True):
    for streams in (False, True):
        settings = {"use_responses_api": responses, "streaming": streams, "temperature": 0}
        model = ChatOpenAI(model=name, base_url=f"{url}/v1", api_key="none", **settings)
        state = create_agent(model, [get_city, get_temperature]).invoke({"messages": [("user", task)]})
        note(str(state["messages"][-1].text))
"""


def environment(name, packages):
    """Runs a script that has a server's `url` and `name`, and gives what it leaves in `found`."""
    folder = CACHE / name
    subprocess.check_call([sys.executable, "-m", "venv", folder])
    subprocess.check_call([folder / "bin" / "pip", "install", "--quiet", *packages])
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    for tokenizers in folder.glob("lib/*/site-packages/litellm/litellm_core_utils/tokenizers"):
        offline["TIKTOKEN_CACHE_DIR"] = str(tokenizers)
    offline |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "HF_HUB_OFFLINE": "1"}

    def run(script, server):
        program = f"import json, sys\nurl, name = sys.argv[1:]\n{script}\nprint(json.dumps(found))"
        command = folder / "bin" / "python", "-c", program, server.url, server.name
        return json.loads(subprocess.check_output(command, env=os.environ | offline).splitlines()[-1])

    return run


@pytest.fixture(scope="module")
def client():
    return environment("clients", PACKAGES)


def test_agents_run_a_task_with_two_tools_streamed_and_not():
    run = environment("agents", AGENT_PACKAGES)
    with serving(GRANITE, "--default", "temperature=0") as server:  # One client drops its own setting.
        for script, count in ((PYDANTIC_AI, 6), (OPENAI_AGENTS, 4), (LANGCHAIN, 4)):
            found = run(AGENT + script, server)
            assert [(calls, "23" in answer) for calls, answer in found] == [(["Ada", "Lisbon"], True)] * count, found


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
        assert client(RERANKING, server) == [[[each.index, each.relevance_score] for each in ranked]] * 8


def test_other_embedding_clients(client, minilm):
    with serving(MINILM, "--model-name", "embed-english-v3.0") as server:  # LlamaIndex takes only Cohere's own names.
        assert client(OTHER_EMBEDDERS, server) == [minilm.embed("Hello world").tolist()] * 11


def test_a_search_service_on_one_process(client):
    with serving(MINILM, "-m", RERANKER, "-m", SMOL) as server:
        best, answer = client(SEARCH, server)
    assert (best, "23" in answer) == ("The kettle costs 23 euros.", True)
