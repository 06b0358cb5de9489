"""Replicas on Ray Serve. Ray looks for cloud metadata, so it runs only where loopback is the whole network."""

import contextlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipelines
from pipelines.serve.ray.routing import OVERLOAD_MARGIN, preference, prefix_key
from tests.support import SMOL
from tests.support.adapters import adapter
from tests.support.checkpoints import random_ids
from tests.support.namespace import isolated, isolated_bundle, run_isolated, skip_without_namespaces
from tests.support.processes import run, serving, serving_here, wait_for


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
@pytest.mark.heavy
def test_in_a_network_of_their_own(tmp_path, marks):
    skip_without_namespaces()
    pipelines.export(SMOL, tmp_path / "bundle")
    adapter(SMOL, tmp_path / "adapter", size=0.02)
    run_isolated(tmp_path / "bundle", __file__, "-k", "isolated_", "-m", marks)


@pytest.fixture(scope="module")
def bundle():
    return isolated_bundle()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("empty")


@pytest.fixture(scope="module")
def lora(bundle):
    return os.path.join(os.path.dirname(bundle), "adapter")


@pytest.fixture(scope="module")
def replicas(bundle, lora, cache):
    flags = "--replicas", 2, "--adapter", f"tuned={lora}"
    with serving(bundle, *flags, key="secret", env={"PIPELINES_CACHE_DIR": str(cache)}) as server:
        yield server


def pids(server):
    return {int(sample.labels["pid"]) for sample in server.samples("kv_pages")}


