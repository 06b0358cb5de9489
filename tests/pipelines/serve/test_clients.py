"""litellm, LangChain and the agent frameworks with their defaults. They are large, so they are installed apart."""

import json
import os
import subprocess
import sys

import pytest

import pipelines
from tests.support import CACHE, GRANITE, MINILM, RERANKER
from tests.support.agents import TASK
from tests.support.processes import serving

pytestmark = pytest.mark.slow
PACKAGES = "litellm==1.114.2", "langchain-openai==1.8.11", "langchain-cohere==0.6.0"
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
    with serving(GRANITE) as server:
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
        assert client(RERANKING, server) == [[[each.index, each.relevance_score] for each in ranked]] * 4
