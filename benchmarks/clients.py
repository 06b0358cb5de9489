"""Clients of a completions route: ours, or that of llama.cpp's server."""

import atexit
import json
import re
import subprocess
import threading
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.workloads import CLIENTS, Measure, rate, token_ids

Post = Callable[..., bytes]
_READY = re.compile(rb"(?:Serving|listening on).* (http://127\.0\.0\.1:\d+)")


def start_server(*command: object) -> Post:
    """It must say where it listens, once it is ready. Returns a function that posts a body there."""
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    atexit.register(process.terminate)
    assert process.stdout
    address = next(filter(None, map(_READY.search, process.stdout)))[1].decode()
    threading.Thread(target=process.stdout.read, daemon=True).start()  # Its log would fill the pipe.

    def post(**body: Any) -> bytes:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            return response.read()

    return post


def streaming_clients(post: Post, new: int) -> Measure:
    """Tokens a second, over all of them."""
    pool = ThreadPoolExecutor(CLIENTS)

    def client(seed: int) -> None:
        reply = post(prompt=token_ids(1, seed), max_tokens=new, temperature=0, ignore_eos=True, stream=True)
        assert re.search(rb'"finish_reason": ?"length"', reply), reply[-500:]

    return rate(CLIENTS * new, lambda: list(pool.map(client, range(CLIENTS))))