@isolated
def test_isolated_ray_listens_on_loopback_and_asks_for_a_token(replicas):
    processes = psutil.Process(replicas.process.pid).children(recursive=True)
    listening = [each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert len(listening) > 4
    assert {address.ip for address in listening} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    (gcs,) = (process for process in processes if process.name() == "gcs_server")
    port = next(each.laddr.port for each in gcs.net_connections() if each.status == "LISTEN")
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as refused:
        channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")(b"", timeout=10)
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED


@isolated
def test_isolated_adapters_and_the_log(replicas, bundle, lora):
    expected = pipelines.load(bundle, adapter=lora).generate([5, 6], max_new_tokens=4, logprobs=0).logprobs
    reply = replicas.client.completions.create(model="tuned", prompt=[5, 6], max_tokens=4, logprobs=0, temperature=0)
    assert reply.choices[0].logprobs.token_logprobs == expected.token_logprobs
    replicas.http("/v1/models", headers={"Authorization": ""})
    wait_for(lambda: "model=tuned status=200" in replicas.log and "status=401" in replicas.log)


@isolated
def test_isolated_same_bits_as_one_server_and_cache_hits(replicas, bundle):
    prompts = [random_ids(50, seed) for seed in range(16)]
    options = {"echo": True, "logprobs": 2, "temperature": 1.0, "seed": 1, "max_tokens": 6}
    with serving_here(bundle) as single, ThreadPoolExecutor(4) as pool:
        expected = [single.complete(prompt, **options).choices for prompt in prompts]
        assert list(pool.map(lambda prompt: replicas.complete(prompt, **options).choices, prompts)) == expected
        chunks = replicas.chat("Hi", max_tokens=9, stream=True)
        reply = single.chat("Hi", max_tokens=9).choices[0].message.content
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == reply
        assert (
            replicas.http("/v1/completions", {"prompt": [-1]})[:2]
            == single.http("/v1/completions", {"prompt": [-1]})[:2]
        )
    for prompt in prompts:
        assert replicas.complete([*prompt, 7], max_tokens=1).usage.prompt_tokens_details.cached_tokens == 50
    of_the_base = [sample for sample in replicas.samples("prompt_tokens_total") if sample.labels["model"] == bundle]
    assert [sample.value > 0 for sample in of_the_base] == [True, True]
    assert replicas.http("/v1/models", headers={"Authorization": ""})[0] == 401
    assert [replicas.http(path, headers={"Authorization": ""})[0] for path in ("/health", "/")] == [200, 200]


@isolated
def test_isolated_a_client_that_leaves_stops_its_work(replicas):
    with replicas.complete("Hi", {"ignore_eos": True}, max_tokens=8000, stream=True) as stream:
        next(stream)
    replicas.wait_until_idle()
    assert replicas.metric("cancelled_sequences_total") == 1


@pytest.mark.slow
@isolated
def test_isolated_a_killed_replica_comes_back_without_compiling(replicas, bundle, cache):
    def ask(seed):
        with contextlib.suppress(openai.APIError):
            answer = replicas.complete(random_ids(20, seed), {"ignore_eos": True}, max_tokens=80, stream=seed % 2 == 0)
            return "".join(chunk.choices[0].text for chunk in (answer if seed % 2 == 0 else [answer]))

    before = pids(replicas)
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(ask, range(16), timeout=100)
        victim = wait_for(lambda: next((s for s in replicas.samples("running_sequences") if s.value > 2), None))
        psutil.Process(int(victim.labels["pid"])).kill()
        answers = list(answers)
    expected = pipelines.load(bundle).generate(
        [random_ids(20, i) for i in range(16)], max_new_tokens=80, ignore_eos=True
    )
    assert all(answer in (None, each.text) for answer, each in zip(answers, expected, strict=True))
    assert all(answers[1::2]), "requests that had sent nothing are retried"
    wait_for(lambda: len(now := pids(replicas)) == 2 and now != before)
    assert not list(cache.glob("graphs/*"))


@pytest.mark.slow
@isolated
def test_isolated_joining_a_cluster_and_the_application_builder(bundle, tmp_path):
    import ray
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    cluster = ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        with serving(bundle, "--ray-address", cluster.address_info["gcs_address"], "--port", port) as server:
            assert server.complete("The capital of France is", max_tokens=1).choices[0].text == " Paris"
        serve.run(pipelines.ray_application({"bundle": bundle, "replicas": 2, "model_name": "smol", "max_length": 64}))
        assert [(each.id, each.max_model_len) for each in server.client.models.list()] == [("smol", 64)]
    finally:
        ray.shutdown()


def test_without_the_extra(tiny_llama, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ray'] = None\n")
    hidden = {"PYTHONPATH": str(tmp_path)}
    assert '".[ray]"' in run("serve", "--replicas", 2, env=hidden, status=1).stderr
    with serving(tiny_llama, env=hidden) as server:
        assert server.complete("Hi", max_tokens=1).usage.completion_tokens == 1


def test_text_and_ids_have_one_key(smol):
    def key(prompt):
        return prefix_key(json.dumps({"prompt": prompt}).encode(), smol._model.tokenizer)

    shared = "You are a careful assistant who answers questions about the history of Europe, briefly and well. "
    assert key(shared + "Why?") == key([smol.tokenize(shared + "When?")]) != key("Something else")


@given(st.binary(min_size=1), st.dictionaries(st.text(min_size=1), st.integers(0, OVERLOAD_MARGIN), min_size=2))
def test_a_prefix_keeps_its_replica_until_that_is_overloaded(key, loads):
    first = preference(key, dict.fromkeys(loads, 0))[0]
    assert preference(key, loads)[0] == first
    assert preference(key, loads | {first: 3 * OVERLOAD_MARGIN})[-1] == first


def test_all_turns_of_a_conversation_have_one_key_on_every_protocol(smol):
    def key(route, **body):
        return prefix_key(json.dumps(body).encode(), smol._model.tokenizer, route)

    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None}]
    keys = {key("/v1/chat/completions", messages=turns), key("/v1/messages", messages=turns[:1])}
    keys |= {key("/v1/responses", input=given) for given in ("Hi", [turns[0], {"type": "function_call"}])}
    assert keys == {key("/v1/completions", prompt="Hi")} != {None}
