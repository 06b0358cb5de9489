"""The layers on stock MAX ops, which run on any device."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from max.dtype import DType
from max.graph import DeviceRef, ops

from architectures.layers.body import Body
from architectures.layers.layout import Place
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention

_HIDDEN = -1e30
_ACTIVATIONS: dict[str | None, Callable[[Value], Value]] = {
    None: lambda x: x,
    "relu": ops.relu,
    "silu": ops.silu,
    "gelu": ops.gelu,
    "gelu_tanh": lambda x: ops.gelu(x, approximate="tanh"),
}


class PaddedNet(Net):
    """Activations are [batch, steps, width]."""

    def __init__(self, body: Body, inputs: Mapping[str, Any], device: DeviceRef) -> None:
        super().__init__(body, inputs, device)
        self._kept: defaultdict[int, list[Value]] = defaultdict(list)  # Each group's keys and values

    def embed(self, name: str, ids: Value, *, onto: Value | None = None, shift: int = 0, scale: float = 1.0) -> Value:
        rows = ops.gather(self._floats(name), ids + shift, axis=0) * scale
        return rows if onto is None else rows + onto

    def norm(self, x: Value, name: str) -> Value:
        weights = self._floats(name)
        if self.config.norm == "rms":
            return self._unit(x) * weights[0]
        return self._unit(x - ops.mean(x, axis=-1)) * weights[0] + weights[1]

    def outputs(self, results: list[Value]) -> list[Value]:
        return [*results, *(ops.stack(self._kept[group]) for group in sorted(self._kept))]

    def _joined_matmuls(self, x: Value, names: list[str], norm: str | None, activation: str | None) -> Value:
        return ops.concat([self._matmul(x, name, f"{name}.bias", norm, activation, None) for name in names], axis=-1)

    def _attention(self, rows: Value, layer: Attention, place: Place) -> Value:
        if layer.sees == "source":
            source = self.inputs[f"source.{place.group}"].tensor
            mask = ops.unsqueeze(self.inputs["source_mask"].tensor, 1)
            (queries,) = _split_heads(rows, layer.head_dim, layer.heads)
            return _attend(queries, source[2 * place.layer], source[2 * place.layer + 1], mask, layer)

        queries, keys, values = _split_heads(rows, layer.head_dim, layer.heads, layer.kv_heads, layer.kv_heads)
        if layer.head_norms:
            gains = self._floats(layer.head_norms)
            queries, keys = self._unit(queries) * gains[0], self._unit(keys) * gains[1]
        if layer.rope:
            rotation = self._rotation(layer.rope)
            queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        mask = self.inputs["mask"].tensor  # [batch, steps, keys]
        distances = self.inputs["distances"].tensor
        if layer.sees == "past":
            past = self.inputs[f"past.{place.group}"].tensor
            shape = [mask.shape[0], layer.kv_heads, mask.shape[2], layer.head_dim]
            keys = ops.concat([past[2 * place.layer], keys], axis=2).rebind(shape)
            values = ops.concat([past[2 * place.layer + 1], values], axis=2).rebind(shape)
            self._kept[place.group] += [keys, values]
        if layer.window:
            mask = mask + (distances <= -layer.window).cast(DType.float32) * _HIDDEN
        mask = ops.unsqueeze(mask, 1)
        if layer.bias:
            reach = self.tensors[layer.bias].shape[1] // 2
            columns = ops.min(ops.max(distances, -reach), reach) + reach
            mask = mask + ops.gather(self._floats(layer.bias), columns, axis=1).transpose(0, 1)
        return _attend(queries, keys, values, mask, layer)

    def _store_source(self, keys_and_values: Value, layer: Attention, place: Place) -> None:
        self._kept[place.group] += _split_heads(keys_and_values, layer.head_dim, layer.kv_heads, layer.kv_heads)

    def _cosines_and_sines(self, rope: str) -> Value:
        table = self._floats(rope)
        angles = ops.unsqueeze(self.positions.cast(DType.float32), -1) * table[0]
        return ops.concat([ops.cos(angles) * table[1], ops.sin(angles) * table[1]], axis=-1)

    def _matmul(
        self, x: Value, name: str, bias: str, norm: str | None, activation: str | None, residual: Value | None
    ) -> Value:
        y = (self.norm(x, norm) if norm else x) @ self._floats(name).T
        if bias in self.tensors:
            y = y + self._floats(bias)[0]
        if self.tensors[name].gated:
            half = self.tensors[name].shape[0] // 2
            y = _ACTIVATIONS[activation](y[..., :half]) * y[..., half:]
        else:
            y = _ACTIVATIONS[activation](y)
        return y if residual is None else y + residual

    def _unit(self, x: Value) -> Value:
        return x * ops.rsqrt(ops.mean(x * x, axis=-1) + self.config.norm_eps)


def _split_heads(rows: Value, dim: int, *counts: int) -> list[Value]:
    """Splits rows into parts of [batch, count, steps, dim]."""
    parts = ops.split(rows, [count * dim for count in counts], axis=2)
    return [
        part.reshape([*rows.shape[:2], count, dim]).transpose(1, 2) for part, count in zip(parts, counts, strict=True)
    ]


def _attend(queries: Value, keys: Value, values: Value, mask: Value, layer: Attention) -> Value:
    batch, heads, steps, dim = queries.shape

    def repeated(x: Value) -> Value:
        length = x.shape[2]
        shape = [batch, layer.kv_heads, layer.heads // layer.kv_heads, length, dim]
        return ops.unsqueeze(x, 2).broadcast_to(shape).reshape([batch, heads, length, dim])

    weights = ops.softmax(queries @ repeated(keys).transpose(2, 3) * layer.scale + mask)
    return (weights @ repeated(values)).transpose(1, 2).reshape([batch, steps, heads * dim])


def _rotate(heads: Value, rotation: Value) -> Value:
    half = int(heads.shape[-1]) // 2
    rotation = ops.unsqueeze(rotation, 1)
    a, b = heads[..., :half], heads[..., half:]
    cos, sin = rotation[..., :half], rotation[..., half:]
    return ops.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)
