"""A caller's mistake raises PipelinesError, and never hangs."""

import contextlib
import dataclasses
import subprocess
import sys

import numpy as np

import pipelines
from pipelines.options import GenerationOptions, LoadOptions
from tests.support import MINILM, RERANKER

WRONG = [
    None,
    5,
    -1.5,
    True,
    "text\0",
    "\ud800",
    b"bytes",
    [1],
    [None],
    [[]],
    {"a": "b"},
    {1: 2},
    object(),
    np.ones(2),
    np.array(1),
]
FORKING = """
import multiprocessing, os, signal, sys, pipelines

def attempt(action):
    try:
        action()
    except pipelines.PipelinesError as error:
        sys.exit(0 if "spawn" in str(error) else 1)
    sys.exit(2)

def in_a_child(action):
    child = multiprocessing.get_context("fork").Process(target=attempt, args=[action], daemon=True)
    child.start()
    child.join(60)
    return child.exitcode

print(in_a_child(lambda: pipelines.load(sys.argv[1]).generate([5], max_new_tokens=1)))
model, embedder = pipelines.load(sys.argv[1]), pipelines.load(sys.argv[2])
model.generate([5], max_new_tokens=1)
actions = lambda: model.generate([5]), lambda: embedder.embed("a"), lambda: pipelines.load(sys.argv[1])
print(*map(in_a_child, actions), len(model.generate([5], max_new_tokens=1).token_ids), flush=True)
if not os.fork():
    signal.alarm(60)
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_value_of_any_type_works_or_raises_our_error(model, minilm, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ranker, encoder = pipelines.load(RERANKER), minilm.text_encoder()
    options = {field.name: None for field in dataclasses.fields(GenerationOptions)}
    calls = [
        (model.generate, {"prompt": "Hi", **options, "max_new_tokens": 2}),
        (pipelines.load, {"model": tiny_llama, **{field.name: None for field in dataclasses.fields(LoadOptions)}}),
        (pipelines.export, {"model": tiny_llama, "output": "bundle", "weights": True, "target": None}),
        (model.score, {"text": "Hi", "source": None, "stride": None, "logprobs": 0}),
        (model.tokenize, {"text": "Hi", "add_special_tokens": True}),
        (model.detokenize, {"token_ids": [5]}),
        (model.sequence().forward, {"token_ids": [5], "start": None, "all_logits": False, "hidden_states": False}),
        (model.configure, {"max_length": 100, "max_batch_size": 4}),
        (model.cache_dump, {"path": "snapshot", "max_position": None}),
        (model.cache_load, {"path": "snapshot", "max_position": None}),
        (model.set_weights, {"weights": {}}),
        (model.set_input_embeddings, {"embeddings": None}),
        (
            minilm.embed,
            {"texts": "a", **dict.fromkeys(("pooling", "normalize", "prompt_name", "dimensions", "truncate"))},
        ),
        (ranker.rerank, {"query": "a", "documents": ["b"], "top_n": None, "truncate": True}),
        (minilm.text_encoder, {"granularity": 8}),
        (encoder.encode, {"segments": [[5]]}),
        (encoder.warmup, {"batch_size": 1, "token_length": 8}),
    ]
    escaped = []
    for function, usual in calls:
        for name, value in ((name, value) for name in usual for value in WRONG):
            if value is None and name in ("model", "max_new_tokens"):  # Legal, and slow
                continue
            try:
                with contextlib.suppress(pipelines.PipelinesError):
                    function(**usual | {name: value})
            except Exception as error:
                escaped.append(f"{function.__name__}({name}={value!r}): {error!r:.80}")
    assert not escaped, "\n".join(escaped)


def test_a_fork_works_before_a_load_and_is_refused_after_one(model, minilm, tiny_llama):
    printed = subprocess.check_output([sys.executable, "-c", FORKING, tiny_llama, MINILM], text=True, timeout=300)
    assert printed.splitlines() == ["2", "0 0 0 1", "7"]
