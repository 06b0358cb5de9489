"""Limits, guards, clients that leave, and the server's own end."""

import contextlib
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipelines
from pipelines.serve.http.guard import json_shape
from tests.support import SMOL
from tests.support.checkpoints import copy_of, edit_json, random_ids
from tests.support.processes import run, send, serving, serving_here, wait_for

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("length", "new"), [(8200, 1), (3, 1000000)])
def test_past_the_context(server, stream, length, new):
    with pytest.raises(openai.BadRequestError, match=f"{length} tokens and asks for {new} more.*8192") as caught:
        server.complete(random_ids(length), max_tokens=new, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    assert "This model's maximum context length is 8192 tokens, so the prompt is too long" in caught.value.message


def test_past_the_pool(gpt2_server, gpt2):
    with pytest.raises(openai.BadRequestError, match=r"600 tokens.*holds 512"):
        gpt2_server.complete(random_ids(600))
    assert gpt2_server.complete("Hi").choices[0].text == gpt2.generate("Hi", max_new_tokens=16).text


def test_an_empty_prompt(gpt2_server, tiny_llama, tmp_path):
    assert gpt2_server.complete("").choices == gpt2_server.complete([50256]).choices
    folder = copy_of(tiny_llama, tmp_path / "copy")
    edit_json(folder / "tokenizer_config.json", bos_token=None)
    edit_json(folder / "generation_config.json", bos_token_id=None)
    with serving_here(folder) as without_bos, pytest.raises(openai.BadRequestError, match="empty"):
        without_bos.complete("")


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"prompt": "a\ud800"}, 400, "surrogate"),
        ({"prompt": "a", "stop": "\ud800"}, 400, "stop"),
        ({"prompt": "a", "typical_p": 0.5}, 400, "typical_p is not supported"),
        ({"prompt": "a", "best_of": 2}, 400, "best_of"),
        ({"prompt": "a", "n": 129}, 400, "128"),
        ({"prompt": ["a"] * 2049}, 400, "2048"),
        ({"prompt": ["a"] * 100, "n": 100}, 400, "2048"),
        ({"prompt": "a", "stop": ["b"] * 65}, 400, "64"),
        ({"prompt": "a", "logprobs": 21}, 400, "logprobs"),
        ({"prompt": "a", "logit_bias": {"49152": 1}}, 400, "49152"),
        ({"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        ({"prompt": "a", "model": "other"}, 404, "other"),
        ({"prompt": []}, 400, "prompt"),
        (b'{"prompt": ', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "body"),
        pytest.param(b"[" * 100000, 400, "nested", id="deep"),
    ],
)
def test_a_bad_request_gets_openais_error(server, body, status, message):
    found, answer, _ = server.http("/v1/completions", body)
    assert (found, answer["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert message in answer["error"]["message"]


def test_a_large_body_is_refused_unread(server):
    headers = {"Content-Type": "application/json", "Content-Length": str(9 * 2**20)}
    assert send(server, {}, headers).getresponse().status == 413


@given(st.recursive(st.text('[]{}"\\a'), lambda inner: st.lists(inner) | st.dictionaries(st.text('{"\\'), inner)))
def test_json_depth(value):
    def depth(item):
        members = item.values() if isinstance(item, dict) else item
        return 0 if isinstance(item, str) else 1 + max(map(depth, members), default=0)

    assert json_shape(json.dumps(value).encode()).depth == depth(value)


def test_clients_that_leave_stop_their_work_and_a_full_queue_says_so():
    with serving(SMOL, "--max-batch-size", 4, "--max-queue", 20) as server:
        bodies = [{"prompt": random_ids(3 if i < 2 else 3000, i), "stream": i % 2 == 0, **ENDLESS} for i in range(20)]
        connections = [send(server, body) for body in bodies]
        wait_for(lambda: server.metric("queue_length") + server.metric("running_sequences") == 20)
        wait_for(lambda: server.metric("generated_tokens_total") > 0)
        status, _, headers = server.http("/v1/completions", {"prompt": "Hi"})
        assert (status, headers["Retry-After"]) == (429, "1")
        for connection in connections:
            connection.close()
        server.wait_until_idle()
        assert server.metric("cancelled_sequences_total") == 20
        assert server.complete("The capital of France is", max_tokens=1).choices[0].text == " Paris"


def test_a_small_request_is_answered_while_large_ones_fill_the_batch(tiny_llama, model):
    many = {"prompt": [random_ids(3, i) for i in range(2048)], "max_tokens": 1000, "ignore_eos": True}
    wide = {"prompt": "Hi", "num_beams": 64, "max_tokens": 20, "ignore_eos": True}
    with serving_here(tiny_llama) as server, contextlib.closing(send(server, many)):
        wait_for(lambda: server.metric("running_sequences") == 64)
        beams = send(server, wide)
        assert server.complete([5], max_tokens=9).choices[0].text == model.generate([5], max_new_tokens=9).text
        assert json.load(beams.getresponse())["usage"]["completion_tokens"] == 20
        assert server.metric("queue_length") > 1500


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_thousand_mixed_requests_on_a_small_pool(tiny_llama, real):
    name, chance = SMOL if real else tiny_llama, random.Random(0)
    alone, cases = pipelines.load(name, prefix_cache=False), []
    for seed in range(40):
        prompt = random_ids(chance.choice([0, 40]), seed % 3) + random_ids(chance.randint(1, 20), seed)
        options = {"temperature": chance.choice([0, 1]), "seed": seed, "echo": seed % 4 == 0, "logprobs": 1}
        expected = alone.generate(prompt, max_new_tokens=seed % 24, **options)
        cases.append(({"prompt": prompt, "max_tokens": seed % 24, **options}, expected))

    with serving(name, "--kv-cache-tokens", 768) as server:

        def ask(number):
            body, expected = cases[number * 7 % len(cases)]
            if number % 5 == 0:
                with contextlib.closing(send(server, {**body, "stream": True, "max_tokens": 500})) as connection:
                    assert number % 2 or connection.getresponse().status == 200
                return
            answer = server.complete(**body, stream=number % 3 == 0)
            choices = [chunk.choices[0] for chunk in (answer if number % 3 == 0 else [answer])]
            assert "".join(each.text for each in choices) == expected.text
            assert [x for each in choices for x in each.logprobs.token_logprobs] == expected.logprobs.token_logprobs

        sizes = []
        with ThreadPoolExecutor(64) as pool:
            for start in range(0, 1000, 250):
                list(pool.map(ask, range(start, start + 250)))
                server.wait_until_idle()
                sizes.append(psutil.Process(server.process.pid).memory_info().rss)
        assert {sample.labels["status"] for sample in server.samples("requests_total")} <= {"200", "499"}
        assert server.metric("preemptions_total") > 0
        assert sizes[-1] - sizes[0] < 24 * 2**20
        assert "Traceback" not in server.log


def test_the_key_and_cors(tiny_llama, server):
    origin = {"Origin": "http://localhost:3000"}
    with serving(tiny_llama, "--cors-origin", origin["Origin"], "--model-name", "tiny", key="secret") as keyed:
        for path in ("/v1/models", "/metrics", "/tokenizer_info", "/tokenize", "/v1/completions", "/nowhere"):
            for wrong in ("", "Bearer secre", "Basic secret", "Bearer é"):
                assert keyed.http(path, headers={"Authorization": wrong})[0] == 401
        assert [keyed.http(path, headers={"Authorization": ""})[0] for path in ("/health", "/")] == [200, 200]
        assert keyed.complete("a private prompt", max_tokens=1).model == "tiny"
        assert keyed.http("/v1/models", headers=origin)[2]["Access-Control-Allow-Origin"] == origin["Origin"]
        assert "private" not in keyed.log
    assert "Access-Control-Allow-Origin" not in server.http("/v1/models", headers=origin)[2]


def test_a_port_in_use(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "another --port" in run("serve", "--model", tiny_llama, "--port", taken.getsockname()[1], status=1).stderr
        )


def test_sigterm_lets_requests_end_within_a_limit(tmp_path):
    with serving(SMOL, "--shutdown-timeout", 6, "--save-cache", tmp_path / "cache") as server:
        short, long = (send(server, {"prompt": "Hi", **ENDLESS, "max_tokens": new}) for new in (60, 8000))
        wait_for(lambda: server.metric("running_sequences") == 2)
        server.process.terminate()
        assert json.load(short.getresponse())["usage"]["completion_tokens"] == 60
        assert long.getresponse().status == 503
        assert server.process.wait(60) == 0
    with serving(SMOL, "--load-cache", tmp_path / "cache") as server:
        assert server.complete("Hi there", max_tokens=1).usage.prompt_tokens_details.cached_tokens == 1


# The worker fails at its first step, and is held up between that and ending the server.
DYING_SLOWLY = """
import logging, time
from pipelines.engine.engine import Engine
Engine.step = None
logging.getLogger("pipelines").exception = lambda message: time.sleep(2)
"""


def test_a_dead_worker_ends_the_process(tiny_llama, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DYING_SLOWLY)
    with serving(tiny_llama, env={"PYTHONPATH": str(tmp_path)}) as server:
        with pytest.raises(openai.InternalServerError, match="worker has died"):
            server.complete("Hi")
        with contextlib.suppress(OSError):  # It may have gone already.
            assert server.http("/health")[0] == 503
        assert server.process.wait(60) == 1
