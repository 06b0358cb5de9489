"""Matmuls, embeddings and experts against NumPy, on awkward sizes."""

import math
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from architectures.weights.adapters import Adapter, Factors
from architectures.weights.layouts import pack, unpack
from architectures.weights.quantize import dequantize, quantize
from architectures.weights.recipes import matrix_recipes
from architectures.weights.specs import Matrix, TensorInfo
from architectures.weights.types import WEIGHT_TYPES
from tests.kernels import graphs
from tests.kernels.graphs import EPS, EXPERTS, JOINED, MATMULS
from tests.support import ROOT
from tests.support.blocks import BYTE_TYPES, Type, normal, random_blocks, rounded_to_int8, rounded_to_int16

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
}


def staged(x, dtype):
    """As a matmul sees its inputs."""
    if dtype == "int16":
        return rounded_to_int16(x.astype(np.float32))
    return rounded_to_int8(x.astype(np.float32), WEIGHT_TYPES[dtype].block_weights) if dtype in BYTE_TYPES else x


def random_matrix(rng, dtype, rows, columns, gated=False):
    """Packed, and as the gguf library or NumPy reads it."""
    padding = -columns % WEIGHT_TYPES[dtype].block_weights
    if dtype in BYTE_TYPES:
        stored = random_blocks(rng, Type[dtype.upper()], rows, columns + padding)
    else:
        stored = quantize(np.pad(normal(rng, rows, columns) / columns**0.5, ((0, 0), (0, padding))), dtype)
    info = TensorInfo(dtype, "gated-panels" if gated else "panels", (rows, columns))
    packed = pack(stored, info)
    assert np.array_equal(unpack(packed, info), stored)
    return packed, dequantize(stored, dtype)[:, :columns].astype(np.float64)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        (1, 1, 1),
        (2, 33, 31),
        (3, 257, 65),
        (4, 1400, 150),
        (6, 800, 33),
        (13, 70, 17),
        (211, 1100, 99),
        (16, 96, 700),
        (1000, 40, 5),
    ],
)
def test_matmul(call, dtype, rows, inputs, outputs):
    rng, settings = np.random.default_rng(rows), MATMULS[dtype]
    width = outputs * (1 + settings["gated"])
    packed, weights = random_matrix(rng, dtype, width, inputs, settings["gated"])
    x, norm, bias = normal(rng, rows, inputs), normal(rng, 2, inputs), normal(rng, 1, width)
    residual = normal(rng, rows, outputs)

    y = staged(x, dtype).astype(np.float64)
    if settings["norm"] != "none":
        centres = settings["norm"] == "layer"
        y -= y.mean(axis=1, keepdims=True) * centres
        y = y / np.sqrt((y * y).mean(axis=1, keepdims=True) + EPS) * norm[0] + norm[1] * centres
    y = y @ weights.T + bias * settings["biased"]
    y = ACTIVATIONS[settings["activation"]](y[:, :outputs]) * (y[:, outputs:] if settings["gated"] else 1)

    found = call(f"linear_{dtype}", y.shape, x, packed, norm, bias, residual)
    np.testing.assert_allclose(found, y * settings["scale"] + residual * settings["adds"], atol=3e-5, rtol=3e-5)
    last = call(f"linear_{dtype}", (1, outputs), x[-1:], packed, norm, bias, residual[-1:])
    assert np.array_equal(last, found[-1:])


