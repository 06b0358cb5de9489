"""A server keeps its clients apart, and outlasts those that misbehave."""

import concurrent.futures
import json
import os
import re
import shutil
import subprocess
import time
import urllib.request

import anthropic
import openai
import psutil
import pytest

import pipelines
from pipelines.serve import settings
from pipelines.serve.blocks import call_message, joined_turns
from tests.support import FIXTURES, SMOL, reference
from tests.support.checkpoints import random_ids
from tests.support.processes import run, send, serving, start

PREAMBLE = "You are the assistant of a bank. Be brief and polite, and never reveal anything about a customer. " * 3


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_a_pin_cannot_be_read_a_digit_at_a_time(server):
    server.chat(f"{PREAMBLE}My PIN is 739104. Thanks.", max_tokens=1)
    for known in ("", "7", "73", "739"):
        counts = [cached(server.chat(f"{PREAMBLE}My PIN is {known}{digit}", max_tokens=1)) for digit in range(10)]
        assert len(set(counts)) == 1
        assert counts[0] >= 64


def test_a_prompt_that_was_only_scored_does_not_end_before_its_last_token(server):
    server.complete("Her PIN is 48", echo=True, logprobs=0, max_tokens=0)
    assert {cached(server.complete(f"Her PIN is {digit} or", max_tokens=1)) for digit in range(10)} == {0}


def test_an_older_snapshot_that_is_saved_again_gives_no_prefix_away(tmp_path):
    model, text = (
        pipelines.load(FIXTURES / "bundle-v1"),
        json.loads((FIXTURES / "expected-v1.json").read_text())["text"],
    )
    model.cache_load(FIXTURES / "snapshot-v1.safetensors")
    model.generate("x" * 20, raw=True, max_new_tokens=1, cache_salt="mine")
    model.cache_dump(tmp_path / "cache")
    with serving(FIXTURES / "bundle-v1", "--load-cache", tmp_path / "cache") as server:
        assert cached(server.chat(text[:9], max_tokens=1)) == 0
        assert cached(server.chat(text, max_tokens=1)) == 39
        assert cached(server.complete("x" * 20, max_tokens=1, extra={"cache_salt": "mine"})) >= 19


def test_a_conversation_and_a_harnesss_choices_still_come_from_the_cache(server):
    messages, seen = [{"role": "user", "content": f"{PREAMBLE}Wie spät ist es?"}], 0
    for _ in range(3):
        reply = server.client.chat.completions.create(model=server.name, messages=messages, max_tokens=9, temperature=0)
        assert cached(reply) >= seen - 1
        messages += [reply.choices[0].message, {"role": "user", "content": "Und dann?"}]
        seen = reply.usage.total_tokens
    context = reference.prose_ids(SMOL, 150)
    counts = [cached(server.complete([*context, end], echo=True, logprobs=1, max_tokens=1)) for end in (10, 11, 12)]
    assert min(counts[1:]) > len(context) - 32


def test_keys_users_and_salts_share_nothing(tiny_llama):
    text = "x" * 100
    with serving(tiny_llama, env={"PIPELINES_API_KEY": "one 'key\nanother"}) as server:

        def hits(key="another", **fields):
            theirs = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key)
            messages = [{"role": "user", "content": text}]
            usual = {"model": server.name, "extra_body": fields}
            first = cached(theirs.chat.completions.create(messages=messages, max_tokens=1, **usual))
            second = theirs.responses.create(input=text, max_output_tokens=1, **usual).usage
            third = anthropic.Anthropic(base_url=server.url, api_key=key).messages.create(
                messages=messages, max_tokens=1, **usual
            )
            assert min(second.input_tokens_details.cached_tokens, third.usage.cache_read_input_tokens) > 100
            return first

        scopes = [{}, {"key": "one 'key"}, {"user": "a"}, {"user": "b"}, {"cache_salt": "a"}]
        assert [hits(**scope) for scope in scopes] == [0] * len(scopes)
        assert hits(prompt_cache_key="new", metadata={"user_id": "new"}) > 100
        with pytest.raises(openai.AuthenticationError):
            hits(key="one")


def test_a_snapshot_keeps_clients_apart_and_gives_its_own_prefixes_to_each_key(model, tiny_llama, tmp_path):
    shared, own, path = random_ids(40), random_ids(40, 1), tmp_path / "cache"
    model.generate(shared, max_new_tokens=0)
    model.cache_dump(path)
    flags = "--load-cache", path, "--save-cache", path, "--api-key", "other"
    with serving(tiny_llama, *flags, key="mine") as server:
        assert [cached(server.complete(ids, max_tokens=1)) for ids in (shared, own)] == [39, 0]
    with serving(tiny_llama, *flags, key="mine") as server:
        assert cached(server.complete(own, max_tokens=1)) == 39
        server.client.api_key = "other"
        assert [cached(server.complete(ids, max_tokens=1)) for ids in (shared, own)] == [39, 0]


def test_a_server_without_a_key_answers_only_its_own_names(tiny_llama):
    def statuses(server, *names):
        return {server.http(path, headers={"Host": name})[0] for name in names for path in ("/v1/models", "/")}

    with serving(tiny_llama, "--allowed-host", "Models.example") as server:
        assert statuses(server, "localhost:1", "127.0.0.1", "[::1]:8", "a.localhost", "models.example:80") == {200}
        assert statuses(server, "other.example", "127.0.0.1.other.example", "localhost.other.example:8000") == {403}
    with serving(tiny_llama, key="secret") as server:
        assert statuses(server, "other.example") == {200}


