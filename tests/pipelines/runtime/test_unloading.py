"""Models that come and go beside one that runs."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

import pipelines
from pipelines.options import LoadOptions
from pipelines.runtime.host import HOST, find
from tests.support import GPT2, MINILM
from tests.support.checkpoints import random_ids
from tests.support.processes import serving_here, wait_for


def resident():
    return psutil.Process().memory_info().rss


@pytest.fixture
def without_the_collector():
    """Memory must come back at once."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_model_is_unloaded_beside_a_running_one_and_its_memory_comes_back(model, gpt2, without_the_collector):
    settings = {"max_new_tokens": 50, "ignore_eos": True, "logprobs": 0}
    expected, done, replies = model.generate([5], **settings).logprobs, threading.Event(), []

    def keep_generating():
        while not done.is_set():
            replies.append(model.generate([5], **settings).logprobs == expected)

    def promised():
        return sum(each.model.cache_bytes for each in HOST.models)

    with ThreadPoolExecutor() as threads:
        running = threads.submit(keep_generating)
        try:
            kept, before = [], promised()
            for _ in range(3):
                start, count = resident(), len(replies)
                other = pipelines.load(GPT2)
                stream = other.stream(random_ids(500), ignore_eos=True)
                next(stream)
                taken = resident() - start
                assert taken > other._model.bundle.weight_bytes * 0.9 and promised() > before
                other._hosted.unload()
                assert resident() - start < 0.1 * taken and promised() == before
                wait_for(lambda count=count: len(replies) > count or running.done())
                kept.append((other, stream))  # Its users still have it.
        finally:
            done.set()
        running.result()
    assert all(replies)
    for use in (
        lambda: list(stream),
        lambda: other.generate("a"),
        other.reset_cache,
        lambda: other.sequence().token_ids,
    ):
        with pytest.raises(pipelines.PipelinesError, match=f"{GPT2} has been unloaded"):
            use()


def test_a_server_gains_and_loses_a_model(tiny_llama):
    with serving_here(tiny_llama) as server:
        service, options = server.service, LoadOptions()
        expected = server.complete("a", max_tokens=9).choices[0].text
        for name, path, body in (("embedder", MINILM, {"input": "a"}), ("writer", GPT2, {"prompt": "a"})):
            route, body = "/v1/embeddings" if "input" in body else "/v1/completions", body | {"model": name}
            service.add(name, service.host.load(find(path, options), options), None)
            assert server.http(route, body)[0] == 200
            assert {sample.labels["model"] for sample in server.samples("queue_length")} == {server.name, name}
            if name == "writer":
                stream = iter(
                    server.client.completions.create(
                        **body, max_tokens=1000, stream=True, extra_body={"ignore_eos": True}
                    )
                )
                next(stream)
            service.remove(name)
            assert server.http(route, body)[0] == 404
        with pytest.raises(openai.APIError, match="has been unloaded"):
            list(stream)
        assert server.http("/health")[0] == 200
        assert server.complete("a", max_tokens=9).choices[0].text == expected
