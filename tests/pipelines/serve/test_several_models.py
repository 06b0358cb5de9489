"""Several models and adapters on one port."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import pipelines
from tests.support import MINILM, RERANKER, SMOL
from tests.support.adapters import adapter
from tests.support.checkpoints import random_ids, tiny
from tests.support.processes import as_results, run, send, serving, wait_for

DOCUMENTS = ["Cats purr.", "Paris is in France."]


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    ranks = {"one": 4, "two": 9}
    return {name: adapter(tiny_llama, tmp_path_factory.mktemp(name), seed=r, r=r) for name, r in ranks.items()}


@pytest.fixture(scope="module")
def server(tiny_llama, adapters):
    flags = ["-m", RERANKER, "-m", tiny_llama, "--kv-cache-tokens", 2048, "--max-length", 1000]
    flags += [f"--model-name={name}" for name in ("embedder", "reranker", "tiny")]
    with serving(MINILM, *flags, *(f"--adapter={name}={path}" for name, path in adapters.items())) as running:
        yield running


@pytest.fixture(scope="module")
def generators(tiny_llama, adapters):
    base = pipelines.load(tiny_llama)
    return {"tiny": base, **{name: base.with_adapter(path) for name, path in adapters.items()}}


def test_they_are_listed_and_nothing_else_is_served(server, tiny_llama, adapters):
    cards = [(each.id, each.tasks, each.parent, each.max_model_len) for each in server.client.models.list()]
    assert cards == [
        ("embedder", ["embed"], None, 256),
        ("reranker", ["rerank"], None, 512),
        ("tiny", ["generate"], None, 1000),
        ("one", ["generate"], "tiny", 1000),
        ("two", ["generate"], "tiny", 1000),
    ]
    for name in (SMOL, str(tiny_llama), str(adapters["one"])):
        status, body, _ = server.http("/v1/completions", {"model": name, "prompt": "Hi"})
        assert (status, body["error"]["code"]) == (404, "model_not_found")
    assert "does not generate" in str(server.http("/v1/completions", {"model": "embedder", "prompt": "Hi"})[1])


def test_a_request_without_a_name_goes_to_a_model_that_fits(server, minilm):
    bodies = {
        "/v1/embeddings": {"input": "Hi"},
        "/v2/embed": {"texts": ["Hi"]},
        "/v1/rerank": {"query": "Hi", "documents": DOCUMENTS},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    }
    chosen = [server.http(path, body)[1]["model"] for path, body in bodies.items()]
    assert chosen == ["embedder", "embedder", "reranker", "tiny"]
    assert server.http("/tokenize", {"model": "embedder", "prompt": "Hi"})[1]["tokens"] == minilm.tokenize("Hi")
    assert [server.http(f"/tokenizer_info{query}")[1]["bos_token"] for query in ("", "?model=embedder")] == [
        "<s>",
        None,
    ]


def test_every_protocol_chooses_an_adapter_and_the_metrics_name_it(server, generators):
    turns = [{"role": "user", "content": "Hello"}]
    expected = {name: each.generate(turns, max_new_tokens=12).text for name, each in generators.items()}
    assert len(set(expected.values())) == 3

    def generated():
        return {sample.labels["model"]: sample.value for sample in server.samples("generated_tokens_total")}

    for name, text in expected.items():
        before, usual = generated(), {"model": name, "temperature": 0}
        chat = server.client.chat.completions.create(messages=turns, max_tokens=12, **usual)
        response = server.client.responses.create(input="Hello", max_output_tokens=12, **usual)
        message = server.http("/v1/messages", {"messages": turns, "max_tokens": 12, **usual})[1]
        assert (chat.choices[0].message.content, response.output_text, message["content"][0]["text"]) == (text,) * 3
        assert generated() == before | {name: before[name] + 3 * chat.usage.completion_tokens}
    routes = {(sample.labels["model"], sample.labels["route"]) for sample in server.samples("requests_total")}
    assert ("two", "/v1/responses") in routes


def test_a_mixed_load_with_a_fifth_abandoned(server, generators, minilm):
    reranker, prompts = pipelines.load(RERANKER), [random_ids(20 + 70 * seed, seed % 3) for seed in range(6)]
    options = {"max_new_tokens": 24, "ignore_eos": True, "logprobs": 0}
    scores = {
        name: [reply.logprobs.token_logprobs for reply in each.generate(prompts, **options)]
        for name, each in generators.items()
    }
    vectors, ranked = minilm.embed(DOCUMENTS).tolist(), as_results(reranker.rerank("Paris?", DOCUMENTS))

    def client(seed):
        chance = random.Random(seed)
        name, number = chance.choice([*generators, "embedder", "reranker"]), chance.randrange(len(prompts))
        path, body = {
            "embedder": ("/v1/embeddings", {"input": DOCUMENTS}),
            "reranker": ("/v1/rerank", {"query": "Paris?", "documents": DOCUMENTS}),
        }.get(name, ("/v1/completions", {"prompt": prompts[number], "temperature": 0, "ignore_eos": True}))
        body |= {"model": name, "max_tokens": 24, "logprobs": 0} if name in generators else {"model": name}
        if seed % 5 == 0:
            longer = {"max_tokens": 500, "stream": chance.random() < 0.5} if name in generators else {}
            connection = send(server, body | longer, path=path)
            threading.Event().wait(chance.random() / 50)
            connection.close()
            return
        status, reply, _ = server.http(path, body)
        assert status == 200
        if name in generators:
            assert reply["choices"][0]["logprobs"]["token_logprobs"] == scores[name][number]
        elif name == "embedder":
            assert [each["embedding"] for each in reply["data"]] == vectors
        else:
            assert reply["results"] == ranked

    memory = []
    for start in range(0, 1200, 300):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(client, range(start, start + 300)))
        server.wait_until_idle()
        memory.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
    print("MiB after each 300 requests:", memory)
    assert memory[-1] - memory[1] < 30
    assert server.log.count("status=499") > 50
    assert "status=5" not in server.log


def test_an_embedding_does_not_wait_for_a_long_generation(minilm, smol):
    with serving(SMOL, "-m", MINILM, "--max-queue", 4) as server:
        connection = send(server, {"prompt": "Hi", "n": 4, "max_tokens": 8000, "ignore_eos": True})
        wait_for(lambda: server.metric("generated_tokens_total"))
        assert server.http("/v1/completions", {"prompt": "Hi"})[0] == 429
        assert server.http("/v1/embeddings", {"input": "Hi"})[1]["data"][0]["embedding"] == minilm.embed("Hi").tolist()
        assert server.metric("running_sequences") == 4
        connection.close()


def test_an_adapter_finds_its_base_among_models_of_one_shape(tiny_llama, generators, adapters, tmp_path):
    other = tiny(tmp_path / "other", seed=1)
    with serving(tiny_llama, "-m", other, "-m", adapters["two"], "-m", MINILM, "--adapter", adapters["one"]) as server:
        cards = {card.id: card.parent for card in server.client.models.list()}
        assert cards[str(adapters["one"])] == str(tiny_llama)
        for name in ("one", "two"):
            reply = server.client.completions.create(model=str(adapters[name]), prompt=[5], max_tokens=9, temperature=0)
            assert reply.choices[0].text == generators[name].generate([5], max_new_tokens=9).text


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["-m", MINILM, "-m", MINILM], 2, "a name of its own"),
        (["-m", MINILM, "-m", SMOL, "--model-name", "a"], 2, "one --model-name for each"),
        (["-m", MINILM, "-m", SMOL, "--revision", "main"], 2, "--revision needs a single --model"),
        (["-m", MINILM, "-m", SMOL, "--replicas", 2], 2, "replicas serve one --model"),
        (["-m", MINILM, "-m", RERANKER, "--kv-cache-tokens", 99], 1, "--kv-cache-tokens does not apply"),
        (["-m", MINILM, "--adapter", "a=ONE"], 1, "does not fit"),
        (["-m", MINILM, "--adapter", "a=ONE", "--adapter", "a=ONE"], 2, "a name of its own"),
        (["-m", MINILM, "--model-name", "a", "--adapter", "a=ONE"], 1, "as a model is"),
    ],
)
def test_mistakes(adapters, flags, status, message):
    flags = [str(each).replace("=ONE", f"={adapters['one']}") for each in flags]
    assert message in run("serve", "--port", 0, *flags, status=status).stderr
