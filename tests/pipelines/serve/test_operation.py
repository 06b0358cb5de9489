"""What it takes to run a server for real: its log, its settings, and its health while it loads."""

import json
import shlex
import signal
import socket
import urllib.error
import urllib.request
from datetime import UTC, datetime

import filelock
import pytest

import pipelines
from pipelines.bundle import cache
from tests.support import MINILM
from tests.support.checkpoints import copy_of, edit_json, random_ids
from tests.support.processes import Client, run, send, serving, start, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
QUOTING = "{% if messages[0].role == 'system' %}{{ raise_exception(messages[0].content) }}{% endif %}{{ messages }}"


def lines(server, count):
    """Each is written once its reply has gone."""
    wait_for(lambda: server.log.count("time=") >= count)
    found = [line for line in server.log.splitlines() if line.startswith("time=")]
    return [dict(field.split("=", 1) for field in shlex.split(line)) for line in found]


def test_a_line_for_each_request_without_its_prompt_or_key(tiny_llama, tmp_path):
    (tmp_path / "quoting.jinja").write_text(QUOTING)
    flags = "--model-name", "a b", "--chat-template", tmp_path / "quoting.jinja"
    with serving(tiny_llama, *flags, key="hunter2") as server:
        usual = {"prompt": random_ids(40), "max_tokens": 3, "ignore_eos": True}
        requests = [
            (COMPLETIONS, usual, {}),
            (COMPLETIONS, usual | {"stream": True}, {}),
            (COMPLETIONS, usual, {"Authorization": "Bearer hunter3"}),
            (COMPLETIONS, {"prompt": "private", "model": "hunter2"}, {}),
            (COMPLETIONS, {"prompt": "private " * 999}, {}),
            (COMPLETIONS, {"prompt": "private", "model": "a b", "top_p": "private"}, {}),
            (CHAT, {"messages": [{"role": "system", "content": "private"}]}, {}),
            (CHAT, {"messages": [{"role": "user", "content": "Hi"}], "tool_choice": "private"}, {}),
            ("/v1/no%0Atime=where?key=hunter2", None, {}),
        ]
        server.http("/health")
        for number, (path, body, headers) in enumerate(requests, 1):
            server.http(path, body, headers)
            lines(server, number)
        headers = {"Content-Type": "application/json", "x-api-key": "hunter2"}
        connection = send(server, usual | {"stream": True, "max_tokens": 900, "n": 60}, headers)
        connection.getresponse().read(1)
        connection.close()
        first, second, *refused = lines(server, len(requests) + 1)
        assert "private" not in server.log
        assert "hunter" not in server.log
    assert abs(datetime.fromisoformat(first.pop("time")) - datetime.now(UTC)).total_seconds() < 600
    assert float(first.pop("seconds")) > 0
    tokens = {"prompt_tokens": "40", "cached_tokens": "0", "generated_tokens": "3"}
    assert first == {"method": "POST", "route": COMPLETIONS, "model": "a b", "status": "200", **tokens}
    assert (second["status"], second["cached_tokens"], second["generated_tokens"]) == ("200", "39", "3")
    assert [(line["status"], line["model"], line["reason"][:30]) for line in refused] == [
        ("401", "-", "send the server's API key as"),
        ("404", "-", "the model is not served"),
        ("400", "a b", "This model's maximum context l"),
        ("400", "a b", "top_p must be a number"),
        ("400", "a b", "the model's chat template refu"),
        ("400", "a b", "tool_choice must be none, auto"),
        ("404", "-", "Not Found"),
        ("499", "a b", "the client left"),
    ]


def status_of(url):
    try:
        return urllib.request.urlopen(url, timeout=60).status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize("stopped_early", [False, True])
