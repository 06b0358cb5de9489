"""The kernels that take each row alone, against NumPy."""

import numpy as np
import pytest

from tests.kernels.graphs import EPS
from tests.support.blocks import normal

SHAPES = pytest.mark.parametrize(("rows", "size"), [(1, 21), (3, 64), (150, 131)])


@SHAPES
def test_norm(call, rows, size):
    rng = np.random.default_rng(rows)
    x, residual, gains = normal(rng, rows, 2 * size), normal(rng, rows, 2 * size), normal(rng, 1, size)
    parts = x.reshape(-1, size)
    normalized = (parts / np.sqrt((parts * parts).mean(axis=1, keepdims=True) + EPS) * gains).reshape(x.shape)
    found = call("norm", x.shape, x, gains, residual, np.full((1, 1), 0.5, np.float32))
    np.testing.assert_allclose(found, (normalized + residual) * 0.5, atol=1e-5)


@SHAPES
def test_multiply(call, rows, size):
    rng = np.random.default_rng(rows)
    x, wide, single = normal(rng, rows, size), normal(rng, rows, size + 9), normal(rng, rows, 1)
    assert np.array_equal(call("multiply", x.shape, x, wide, np.array([5], np.int32)), x * wide[:, 5:-4])
    assert np.array_equal(call("multiply", x.shape, x, single, np.zeros(1, np.int32)), x * single)


@SHAPES
def test_scores(call, rows, size):
    logits = np.round(normal(np.random.default_rng(rows), rows, size) * 4)  # Many are equal.
    normalizers, ids, best = call("scores", (rows, 20), logits)
    np.testing.assert_allclose(normalizers, np.logaddexp.reduce(logits.astype(np.float64), axis=1), rtol=1e-6)
    assert np.array_equal(ids, np.argsort(-logits, axis=1, kind="stable")[:, :20])
    assert np.array_equal(best, np.take_along_axis(logits, ids, axis=1))
