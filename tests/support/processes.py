"""The command and the server, as users run them."""

import contextlib
import http.client
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import uvicorn
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from pipelines.cli.main import main
from pipelines.options import LoadOptions
from pipelines.runtime.host import Host, find
from pipelines.serve import listener
from pipelines.serve.app import create_app
from pipelines.serve.loading import load_models
from pipelines.serve.service import Service
from pipelines.serve.settings import ServerSettings

COMMAND = (sys.executable, "-m", "pipelines")


def start(*arguments, env=None, **settings):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell's background job ignores Ctrl-C, and its children would inherit that. They inherit no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=os.environ | (env or {}), **pipes | settings)


def run(*arguments, stdin=b"", status=0, **settings):
    """In this process, unless the command needs an environment or a folder of its own."""
    if settings:
        return run_process(*arguments, stdin=stdin, status=status, **settings)
    logger = logging.getLogger("pipelines")
    before = logger.handlers, logger.propagate, logger.level
    try:
        done = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False, prog_name="pipelines")
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)
    out, err = done.stdout_bytes.decode(), done.stderr_bytes.decode()
    assert done.exit_code == status, err
    return subprocess.CompletedProcess(arguments, status, out, err)


def run_process(*arguments, stdin=b"", status=0, **settings):
    process = start(*arguments, stdin=subprocess.PIPE, **settings)
    out, err = (each.decode() for each in process.communicate(stdin, timeout=900))
    assert process.returncode == status, err
    assert "Traceback" not in err
    return subprocess.CompletedProcess(arguments, status, out, err)


def records(text):
    return [json.loads(line) for line in text.split("\n") if line]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


class Client:
    def __init__(self, name, url, key=None):
        self.name, self.url, self._key = name, url, key
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=120)

    def complete(self, prompt, extra=None, **options):
        options.setdefault("temperature", 0)
        return self.client.completions.create(model=self.name, prompt=prompt, extra_body=extra, **options)

    def chat(self, content, **options):
        messages = [{"role": "user", "content": content}]
        options.setdefault("temperature", 0)
        return self.client.chat.completions.create(model=self.name, messages=messages, **options)

    def http(self, path, body=None, headers=None, method=None):
        """The status, the body (parsed if it is JSON) and the headers."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        usual = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"}
        request = urllib.request.Request(self.url + path, data, usual | (headers or {}), method=method)
        try:
            response = urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        parsed = json.loads(text) if response.headers.get_content_type() == "application/json" else text
        return response.status, parsed, response.headers

    def samples(self, name):
        families = text_string_to_metric_families(self.http("/metrics")[1])
        return [sample for family in families for sample in family.samples if sample.name == f"pipelines_{name}"]

    def metric(self, name):
        samples = self.samples(name)
        assert samples
        return sum(sample.value for sample in samples)

    def wait_until_idle(self):
        wait_for(lambda: not any(map(self.metric, ("running_sequences", "queue_length", "kv_pages_in_use"))))


class Server(Client):
    def __init__(self, process, log, key):
        self.process, self._log = process, log
        wait_for(lambda: "Serving" in self.log or process.poll() is not None, 900)
        assert process.poll() is None, self.log
        super().__init__(*re.findall(r"Serving (.*) at (http://\S+)", self.log)[0], key)

    @property
    def log(self):
        return self._log.read_text()


@contextlib.contextmanager
def serving_here(model, **options):
    """In this process, for tests that need neither the server's flags, nor its log, nor its signals."""
    name, loading = str(model), LoadOptions(**options)
    service = Service(Host(), ServerSettings(model_name=name))
    load_models(service, {name: find(name, loading)}, loading)
    config = uvicorn.Config(
        create_app(service), interface="asgi3", lifespan="off", log_config=None, timeout_keep_alive=75
    )
    server = uvicorn.Server(config)
    with listener.bind("127.0.0.1", 0, only_loopback=True) as bound:
        thread = threading.Thread(target=server.run, args=[[bound]], daemon=True)
        client = Client(name, f"http://127.0.0.1:{bound.getsockname()[1]}")
        client.service = service
        service.start()
        thread.start()
        try:
            yield client
        finally:
            service.stop()
            server.should_exit = True
            thread.join()


def send(server, body, headers=None, path="/v1/completions"):
    """A request, without waiting for the answer."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    data = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", path, data, headers or {"Content-Type": "application/json"})
    return connection


@contextlib.contextmanager
def serving(model, *flags, key=None, env=None):
    with tempfile.NamedTemporaryFile() as log:
        keyed = ("--api-key", key) if key else ()
        process = start("serve", "--model", model, "--port", 0, *keyed, *flags, stdout=log, stderr=log, env=env)
        try:
            yield Server(process, Path(log.name), key)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def as_results(rankings):
    """The library's rankings as the route gives them."""
    return [{"index": each.index, "relevance_score": each.relevance_score} for each in rankings]
