"""The layers on stock MAX ops: padded batches, float32 weights and a contiguous cache. Runs on any device."""

from collections.abc import Callable, Mapping
from typing import Any

from max.dtype import DType
from max.graph import DeviceRef, ops

from architectures.layers.net import Net, Value
from architectures.plan import GraphPlan

_HIDDEN = -1e30
_ACTIVATIONS: dict[str | None, Callable[[Value], Value]] = {
    None: lambda x: x,
    "relu": ops.relu,
    "silu": ops.silu,
    "gelu": ops.gelu,
    "gelu_tanh": lambda x: ops.gelu(x, approximate="tanh"),
}


class StockNet(Net):
    """Activations are [batch, steps, width]."""

    def __init__(self, plan: GraphPlan, inputs: Mapping[str, Any], device: DeviceRef) -> None:
        super().__init__(plan, inputs, device)
        self._kept: list[Value] = []

    def embed(self, name: str, ids: Value, *, onto: Value | None = None, shift: int = 0, scale: float = 1.0) -> Value:
        rows = ops.gather(self._floats(name), ids + shift, axis=0) * scale
        return rows if onto is None else rows + onto

    def norm(self, x: Value, name: str) -> Value:
        weights = self._floats(name)
        if self.config.norm == "rms":
            return self._unit(x) * weights[0]
        return self._unit(x - ops.mean(x, axis=-1)) * weights[0] + weights[1]

    def rotation(self, name: str) -> Value:
        rope = self._floats(name)
        angles = ops.unsqueeze(self.positions.cast(DType.float32), -1) * rope[0]
        return ops.concat([ops.cos(angles) * rope[1], ops.sin(angles) * rope[1]], axis=-1)

    def attention(
        self,
        qkv: Value,
        *,
        layer: int | None = None,
        scale: float | None = None,
        rotation: Value | None = None,
        head_norms: str | None = None,
        window: int = 0,
        bias: str | None = None,
    ) -> Value:
        c = self.config
        queries, keys, values = self._heads(qkv, c.heads, c.kv_heads, c.kv_heads)
        if head_norms:
            gains = self._floats(head_norms)
            queries, keys = self._unit(queries) * gains[0], self._unit(keys) * gains[1]
        if rotation is not None:
            queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        mask, distances = self.inputs["mask"].tensor, self.inputs["distances"].tensor  # [batch, steps, keys]
        if layer is not None:
            past = self.inputs["past"].tensor
            shape = [mask.shape[0], c.kv_heads, mask.shape[2], c.head_dim]
            keys = ops.concat([past[2 * layer], keys], axis=2).rebind(shape)
            values = ops.concat([past[2 * layer + 1], values], axis=2).rebind(shape)
            self._kept += [keys, values]
        if window:
            mask = mask + (distances <= -window).cast(DType.float32) * _HIDDEN
        mask = ops.unsqueeze(mask, 1)
        if bias:
            reach = self.tensors[bias].shape[1] // 2
            columns = ops.min(ops.max(distances, -reach), reach) + reach
            mask = mask + ops.gather(self._floats(bias), columns, axis=1).transpose(0, 1)
        return self._attend(queries, keys, values, mask, scale)

    def store_source(self, keys_and_values: Value, *, layer: int) -> None:
        self._kept += self._heads(keys_and_values, self.config.kv_heads, self.config.kv_heads)

    def cross_attention(self, queries: Value, *, layer: int, scale: float | None = None) -> Value:
        source, mask = self.inputs["source"].tensor, ops.unsqueeze(self.inputs["source_mask"].tensor, 1)
        (queries,) = self._heads(queries, self.config.heads)
        return self._attend(queries, source[2 * layer], source[2 * layer + 1], mask, scale)

    def outputs(self, results: list[Value]) -> list[Value]:
        return [*results, ops.stack(self._kept)] if self._kept else results

    def _product(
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

    def _heads(self, rows: Value, *counts: int) -> list[Value]:
        """Splits rows into parts of [batch, count, steps, head_dim]."""
        dim = self.config.head_dim
        parts = ops.split(rows, [count * dim for count in counts], axis=2)
        return [
            part.reshape([*rows.shape[:2], count, dim]).transpose(1, 2)
            for part, count in zip(parts, counts, strict=True)
        ]

    def _attend(self, queries: Value, keys: Value, values: Value, mask: Value, scale: float | None) -> Value:
        batch, heads, steps, dim = queries.shape

        def repeated(x: Value) -> Value:
            kv_heads, length = self.config.kv_heads, x.shape[2]
            shape = [batch, kv_heads, self.config.heads // kv_heads, length, dim]
            return ops.unsqueeze(x, 2).broadcast_to(shape).reshape([batch, heads, length, dim])

        weights = ops.softmax(queries @ repeated(keys).transpose(2, 3) * self._scale(scale) + mask)
        return (weights @ repeated(values)).transpose(1, 2).reshape([batch, steps, heads * dim])


def _rotate(heads: Value, rotation: Value) -> Value:
    half = int(heads.shape[-1]) // 2
    rotation = ops.unsqueeze(rotation, 1)
    a, b, cos, sin = heads[..., :half], heads[..., half:], rotation[..., :half], rotation[..., half:]
    return ops.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)
