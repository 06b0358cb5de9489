"""Attention over pages against NumPy, on awkward sizes."""

import itertools
import math

import numpy as np
import pytest

from architectures.weights.quantize import dequantize, quantize
from kvcache.groups import PageGroup
from kvcache.params import PAGE_SIZE, PageSpec
from tests.kernels.graphs import ATTENTIONS
from tests.support.blocks import normal, rounded_to_int8

# A key between two steps may take either. Integers round the softmax weights too, which the reference does not.
TOLERANCES = {"float32": (2e-5, 2e-5), "float16": (2e-5, 0.01), "int16": (1e-4, 2e-3), "q8_0": (0.015, 0.15)}


def as_cached(heads, cache_type):
    if cache_type != "q8_0":
        return heads if cache_type == "int16" else heads.astype(cache_type)
    rows = heads.reshape(-1, heads.shape[-1]).astype(np.float32)
    return dequantize(quantize(rows, "q8_0"), "q8_0")[:, : rows.shape[1]].reshape(heads.shape)


def expected_attention(rows, rotation, bias, heads, kv_heads, cache_type, *, dim, causal, window, rotates, biased, cap):
    queries, keys, values = np.split(rows.astype(np.float64).reshape(len(rows), -1, dim), [heads, heads + kv_heads], 1)
    if rotates:
        cos, sin = np.split(rotation[:, None], 2, axis=2)
        halves = (np.split(each, 2, axis=2) for each in (queries, keys))
        queries, keys = (np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2) for a, b in halves)
    if cache_type == "q8_0":
        queries = rounded_to_int8(queries.reshape(-1, dim).astype(np.float32)).reshape(queries.shape)
    keys, values = (np.repeat(as_cached(each, cache_type), heads // kv_heads, axis=1) for each in (keys, values))
    scores = np.einsum("qhd,khd->hqk", queries, keys, optimize=True) * 0.25
    distance = np.arange(len(rows)) - np.arange(len(rows))[:, None]
    reach = bias.shape[1] // 2
    scores += bias[:, np.clip(distance, -reach, reach) + reach] * biased
    if cap:
        scores = cap * np.tanh(scores / cap)
    scores[:, (causal & (distance > 0)) | (np.abs(distance) >= (window or math.inf))] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, values, optimize=True).reshape(len(rows), -1)


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "lengths", "cache_type"),
    [
        *((heads, kv_heads, [1, 33, 290, 7], "float32") for heads, kv_heads in ((1, 1), (9, 3), (7, 1))),
        *((4, 2, [1, 33, 290, 7], cache_type) for cache_type in ("float16", "int16", "q8_0")),
        *((3, 1, [1030, 530], cache_type) for cache_type in ("float32", "int16", "q8_0")),
    ],
)
def test_attention(call, name, heads, kv_heads, lengths, cache_type):
    rng, settings = np.random.default_rng(heads), ATTENTIONS[name]
    dim = settings["dim"]
    rows = [normal(rng, length, (heads + 2 * kv_heads) * dim) for length in lengths]
    angles = [normal(rng, length, dim // 2) for length in lengths]
    rotations = [np.concatenate([np.cos(each), np.sin(each)], axis=1) for each in angles]
    bias = np.pad(normal(rng, heads, 21), ((0, 0), (PAGE_SIZE, PAGE_SIZE)), "edge")

    def attend(cuts):
        """Through scattered pages that hold NaN, each sequence in chunks that end at these shares of it."""
        pool = np.full((33 * len(lengths), *PageSpec((0, 1), kv_heads, dim, 0, cache_type).shape), 255, np.uint8)
        table, results = rng.permutation(len(pool)).astype(np.int32).reshape(-1, 33), [[] for _ in lengths]
        for low, high in itertools.pairwise(cuts):
            spans = {
                i: slice(int(low * n), int(high * n)) for i, n in enumerate(lengths) if int(low * n) < int(high * n)
            }
            chunk, rotation = (
                np.concatenate([each[i][span] for i, span in spans.items()]) for each in (rows, rotations)
            )
            offsets = np.cumsum([0, *(span.stop - span.start for span in spans.values())], dtype=np.int32)
            batch = offsets, np.array([span.stop for span in spans.values()], np.int32), table[list(spans)]
            inputs = pool, chunk, *batch, rotation, bias, bias, bias, np.ones(1, np.int32)
            found = call(name, (len(chunk), heads * dim), *inputs)
            for i, part in zip(spans, np.split(found, offsets[1:-1]), strict=True):
                results[i].append(part)
        return np.concatenate([part for parts in results for part in parts])

    whole = attend([0, 1])
    expected = [
        expected_attention(*pair, bias, heads, kv_heads, cache_type, **settings)
        for pair in zip(rows, rotations, strict=True)
    ]
    errors = np.abs(whole - np.concatenate(expected)) / max(dim / 128, 1)
    usual, largest = TOLERANCES[cache_type]
    assert np.quantile(errors, 0.8) < usual
    assert errors.max() < largest
    # Short chunks of long sequences are split by segments of keys. One of them crosses from a segment to the next.
    cuts = [0, 0.3, 0.31, 0.99, 0.999, 1] if settings["causal"] else [0, 1]
    assert np.array_equal(whole, attend(cuts))


@pytest.mark.parametrize("cache_type", ["int16", "q8_0"])
@pytest.mark.parametrize("name", ["whole", "two_sided"])
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
@pytest.mark.parametrize("used", [1, 2, 80])
def test_the_largest_sums_do_not_overflow(call, cache_type, name, size, used):
    """Queries equal their keys, or minus them, and all values point one way: Cauchy-Schwarz's worst case.

    A sum that wrapped would give the weight to the wrong keys, or turn the result round.
    """
    dim, length = ATTENTIONS[name]["dim"], 300
    if cache_type == "q8_0":
        size = max(size, 0.01)  # Its scales are float16, which has no room for smaller ones.
    head = (np.arange(dim) < used * dim // 80).astype(np.float32)
    signs = np.where(np.arange(length) % 50 == 7, -1, 1).astype(np.float32)[:, None]
    rows = np.hstack([signs * head * 8, signs * head * 8, signs * head * np.float32(size)])
    pool = np.zeros((10, *PageSpec((0,), 1, dim, 0, cache_type).shape), np.uint8)
    batch = np.array([0, length], np.int32), np.array([length], np.int32), np.arange(10, dtype=np.int32)[None]
    rotation = np.repeat(np.array([[1, 0]], np.float32), dim // 2, axis=1).repeat(length, axis=0)
    bias = np.zeros((1, 2 * PAGE_SIZE + 1), np.float32)
    found = call(name, (length, dim), pool, rows, *batch, rotation, bias, bias, bias, np.zeros(1, np.int32))
    np.testing.assert_allclose(found, rows[:, -dim:], rtol=2e-3, atol=1e-6 * size)


@pytest.mark.parametrize(("cache_type", "error"), [("float32", 0), ("float16", 2e-3), ("int16", 1e-4), ("q8_0", 0.02)])
def test_storing_for_another_sequence(call, cache_type, error):
    rng, lengths, heads, dim = np.random.default_rng(0), [70, 1, 33], 3, 22
    group = PageGroup(PageSpec((0, 1), heads, dim, 0, cache_type), 9)
    rows, table = normal(rng, sum(lengths), 2 * heads * dim), rng.permutation(9).astype(np.int32).reshape(3, 3)
    batch = np.cumsum([0, *lengths], dtype=np.int32), np.array(lengths, np.int32), table
    call("store", (1, 1), group.storage, rows, *batch, np.ones(1, np.int32))

    def stored(name):
        pages = np.array([group.layout.read(name, page)[1] for page in table.flat])
        by_position = pages.swapaxes(1, 2).reshape(3, -1, heads, pages.shape[-1])
        return np.concatenate([each[:length] for each, length in zip(by_position, lengths, strict=True)])

    for name, expected in zip(("key", "value"), np.split(rows, 2, axis=1), strict=True):
        scales = stored(f"{name}_scales").astype(np.float32) if f"{name}_scales" in group.layout.names else 1
        assert np.abs((stored(f"{name}s") * scales).reshape(expected.shape) - expected).max() <= error