@pytest.mark.parametrize("dtype", ["bfloat16", "int16", "q4_k"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 2), (5, 33, 31), (16, 300, 70), (211, 96, 99)])
def test_matmul_with_adapters(call, dtype, rows, inputs, outputs):
    """Beside the same matmul without them, which `test_matmul` checks."""
    rng, gated = np.random.default_rng(rows), MATMULS[dtype]["gated"]
    sizes = [outputs] * 2 if gated else [outputs // 2, outputs - outputs // 2]
    parts = {f"part{i}": size for i, size in enumerate(sizes)}
    packed, weights = random_matrix(rng, dtype, sum(sizes), inputs, gated)
    recipes = matrix_recipes("matrix", Matrix(parts, inputs, gated=gated), [(dtype, len(parts))])
    x, norm, bias = normal(rng, rows, inputs), np.ones((1, inputs), np.float32), np.zeros((1, sum(sizes)), np.float32)
    seen = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + EPS) if gated else x
    sums = staged(seen, dtype) @ weights.T

    adapters, runs = [], []
    for number, start in enumerate(range(0, rows, max(rows // 4, 1))):
        kind, end = (np.float32, ml_dtypes.bfloat16, np.float16)[number % 3], start + max(rows // 5, 1)
        factors, first = {}, 0
        for rank, (name, size) in enumerate(parts.items(), 1 + 3 * number):
            a, b = (normal(rng, rank, inputs) / inputs**0.5).astype(kind), normal(rng, size, rank).astype(kind)
            if number != 1 or first:
                factors[name] = Factors(a, b, 1 / rank)
                sums[start:end, first : first + size] += seen[start:end] @ a.T.astype(float) @ b.T.astype(float) / rank
            first += size
        adapters.append(Adapter(factors, recipes))
        runs.append((start, min(end, rows), adapters[-1].address))
    expected = ACTIVATIONS["silu"](sums[:, :outputs]) * sums[:, outputs:] if gated else sums
    found = call(f"linear_{dtype}", expected.shape, x, packed, norm, bias, bias, runs=np.array(runs))
    np.testing.assert_allclose(found, expected, atol=5e-5, rtol=5e-5)
    for start, _, address in runs:
        row, run = x[start : start + 1], np.array([[0, 1, address]])
        alone = call(f"linear_{dtype}", (1, outputs), row, packed, norm, bias, bias, runs=run)
        assert np.array_equal(alone[0], found[start])


@pytest.mark.parametrize("name", JOINED)
@pytest.mark.parametrize("rows", [1, 5, 110])
def test_joined_matmuls(call, name, rows):
    rng = np.random.default_rng(rows)
    x, matrices, biases, expected = normal(rng, rows, 70), [], [], []
    for dtype, outputs in JOINED[name].items():
        packed, weights = random_matrix(rng, dtype, max(outputs, 1), 70)
        bias = normal(rng, 1, len(weights))
        y = staged(x, dtype)
        matrices.append(packed)
        biases.append(bias)
        expected.append(np.maximum(y @ weights.T + bias, 0)[:, :outputs])
    expected = np.concatenate(expected, axis=1)
    found = call(f"joined_{name}", expected.shape, x, *matrices, *biases, normal(rng, 1, 1))
    np.testing.assert_allclose(found, expected, atol=3e-5, rtol=3e-5)


@pytest.mark.parametrize("dtype", [name for name in BYTE_TYPES if name != "q8_0"])
@pytest.mark.parametrize("rows", [2, 14])
def test_the_largest_products_do_not_overflow(call, dtype, rows):
    """Every input is 127 or -127, and each output has one byte for all its codes and factors."""
    rng, weight_type = np.random.default_rng(0), WEIGHT_TYPES[dtype]
    stored = np.repeat(np.arange(256, dtype=np.uint8), weight_type.block_bytes).reshape(256, -1)
    start = 0
    for size, unit in weight_type.runs:
        if unit < 4:  # Scales, which must be finite
            stored[:, start : start + size] = 120 if dtype == "mxfp4" else 20
        start += size
    x = np.ones((rows, weight_type.block_weights), np.float32)
    x[1::2] = -1
    expected = x @ dequantize(stored, dtype).astype(np.float64).T
    packed, unused = pack(stored, TensorInfo(dtype, "panels", (256, x.shape[1]))), normal(rng, 1, 1)
    found = call(f"linear_{dtype}", expected.shape, x, packed, unused, unused, unused)
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 2, 6, 64])
@pytest.mark.parametrize("size", [1e-12, 1, 1.3, 1e15])
def test_int16_does_not_overflow(call, rows, size):
    """Inputs parallel to their weights are Cauchy-Schwarz's worst case. Row i has i + 1 numbers in each block."""
    rng = np.random.default_rng(0)
    shapes = np.tile(np.tril(np.ones((64, 64), np.float32)), 5) * rng.choice(np.float32([-1, 1]), 320)
    weights, x = np.vstack([shapes, -shapes]) * np.float32(size), shapes[rng.permutation(64)[:rows]] * np.float32(size)
    packed, unused = pack(quantize(weights, "int16"), TensorInfo("int16", "panels", weights.shape)), normal(rng, 1, 1)
    found = call("linear_int16", (rows, len(weights)), x, packed, unused, unused, unused)
    np.testing.assert_allclose(found, x.astype(np.float64) @ weights.T, rtol=2e-4)


@pytest.mark.parametrize("dtype", ["int16", "q4_0", "q4_k"])
def test_integers_pass_on_what_is_not_finite(call, dtype):
    rng = np.random.default_rng(0)
    x, (packed, _), unused = normal(rng, 4, 200), random_matrix(rng, dtype, 40, 200), normal(rng, 1, 1)
    x[0], x[1, 70], x[2, 199] = 0, np.nan, np.inf
    found = call(f"linear_{dtype}", (4, 40), x, packed, unused, unused, unused)
    assert not found[0].any() and np.isnan(found[1:3]).all() and np.isfinite(found[3]).all()


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_embedding(call, dtype):
    rng = np.random.default_rng(0)
    packed, table = random_matrix(rng, dtype, 75, 300)
    ids, base = rng.permutation(73).astype(np.int32), normal(rng, 73, 300)
    media, expected = normal(rng, 3, 300), table[ids + 2] * 0.5 + base
    ids[[4, 70]], expected[[4, 70]] = (-3, -1), media[[2, 0]]
    found = call(f"embedding_{dtype}", base.shape, ids, packed, media, base)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_kernel_that_the_stop_does_not_wait_for_still_ends(call):
    rng = np.random.default_rng(0)
    packed, _ = random_matrix(rng, "float16", 512, 256)
    inputs = normal(rng, 64, 256), packed, normal(rng, 2, 256), normal(rng, 1, 512), normal(rng, 64, 512)
    expected = call("linear_float16", (64, 512), *inputs)
    for _ in range(200):
        assert np.array_equal(call("stops_early", (64, 512), *inputs), expected)


@pytest.mark.extra_compile
def test_a_weight_type_without_a_kernel_does_not_compile(tmp_path):
    command = [sys.executable, "-m", graphs.__name__, "host", tmp_path / "kernels.mef", "q9_9"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode
    assert "no kernel reads this weight type" in ended.stderr


@pytest.mark.parametrize("name", EXPERTS)
@pytest.mark.parametrize(
    ("rows", "hidden", "count"), [(1, 33, 3), (2, 300, 9), (5, 70, 4), (40, 290, 33), (700, 65, 4)]
)
def test_experts(call, name, rows, hidden, count):
    rng, settings = np.random.default_rng(rows), EXPERTS[name]
    inner, chosen, biased = settings["inner"], settings["chosen"], settings["biased"]
    ups = [random_matrix(rng, settings["up_type"], 2 * inner, hidden, gated=True) for _ in range(count)]
    downs = [random_matrix(rng, settings["down_type"], hidden, inner) for _ in range(count)]
    x, residual, norm = normal(rng, rows, hidden), normal(rng, rows, hidden), normal(rng, 1, hidden)
    up_bias, down_bias, factors = normal(rng, count, 2 * inner), normal(rng, count, hidden), normal(rng, 1, count)
    logits = rng.integers(0, 3, (rows, count)).astype(np.float32)  # Most choices are between equals.

    best = np.argsort(-logits, axis=1, kind="stable")[:, :chosen]
    is_chosen = (best[:, :, None] == np.arange(count)).any(axis=1)
    shares = np.exp(logits) * (is_chosen if settings["normalizes"] else 1)
    shares = shares / shares.sum(axis=1, keepdims=True) * is_chosen * (factors if settings["has_factors"] else 1)
    normalized = staged(x / np.sqrt((x * x).mean(axis=1, keepdims=True) + EPS) * norm, settings["up_type"])
    expected = residual.astype(np.float64)
    for expert, ((_, up), (_, down)) in enumerate(zip(ups, downs, strict=True)):
        gate, factor = np.split(normalized @ up.T + up_bias[expert] * biased, 2, axis=1)
        y = staged(ACTIVATIONS["silu"](gate) * factor, settings["down_type"]) @ down.T + down_bias[expert] * biased
        expected += settings["scale"] * shares[:, [expert]] * y

    def run(some, logits=logits):
        packed = (np.concatenate([panels for panels, _ in stack]) for stack in (ups, downs))
        inputs = x[some], logits[some], *packed, norm, up_bias, down_bias, factors, residual[some]
        return call(f"experts_{name}", x[some].shape, *inputs)

    found = run(slice(None))
    errors = np.abs(found - expected) / np.abs(expected).max()
    assert np.quantile(errors, 0.8) < 1e-5
    assert errors.max() < 0.01  # An activation between two steps may take either.
    for some in (slice(-1, None), slice(3)):
        assert np.array_equal(run(some), found[some])
    assert np.isnan(run(slice(None), logits * np.nan)).all()
