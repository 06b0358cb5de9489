"""`Net` on stock MAX ops and on those of `kernels/portable/`, which run on any device."""

from functools import cached_property
from typing import Any

from max.dtype import DType
from max.graph import TensorType, ops

from architectures.backends import portable_blocks as blocks
from architectures.backends.operands import GraphNet
from architectures.layers.layout import Place
from architectures.layers.net import Epilogue, Value
from architectures.layers.specs import Attention

_ROLES = ("query", "key", "value")


class PortableNet(GraphNet):
    """Activations are [tokens, width]. Rows past the last sequence are padding."""

    def norm(self, x: Value, name: str, *, residual: Value | None = None, factor: str | None = None) -> Value:
        operands = x, self._floats(name), residual, self._floats_or_none(factor)
        return self._subgraphs.call(blocks.norm, *operands, kind=self.config.norm, eps=self.config.norm_eps)

    def multiply(self, x: Value, factors: Value, first_column: int) -> Value:
        return x * factors[..., first_column : first_column + int(x.shape[-1])]

    def head(self, hidden: Value) -> list[Value]:
        """The logits, then each row's best id, and a number that is finite if all of the row's logits are."""
        (logits,) = super().head(hidden)
        size = int(logits.shape[1])
        ids = ops.range(0, size, 1, size, dtype=DType.int32, device=self.device)
        # Of equal logits the host takes the first, but a GPU's `argmax` may take any.
        best = ops.min(ids + (logits < ops.max(logits, axis=-1)).cast(DType.int32) * size, axis=-1)
        return [logits, ops.squeeze(best, -1), ops.mean(logits)]

    def _joined_matmuls(self, x: Value, names: list[str], norm: str | None, activation: str | None) -> Value:
        parts = [self._matmul(x, name, norm, Epilogue(f"{name}.bias", activation)) for name in names]
        return ops.concat(parts, axis=-1)

    def _embed(self, name: str, ids: Value, media: Value | None, onto: Value | None, shift: int, scale: float) -> Value:
        info = self.tensors[name]
        rows = self._call(
            "look_up",
            [ids, self._packed(name), self._unused if media is None else media],
            [ids.shape[0], info.shape[1]],
            weight_type=info.dtype,
            shift=shift,
            scale=float(scale),
            has_media=media is not None,
        )
        return rows if onto is None else rows + onto

    def _attention(self, rows: Value, layer: Attention, place: Place) -> Value:
        if layer.sees != "source" and not layer.shares:
            self._store(self._heads(rows, layer, "key"), self._heads(rows, layer, "value"), layer, place)
        pages, count = self._pages(layer, place), rows.shape[0]
        keys = self.inputs["source_keys" if layer.sees == "source" else "keys"].tensor.shape[0]
        scores = self._call(
            "attention_scores",
            [*pages, self._heads(rows, layer, "query"), self._optional(layer.bias)],
            [count, layer.heads, keys],
            scale=float(layer.scale),
            cap=float(layer.cap),
            biased=layer.bias is not None,
        )
        shape = [self._parts, count, layer.heads * layer.head_dim]
        return self._add_parts(self._call("partial_values", [*pages, ops.softmax(scores)], shape))

    def _heads(self, rows: Value, layer: Attention, role: str) -> Value:
        """[rows, heads, dim], normalized and rotated as the role requires."""
        count = layer.heads if role == "query" else layer.kv_heads
        width = count * layer.head_dim
        start = {"query": 0, "key": layer.heads * layer.head_dim, "value": int(rows.shape[-1]) - width}[role]
        gains = self._floats_or_none(layer.head_norms) if role != "value" or layer.norms_values else None
        rotation = self._rotation(layer.rope) if layer.rope and role != "value" else None
        settings = {"start": start, "count": count, "dim": layer.head_dim, "role": _ROLES.index(role)}
        return self._subgraphs.call(blocks.heads, rows, gains, rotation, **settings, eps=self.config.norm_eps)

    def _store_source(self, keys_and_values: Value, layer: Attention, place: Place) -> None:
        shape = [keys_and_values.shape[0], layer.kv_heads, layer.head_dim]
        keys, values = ops.chunk(keys_and_values, 2, axis=1)
        self._store(keys.reshape(shape), values.reshape(shape), layer, place)

    def _store(self, keys: Value, values: Value, layer: Attention, place: Place) -> None:
        ops.inplace_custom("pipelines_store_in_pages", self.device, [*self._pages(layer, place), keys, values])

    def _pages(self, layer: Attention, place: Place) -> list[Any]:
        """The operands that say where each row's keys lie. Layers that see the same keys share their spans."""
        offsets, lengths, table = self._batch(layer, place)
        kind = layer.sees, layer.window
        if kind not in self._spans:
            result = TensorType(DType.int32, [self.tokens.shape[0], 4], self.device)
            settings = {"causal": layer.sees == "past", "window": layer.window}
            self._spans[kind] = ops.custom("pipelines_spans", self.device, [offsets, lengths], [result], settings)[0]
        return [self.inputs[f"pool.{place.group}"], table, self._number(place.layer), self._spans[kind]]

    @cached_property
    def _spans(self) -> dict[tuple[str, int], Any]:
        return {}

    def _cosines_and_sines(self, rope: str) -> Value:
        table = self._floats(rope)
        angles = ops.unsqueeze(self.positions.cast(DType.float32), -1) * table[0]
        return ops.concat([ops.cos(angles) * table[1], ops.sin(angles) * table[1]], axis=-1)

    def _matmul(self, x: Value, name: str, norm: str | None, epilogue: Epilogue) -> Value:
        bias, activation, scale, residual = epilogue
        info = self.tensors[name]
        operands = [self.norm(x, norm) if norm else x, self._packed(name)]
        shape = [self._parts, x.shape[0], info.shape[0]]
        y = self._add_parts(self._call("partial_products", operands, shape, weight_type=info.dtype, gated=info.gated))
        biases = self._floats(bias) if bias in self.tensors else None
        if biases is None and residual is None and not activation and scale == 1 and not info.gated:
            return y
        settings = {"activation": activation, "scale": scale, "gated": info.gated}
        return self._subgraphs.call(blocks.epilogue, y, biases, residual, **settings)

    def _floats_or_none(self, name: str | None) -> Value | None:
        return self._floats(name) if name else None

    @cached_property
    def _subgraphs(self) -> blocks.Subgraphs:
        return blocks.Subgraphs(self.device)

    @property
    def _parts(self) -> Any:
        """Into how many a sum is split."""
        return self.inputs["parts"].tensor.shape[0]

    def _add_parts(self, sums: Value) -> Value:
        return self._call("add_parts", [sums], list(sums.shape[1:]))
