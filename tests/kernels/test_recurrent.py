"""Short convolutions, Mamba2 and the gated delta net against NumPy."""

import numpy as np
import pytest

from architectures.layers.specs import Recurrent
from tests.kernels.graphs import EPS, RECURRENT
from tests.support.blocks import normal

HEADS, TAPS = 6, 4


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def unit(x):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + EPS)


def convolved(x, filters, bias):
    padded = np.pad(x, ((TAPS - 1, 0), (0, 0)))
    return sum(padded[tap : tap + len(x)] * filters[tap] for tap in range(TAPS)) + bias


def scanned(queries, keys, values, decays, rates, *, delta):
    state, outputs = np.zeros((HEADS, keys.shape[2], values.shape[2])), []
    for query, key, value, decay, rate in zip(queries, keys, values, decays, rates, strict=True):
        state = state * decay[:, None, None]
        update = (value - delta * np.einsum("hk,hkv->hv", key, state)) * rate[:, None]
        state = state + key[:, :, None] * update[:, None]
        outputs.append(np.einsum("hk,hkv->hv", query, state))
    return np.array(outputs)


def expected(layer, rows, filters, bias, dynamics, norm):
    if layer.rule == "convolution":
        b, c, x = np.split(rows, 3, axis=1)
        return c * convolved(b * x, filters, bias)
    delta, width, size = layer.rule == "delta", layer.outputs, layer.key_heads * layer.key_dim
    x, gate = (rows[:, : layer.channels], rows[:, layer.channels :]) if delta else (rows[:, width:], rows)
    x, gate = convolved(x[:, : layer.channels], filters, bias), gate[:, :width]
    x, gate = x * sigmoid(x), gate * sigmoid(gate)
    if delta:
        queries, keys, values = np.split(x, [size, 2 * size], axis=1)
    else:
        values, keys, queries = np.split(x, [width, width + size], axis=1)
    queries, keys = (
        np.repeat(each.reshape(len(x), layer.key_heads, -1), HEADS // layer.key_heads, axis=1)
        for each in (queries, keys)
    )
    values, steps = values.reshape(len(x), HEADS, -1), np.logaddexp(rows[:, -HEADS:] + dynamics[1], 0)
    decays = np.exp(-np.exp(dynamics[0]) * steps)
    if delta:
        queries, keys = (each / np.sqrt((each**2).sum(axis=2, keepdims=True) + 1e-6) for each in (queries, keys))
        rates = sigmoid(rows[:, -2 * HEADS : -HEADS])
        y = scanned(queries / layer.key_dim**0.5, keys, values, decays, rates, delta=True)
        return (unit(y) * norm[:, : layer.head_dim]).reshape(len(x), -1) * gate
    y = scanned(queries, keys, values, decays, steps, delta=False) + values * dynamics[2][:, None]
    return unit((y.reshape(len(x), -1) * gate).reshape(len(x), layer.key_heads, -1)).reshape(len(x), -1) * norm


@pytest.mark.parametrize("rule", RECURRENT)
@pytest.mark.parametrize("lengths", [[2], [2, 2, 2], [70, 2, 9]])
def test_a_prompt_and_one_more_token(call, rule, lengths):
    rng = np.random.default_rng(len(lengths))
    sizes = {name: RECURRENT[rule][name] for name in ("head_dim", "key_heads", "key_dim")}
    width = HEADS * sizes["head_dim"]
    channels = width + 2 * sizes["key_heads"] * sizes["key_dim"]
    layer = Recurrent(rule=rule, channels=channels, taps=TAPS, heads=0 if rule == "convolution" else HEADS, **sizes)
    row = {"convolution": 3 * channels, "mamba2": width + channels + HEADS, "delta": channels + width + 2 * HEADS}[rule]
    weights = normal(rng, TAPS, channels) / 2, normal(rng, 1, channels), normal(rng, 3, HEADS), normal(rng, 1, width)
    rows = [normal(rng, length, row) for length in lengths]
    pool, table = np.zeros((3, 2, *layer.state_shape), np.float32), rng.permutation(3)[: len(rows)].astype(np.int32)

    def feed(chunks):
        offsets = np.cumsum([0, *map(len, chunks)], dtype=np.int32)
        batch = np.concatenate(chunks), offsets, table, np.full(offsets[-1], -1, np.int32)
        found = call(rule, (offsets[-1], layer.outputs), pool, *batch, *weights, np.ones(1, np.int32))
        return np.split(found, offsets[1:-1])

    for each, *found in zip(rows, feed([each[:-1] for each in rows]), feed([each[-1:] for each in rows]), strict=True):
        wanted = expected(layer, each.astype(np.float64), *weights)
        np.testing.assert_allclose(np.concatenate(found), wanted, atol=1e-4, rtol=1e-4)
