"""The steps that stock ops compute. Every layer takes the same ones, so each is a subgraph, which compiles once.

They read nothing but their operands and their settings.
"""

from collections.abc import Callable, Hashable
from typing import Any

from max.graph import DeviceRef, Graph, ops

from architectures.layers.net import Value

_ACTIVATIONS: dict[str | None, Callable[[Value], Value]] = {
    None: lambda x: x,
    "relu": ops.relu,
    "silu": ops.silu,
    "gelu": ops.gelu,
    "gelu_tanh": lambda x: ops.gelu(x, approximate="tanh"),
}


class Subgraphs:
    """Those of the graph that is being built."""

    def __init__(self, device: DeviceRef) -> None:
        self._device = device
        self._known: dict[Hashable, Graph] = {}

    def call(self, block: Callable[..., Value], *operands: Value | None, **settings: Any) -> Value:
        given = [each for each in operands if each is not None]
        key = block, *(None if each is None else str(each.type) for each in operands), *settings.items()
        if key not in self._known:
            name = f"{Graph.current.name}_{block.__name__}_{len(self._known)}"
            types = [each.type for each in given]
            with Graph.current.add_subgraph(name, input_types=types, devices=[self._device]) as subgraph:
                inputs = (each.tensor for each in subgraph.inputs)
                subgraph.output(block(*(None if each is None else next(inputs) for each in operands), **settings))
            self._known[key] = subgraph
        return ops.call(self._known[key], *given)[0].tensor


def norm(x: Value, weights: Value, residual: Value | None, factor: Value | None, *, kind: str, eps: float) -> Value:
    width = int(weights.shape[1])
    parts = x.reshape([x.shape[0], int(x.shape[1]) // width, width])
    if kind == "rms":
        parts = _unit(parts, eps) * weights[0]
    else:
        parts = _unit(parts - ops.mean(parts), eps) * weights[0] + weights[1]
    y = parts.reshape(x.shape)
    if residual is not None:
        y = y + residual
    return y if factor is None else y * factor


def epilogue(
    y: Value, bias: Value | None, residual: Value | None, *, activation: str | None, scale: float, gated: bool
) -> Value:
    if bias is not None:
        y = y + bias
    if activation == "soft_cap":
        return ops.tanh(y / scale) * scale
    if gated:
        half = int(y.shape[1]) // 2
        y = _ACTIVATIONS[activation](y[:, :half]) * y[:, half:]
    else:
        y = _ACTIVATIONS[activation](y)
    if scale != 1:
        y = y * scale
    return y if residual is None else y + residual


def heads(
    rows: Value, gains: Value | None, rotation: Value | None, *, start: int, count: int, dim: int, role: int, eps: float
) -> Value:
    """[rows, count, dim], from this column on. `gains` have a row for each role."""
    x = rows[:, start : start + count * dim].reshape([rows.shape[0], count, dim])
    if gains is not None:
        x = _unit(x, eps) * gains[role]
    if rotation is None:
        return x
    half = int(rotation.shape[1]) // 2
    rotation = ops.unsqueeze(rotation, 1)
    a, b = x[..., :half], x[..., half : 2 * half]
    cos, sin = rotation[..., :half], rotation[..., half:]
    still = [x[..., 2 * half :]] if 2 * half < dim else []
    return ops.concat([a * cos - b * sin, b * cos + a * sin, *still], axis=-1)


def _unit(x: Value, eps: float) -> Value:
    return x * ops.rsqrt(ops.mean(x * x) + eps)
