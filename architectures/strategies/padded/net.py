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
_ROLES = ("query", "key", "value")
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
        self._seen: dict[Place, list[Value]] = {}  # For the layers that share them

    def embed(self, name: str, ids: Value, *, onto: Value | None = None, shift: int = 0, scale: float = 1.0) -> Value:
        rows = ops.gather(self._floats(name), ids + shift, axis=0) * scale
        return rows if onto is None else rows + onto

    def norm(self, x: Value, name: str, *, residual: Value | None = None, factor: str | None = None) -> Value:
        weights, width = self._floats(name), self.tensors[name].shape[1]
        parts = x.reshape([*x.shape[:-1], int(x.shape[-1]) // width, width])
        if self.config.norm == "rms":
            parts = self._unit(parts) * weights[0]
        else:
            parts = self._unit(parts - ops.mean(parts, axis=-1)) * weights[0] + weights[1]
        y = parts.reshape(x.shape)
        if residual is not None:
            y = y + residual
        return y * self._floats(factor) if factor else y

    def multiply(self, x: Value, factors: Value, first_column: int) -> Value:
        return x * factors[..., first_column : first_column + int(x.shape[-1])]

    def outputs(self, results: list[Value]) -> list[Value]:
        return [*results, *(ops.stack(self._kept[group]) for group in sorted(self._kept))]

    def _joined_matmuls(self, x: Value, names: list[str], norm: str | None, activation: str | None) -> Value:
        parts = [self._matmul(x, name, f"{name}.bias", norm, activation, 1.0, None) for name in names]
        return ops.concat(parts, axis=-1)

    def _attention(self, rows: Value, layer: Attention, place: Place) -> Value:
        if layer.sees == "source":
            source = self.inputs[f"source.{place.group}"].tensor
            mask = ops.unsqueeze(self.inputs["source_mask"].tensor, 1)
            (queries,) = _split_heads(rows, layer.head_dim, layer.heads)
            return _attend(queries, source[2 * place.layer], source[2 * place.layer + 1], mask, layer)

        queries = self._heads(rows, layer, "query")
        mask = self.inputs["mask"].tensor  # [batch, steps, keys]
        distances = self.inputs["distances"].tensor
        if not layer.shares:
            self._seen[place] = self._keys_and_values(rows, layer, place)
        keys, values = self._seen[place]
        if layer.window:
            mask = mask + (ops.abs(distances) >= layer.window).cast(DType.float32) * _HIDDEN
        mask = ops.unsqueeze(mask, 1)
        if layer.bias:
            reach = self.tensors[layer.bias].shape[1] // 2
            columns = ops.min(ops.max(distances, -reach), reach) + reach
            mask = mask + ops.gather(self._floats(layer.bias), columns, axis=1).transpose(0, 1)
        return _attend(queries, keys, values, mask, layer)

    def _keys_and_values(self, rows: Value, layer: Attention, place: Place) -> list[Value]:
        """Those of the past, then those of these rows."""
        new = [self._heads(rows, layer, "key"), self._heads(rows, layer, "value")]
        if layer.sees != "past":
            return new
        past, mask = self.inputs[f"past.{place.group}"].tensor, self.inputs["mask"].tensor
        shape = [mask.shape[0], layer.kv_heads, mask.shape[2], layer.head_dim]
        joined = [ops.concat([past[2 * place.layer + i], new[i]], axis=2).rebind(shape) for i in range(2)]
        self._kept[place.group] += joined
        return joined

    def _heads(self, rows: Value, layer: Attention, role: str) -> Value:
        """[batch, heads, steps, dim], normalized and rotated as the role requires."""
        count = layer.heads if role == "query" else layer.kv_heads
        width = count * layer.head_dim
        start = {"query": 0, "key": layer.heads * layer.head_dim, "value": int(rows.shape[-1]) - width}[role]
        (heads,) = _split_heads(rows[..., start : start + width], layer.head_dim, count)
        if layer.head_norms and (role != "value" or layer.norms_values):
            heads = self._unit(heads) * self._floats(layer.head_norms)[_ROLES.index(role)]
        if layer.rope and role != "value":
            heads = _rotate(heads, self._rotation(layer.rope))
        return heads

    def _store_source(self, keys_and_values: Value, layer: Attention, place: Place) -> None:
        self._kept[place.group] += _split_heads(keys_and_values, layer.head_dim, layer.kv_heads, layer.kv_heads)

    def _cosines_and_sines(self, rope: str) -> Value:
        table = self._floats(rope)
        angles = ops.unsqueeze(self.positions.cast(DType.float32), -1) * table[0]
        return ops.concat([ops.cos(angles) * table[1], ops.sin(angles) * table[1]], axis=-1)

    def _matmul(
        self,
        x: Value,
        name: str,
        bias: str,
        norm: str | None,
        activation: str | None,
        scale: float,
        residual: Value | None,
    ) -> Value:
        y = (self.norm(x, norm) if norm else x) @ self._floats(name).T
        if bias in self.tensors:
            y = y + self._floats(bias)[0]
        if activation == "soft_cap":
            return _soft_cap(y, scale)
        if self.tensors[name].gated:
            half = self.tensors[name].shape[0] // 2
            y = _ACTIVATIONS[activation](y[..., :half]) * y[..., half:]
        else:
            y = _ACTIVATIONS[activation](y)
        if scale != 1:
            y = y * scale
        return y if residual is None else y + residual

    def _unit(self, x: Value) -> Value:
        return x * ops.rsqrt(ops.mean(x * x, axis=-1) + self.config.norm_eps)


def _soft_cap(x: Value, bound: float) -> Value:
    return ops.tanh(x / bound) * bound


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

    scores = queries @ repeated(keys).transpose(2, 3) * layer.scale
    weights = ops.softmax((_soft_cap(scores, layer.cap) if layer.cap else scores) + mask)
    return (weights @ repeated(values)).transpose(1, 2).reshape([batch, steps, heads * dim])


def _rotate(heads: Value, rotation: Value) -> Value:
    half = int(rotation.shape[-1]) // 2
    rotation = ops.unsqueeze(rotation, 1)
    a, b = heads[..., :half], heads[..., half : 2 * half]
    cos, sin = rotation[..., :half], rotation[..., half:]
    still = [heads[..., 2 * half :]] if 2 * half < int(heads.shape[-1]) else []
    return ops.concat([a * cos - b * sin, b * cos + a * sin, *still], axis=-1)