def test_503_while_it_loads_and_flags_from_the_environment(tiny_llama, minilm, tmp_path, stopped_early):
    folder, port = copy_of(tiny_llama, tmp_path / "my model"), free_port()
    pipelines.load(folder)
    (entry,) = [each for each in cache.entries_of(str(folder)) if each.manifest.contents]
    cache.remove(entry)
    settings = {"MODEL": shlex.join([MINILM, str(folder)]), "PORT": port, "LOG_LEVEL": "warning", "MAX_LENGTH": 50}
    settings |= {"MODEL_NAME": "a b", "NO_PREFIX_CACHE": "true"}
    environment = {f"PIPELINES_{name}": str(value) for name, value in settings.items()}
    url = f"http://127.0.0.1:{port}"
    with filelock.FileLock(entry.path.with_suffix(".lock")) as building:  # As if another process built the model
        process = start("serve", "--max-length", 60, env=environment)
        try:
            assert wait_for(lambda: status_of(f"{url}/health")) == 503
            assert status_of(f"{url}/v1/models") == 503
            assert Client("a", url).http("/v1/messages", {})[1]["error"]["type"] == "overloaded_error"
            if stopped_early:
                process.send_signal(signal.SIGINT)
                assert process.wait(60) == 130
                return
            building.release()
            statuses = set()
            wait_for(lambda: statuses.add(status_of(f"{url}/health")) or 200 in statuses, 900)
            assert statuses <= {200, 503}
            cards = json.load(urllib.request.urlopen(f"{url}/v1/models"))["data"]
            assert [(card["id"], card["max_model_len"]) for card in cards] == [("a", 256), ("b", 60)]
            body = json.dumps({"prompt": "Hello there"}).encode()
            request = urllib.request.Request(url + COMPLETIONS, body, {"Content-Type": "application/json"})
            usages = [json.load(urllib.request.urlopen(request))["usage"] for _ in range(2)]
            assert usages[1]["prompt_tokens_details"] == {"cached_tokens": 0}
            assert status_of(f"{url}/nowhere") == 404
        finally:
            process.terminate()
            log = process.communicate()[1].decode()
    assert [line.split()[4] for line in log.splitlines()] == ["status=503", "status=503", "status=404"]


def test_a_wrong_value_in_the_environment_is_named():
    assert "PIPELINES_PORT" in run("serve", env={"PIPELINES_PORT": "eighty"}, status=2).stderr
    kubernetes = {"PIPELINES_PORT": "tcp://10.0.0.1:80"}
    assert "--max-queue must be" in run("serve", "--max-queue", 0, env=kubernetes, status=2).stderr


def test_defaults_fill_in_only_what_a_request_leaves_unset(model, tiny_llama):
    defaults = {"temperature": 0.7, "seed": 3, "max_tokens": 30, "presence-penalty": 2, "ignore_eos": "true"}
    usual = {"temperature": 0.7, "seed": 3, "max_new_tokens": 30, "presence_penalty": 2, "ignore_eos": True}
    with serving(tiny_llama, *(f"--default={key}={value}" for key, value in defaults.items())) as server:

        def completed(prompt="Hi", **body):
            return server.http(COMPLETIONS, {"prompt": prompt, **body})[1]

        for own in ({}, {"temperature": 0}, {"temperature": 0, "presence_penalty": 0}, {"seed": 4}):
            assert completed(**own)["choices"][0]["text"] == model.generate("Hi", raw=True, **usual | own).text
        assert completed(max_tokens=2)["usage"]["completion_tokens"] == 2
        assert completed(random_ids(1020))["usage"]["completion_tokens"] == 4
        choice = completed(response_format={"type": "json_schema", "json_schema": {"schema": {"const": 1}}})["choices"]
        assert float(choice[0]["text"]) == 1
        text, turns = model.generate("Hi", **usual).text, [{"role": "user", "content": "Hi"}]
        assert server.http(CHAT, {"messages": turns})[1]["choices"][0]["message"]["content"] == text
        assert server.client.responses.create(model=server.name, input="Hi").output_text == text
        assert server.http("/v1/messages", {"messages": turns, "max_tokens": 30})[1]["content"][0]["text"] == text


def test_defaults_come_before_the_generation_config(model, tiny_llama, tmp_path):
    folder = copy_of(tiny_llama, tmp_path / "sampling")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.7)
    with serving(folder, "--default", "num_beams=3", "--default", "min_tokens=20") as server:
        expected = model.generate("Hi", raw=True, num_beams=3, min_new_tokens=20, max_new_tokens=20).text
        assert server.http(COMPLETIONS, {"prompt": "Hi"})[1]["choices"][0]["text"] == expected


@pytest.mark.parametrize(
    ("default", "status", "message"),
    [
        ("top_p=2", 2, "--default top_p must be a number from 0 to 1"),
        ("echo=true", 2, "cannot set echo; it can set max_new_tokens"),
        ("top_p=1", 1, "no model of this server does"),
    ],
)
def test_a_default_that_cannot_apply(default, status, message):
    assert message in run("serve", "-m", MINILM, "--port", 0, "--default", default, status=status).stderr
