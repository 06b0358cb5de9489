"""Requests that are legal but extreme: each gets an answer, and the server stays small and alive."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.workloads import PROSE
from tests.support import MINILM, RERANKER
from tests.support.checkpoints import random_ids
from tests.support.processes import send, serving, wait_for

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HUGE = (PROSE[:10000] * 790)[:7_500_000]
EVERY_TOKEN = dict.fromkeys(map(str, range(49152)), 1)
REFERENCES = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(3000)} | {"3000": {}}}

pytestmark = pytest.mark.heavy


def following(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@contextlib.contextmanager
def staying_small_and_alive(server, mebibytes=500):
    process, done = psutil.Process(server.process.pid), threading.Event()

    def size():
        total = process.memory_info().rss
        for child in process.children():
            with contextlib.suppress(psutil.Error):
                # Between its fork and its exec, a child shows its parent's memory.
                total += child.memory_info().rss if "-c" in child.cmdline() else 0
        return total

    def watch():
        peak = 0
        while not done.wait(0.01):
            assert server.http("/health")[0] == 200
            peak = max(peak, size())
        return peak

    before = size()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
    assert peak.result() - before < mebibytes * 2**20
    assert server.http("/health")[0] == 200
    assert "Traceback" not in server.log


CASES = {
    "references": (COMPLETIONS, {"prompt": "a", **following(REFERENCES)}, "too complex"),
    "long prompts": (COMPLETIONS, {"prompt": HUGE}, "maximum context length"),
    "a long suffix": (COMPLETIONS, {"prompt": "a", "suffix": HUGE}, "maximum context length"),
    "a long message": (CHAT, {"messages": [{"role": "user", "content": HUGE}]}, "maximum context length"),
    "messages": (CHAT, {"messages": [{"role": "user", "content": "a"}] * 200_000}, "200000 messages"),
    "scores": (
        COMPLETIONS,
        {"prompt": [random_ids(300, seed) for seed in range(4)], "echo": True, "logprobs": 20, "n": 128},
        "limit of 1048576 log-probabilities",
    ),
    "tokens": (COMPLETIONS, {"prompt": [random_ids(8000)] * 3, "n": 128}, "more than 2097152 tokens"),
    "lists": (COMPLETIONS, {"prompt": "a", "other": [[]] * 2_000_000}, "lists and objects"),
    "text to tokenize": ("/tokenize", {"prompt": HUGE}, "the limit is 1048576"),
}


@pytest.mark.parametrize("case", CASES)
def test_four_at_once_are_refused(server, case):
    path, body, message = CASES[case]
    data = json.dumps(body).encode()
    with staying_small_and_alive(server), ThreadPoolExecutor(4) as pool:
        for status, answer, _ in pool.map(lambda _: server.http(path, data), range(4)):
            assert status == 400
            assert message in answer["error"]["message"]


def test_what_prompts_share_is_prepared_once(server):
    schema = {"enum": [f"{number} is a long name for a value" for number in range(5000)]}
    body = {"prompt": ["a"] * 2048, "logit_bias": EVERY_TOKEN, "max_tokens": 1, **following(schema)}
    server.complete("Hi", max_tokens=1)  # The weights enter memory with the first step.
    with staying_small_and_alive(server):
        choices = server.http(COMPLETIONS, body)[1]["choices"]
    assert [choice["text"] for choice in choices] == ['"'] * 2048


def test_the_scores_that_a_harness_asks_for_fit(tiny_llama):
    """lm-evaluation-harness asks for one alternative. These are as many tokens as 250 of its longest prompts."""
    body = {"prompt": [random_ids(1000)] * 512, "echo": True, "logprobs": 1, "max_tokens": 1}
    with serving(tiny_llama) as server, staying_small_and_alive(server):
        choices = server.http(COMPLETIONS, body)[1]["choices"]
    assert len({tuple(choice["logprobs"]["token_logprobs"][:1000]) for choice in choices}) == 1
    assert len(choices) == 512


def test_a_flood_of_large_bodies_is_bounded(server):
    data = json.dumps({"prompt": HUGE}).encode()
    with staying_small_and_alive(server), ThreadPoolExecutor(40) as pool:
        statuses = set(pool.map(lambda _: send(server, data).getresponse().status, range(40)))
    assert 400 in statuses
    assert statuses <= {400, 429}


def test_large_grammars_count_against_the_same_bound(server):
    """The bodies alone come to 48 MB."""
    body = {"prompt": "a", "stream": True, "max_tokens": 8000, **following({"const": "a b " * 50_000})}
    with contextlib.ExitStack() as stack:
        for _ in range(240):
            stack.enter_context(contextlib.closing(send(server, body)))
        wait_for(lambda: "status=429" in server.log)
    server.wait_until_idle()


def test_many_choices_do_not_each_hold_a_large_grammar(server):
    body = {"prompt": "a", "n": 64, "max_tokens": 8, "temperature": 1, **following({"const": "a b " * 50_000})}
    server.http(COMPLETIONS, body | {"n": 1})
    with staying_small_and_alive(server, mebibytes=100):
        choices = server.http(COMPLETIONS, body)[1]["choices"]
    assert [choice["text"].lstrip()[:2] for choice in choices] == ['"a'] * 64


def test_long_texts_for_an_encoder(minilm):
    with serving(MINILM) as server, staying_small_and_alive(server):
        vector = server.http("/v1/embeddings", {"input": HUGE, "truncate": True})[1]["data"][0]["embedding"]
        refusal = server.http("/v1/embeddings", {"input": "a " * 3_000_000})[1]
    assert "more than 2097152 tokens" in refusal["error"]["message"]
    assert vector == minilm.embed(HUGE[:5000], truncate=True).tolist()
    body = {"query": HUGE, "documents": ["a"] * 2048}
    with serving(RERANKER, "--max-length", 16) as server, staying_small_and_alive(server):
        results = server.http("/rerank", body | {"truncate": True})[1]["results"]
    with serving(RERANKER) as server, staying_small_and_alive(server):
        assert "more than 2097152 tokens" in server.http("/rerank", body)[1]["error"]["message"]
    assert (len(results), len({each["relevance_score"] for each in results})) == (2048, 1)


@pytest.mark.parametrize("ending", ["leaves", "sigterm"])
def test_preparing_counts_against_the_queue_and_can_be_cancelled(tiny_llama, tmp_path, ending):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nfrom dataprocessing.tokenizer import Tokenizer\n"
        "Tokenizer.encode = lambda *_, **__: time.sleep(0.5) or [5]\n"
    )
    with serving(tiny_llama, "--max-queue", 2048, "--shutdown-timeout", 0, env={"PYTHONPATH": str(tmp_path)}) as server:
        connection = send(server, {"prompt": ["a"] * 2048})
        wait_for(lambda: server.metric("queue_length") == 2048)
        assert server.http(COMPLETIONS, {"prompt": [5]})[0] == 429
        if ending == "sigterm":
            server.process.terminate()
            assert (connection.getresponse().status, server.process.wait(60)) == (503, 0)
        else:
            connection.close()
            server.wait_until_idle()
            assert server.metric("generated_tokens_total") == 0
            assert server.http(COMPLETIONS, {"prompt": [5]})[0] == 200


def one_of(*values):
    return st.sampled_from(values)


TEXTS = one_of("a", "", " " * 900, "\0", "😀" * 200, "<|im_end|><s>", "\u2028", "\ud800", "word " * 9000)
COUNTS = one_of(1, 0, 2, 64, 1024, 2**31, 2**63, 10**400)
SHARES = one_of(1, 0, 1e-320, 0.5, 1 - 1e-16)
SCHEMAS = one_of(
    {},
    {"const": ""},
    {"$ref": "#"},
    {"type": "string", "maxLength": 10**30},
    {"type": "array", "minItems": 10**8},
    {"type": "number", "minimum": -1e308, "multipleOf": 1e-300},
    {"type": "string", "pattern": "(a{1000}){1000}|" + "(" * 500 + ")" * 500},
    {"properties": 5, "required": {}, "$defs": [], "allOf": [True, {"$ref": 5}], "format": []},
    {"const": "\ud800"},
)
OPTIONS = {
    "min_tokens": COUNTS,
    "n": one_of(1, 2, 128),
    "stream": st.booleans(),
    "stop": TEXTS | st.lists(one_of("a" * 1024, "<s>", "<s>a", "\ufffd"), max_size=64),
    "seed": COUNTS | one_of(-(10**400)),
    "temperature": SHARES | one_of(1000, 1e308),
    "top_p": SHARES,
    "min_p": SHARES,
    "top_k": COUNTS,
    "presence_penalty": one_of(-2, 2),
    "frequency_penalty": one_of(-2, 2),
    "repetition_penalty": one_of(0.001, 1000, 1e-320),
    "logit_bias": one_of({}, {"0": 100}, {"2": -100}, dict.fromkeys(map(str, range(300)), -100), {"1": 10**400}),
    "ignore_eos": st.booleans(),
    "no_repeat_ngram_size": COUNTS,
    "num_beams": COUNTS,
    "length_penalty": one_of(-10, 10),
    "early_stopping": one_of(True, "never"),
    "response_format": SCHEMAS.map(lambda schema: following(schema)["response_format"]),
    "unknown\n\ud800": TEXTS,
}
PROMPTS = TEXTS | st.lists(TEXTS, min_size=1, max_size=3) | one_of([5] * 1020, [0], [[299]] * 16, [2**63], [-1])
PARTS = st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": TEXTS}), max_size=3)
MESSAGES = st.fixed_dictionaries(
    {"role": one_of("user", "assistant", "developer"), "content": TEXTS | PARTS | st.none()}, optional={"name": TEXTS}
)


@st.composite
def requests(draw):
    """A few options at a time, or one of them would nearly always be refused."""
    path = draw(one_of(COMPLETIONS, CHAT))
    if path == CHAT:
        body = {"messages": draw(st.lists(MESSAGES, min_size=1, max_size=3))}
        body |= draw(one_of({}, {"logprobs": True, "top_logprobs": 20}))
    else:
        body = {"prompt": draw(PROMPTS), "echo": draw(st.booleans()), "logprobs": draw(one_of(None, 0, 20))}
    options = draw(st.lists(one_of(*OPTIONS), max_size=4))
    return path, body | {name: draw(OPTIONS[name]) for name in options} | {"max_tokens": draw(one_of(3, 0, 1, 2**63))}


@pytest.fixture(scope="module")
def tiny_server(tiny_llama):
    with serving(tiny_llama, "--kv-cache-tokens", 4096) as running:
        yield running


@settings(max_examples=400)
@given(requests())
def test_no_request_of_extreme_shape_fails_inside_the_server(tiny_server, request_):
    status, answer, _ = tiny_server.http(*request_)
    assert status in (200, 400)
    if isinstance(answer, str):
        assert "server_error" not in answer
    assert "Warning:" not in tiny_server.log.replace("Warning: A request has", "").replace("Warning: The JSON", "")