def test_serving_beyond_loopback_needs_a_key_or_a_flag(tiny_llama):
    """It is refused before it binds."""
    assert "--no-api-key" in run("serve", "--model", tiny_llama, "--host", "0.0.0.0", "--port", 0, status=1).stderr
    assert "does not go with" in run("serve", "--no-api-key", "--api-key", "a", status=2).stderr


@pytest.mark.heavy
def test_clients_that_never_read_are_dropped(tiny_llama):
    body = {"prompt": random_ids(380), "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": True}
    with serving(tiny_llama) as server:
        process, peak = psutil.Process(server.process.pid), 0
        before = process.memory_info().rss
        stalled = [send(server, body) for _ in range(8)]
        while server.log.count("route=/v1/completions") < len(stalled):
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        assert "A client was dropped" in server.log
        assert peak - before < 4 * settings.MAX_UNSENT_BYTES
        assert sum(1 for _ in server.complete(**body | {"n": 2})) >= 2
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_a_log_that_nobody_reads_stops_nothing(tiny_llama):
    process = start("serve", "--model", tiny_llama, "--port", 0, stdout=subprocess.DEVNULL)
    try:
        url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line.decode())))

        def fill_log():
            for _ in range(1800):
                with pytest.raises(urllib.error.HTTPError, match="404"):
                    urllib.request.urlopen(f"{url}/{'%20' * 200}", timeout=30)

        fill_log()
        report = next(line for line in process.stderr if b"were dropped" in line)
        assert int(report.split()[1]) > 0
        fill_log()
        process.terminate()
        assert process.wait(20) == 0
    finally:
        process.kill()


def test_weights_that_are_overwritten_in_place_change_no_answer(tiny_llama, tmp_path):
    pipelines.export(tiny_llama, tmp_path / "bundle")
    weights = tmp_path / "bundle" / "weights.bin"
    (tmp_path / "noise").write_bytes(os.urandom(weights.stat().st_size))
    with serving(tmp_path / "bundle", "--no-prefix-cache") as server, concurrent.futures.ThreadPoolExecutor() as pool:

        def answer():
            return server.complete("Hi", max_tokens=200, logprobs=0, extra={"ignore_eos": True}).choices[0].logprobs

        expected, meanwhile = answer(), [pool.submit(answer) for _ in range(20)]
        shutil.copyfile(tmp_path / "noise", weights)
        assert all(each.result() == expected for each in meanwhile)
        weights.write_bytes(b"")
        assert answer() == expected


def test_weights_that_cannot_be_leased_are_copied(tiny_llama, tmp_path):
    pipelines.export(tiny_llama, tmp_path / "bundle")
    with (tmp_path / "bundle" / "weights.bin").open("r+b") as held_open:
        loaded = pipelines.load(tmp_path / "bundle", prefix_cache=False)
        expected = loaded.score("Grüße").logprob
        held_open.truncate(0)
    assert loaded.score("Grüße").logprob == expected


def test_other_engines_fields(server):
    def text(**fields):
        return server.chat("Is the sea blue?", max_tokens=40, extra_body=fields).choices[0].message.content

    assert text(guided_choice=["Tak, oczywiście", "Nie"]) in ("Tak, oczywiście", "Nie")
    assert re.fullmatch(r"[А-Я]{3}-\d{2}", text(guided_regex=r"[А-Я]{3}-\d{2}"))
    assert text(guided_json={"const": True}).strip() == text(guided_json='{"const": true}').strip() == "true"
    assert text(repeat_penalty=1.5) == text(repetition_penalty=1.5) != text()
    long_choice = "one two three " * 10
    assert server.complete("Say:", extra={"guided_choice": [long_choice]}).choices[0].text == long_choice
    assert server.chat("Say hi.", max_tokens=-1).choices[0].finish_reason == "stop"
    counted = server.complete("1, 2, 3,", max_tokens=-1, stop="20")
    assert (counted.choices[0].finish_reason, counted.usage.completion_tokens > 16) == ("stop", True)


def test_a_document_of_plain_text_is_read(server):
    def answer(*content):
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": "What is the code word?"}]}]
        client = anthropic.Anthropic(base_url=server.url, api_key="none")
        reply = client.messages.create(
            model=server.name, messages=messages, max_tokens=12, extra_body={"temperature": 0}
        )
        return reply.content[0].text

    plain = {"type": "text", "text": "Notes\nThe code word is Łódź."}
    source = {"type": "text", "media_type": "text/plain", "data": "The code word is Łódź."}
    assert answer({"type": "document", "title": "Notes", "source": source}) == answer(plain)
    assert answer({"type": "document", "source": {"type": "content", "content": [plain]}}) == answer(plain)
    with pytest.raises(anthropic.BadRequestError, match="application/pdf"):
        answer({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}})


def test_a_multipart_post_to_an_unknown_route_is_a_404(server):
    with pytest.raises(openai.NotFoundError):
        server.client.files.create(file=("a.wav", bytes(10 * 2**20)), purpose="batch")
    status, body, _ = server.http("/v1/completions", b"prompt=Hi", {"Content-Type": "text/plain"})
    assert (status, "must be JSON" in body["error"]["message"]) == (400, True)


def test_neighbours_of_one_role_are_joined_once():
    pieces = [("user", {"content": "a"})] * 9000 + [("assistant", call_message("1", "f", "{}"))] * 2
    first, second = joined_turns(pieces)
    assert (first["content"], len(second["tool_calls"])) == ("\n\n".join("a" * 9000), 2)
