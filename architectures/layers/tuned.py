"""The layers on our Mojo kernels: ragged batches, packed weights and a paged cache."""

from functools import cached_property
from typing import Any

from max.dtype import DType
from max.graph import TensorType, ops

from architectures.layers.net import Net, Value
from kvcache.params import TOP_SCORES

# The kernels number these in the same order.
_LAYOUTS = ("float32", "bfloat16", "float16", "q8_0", "q4_0", "q4_k", "q6_k")
_ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")
_NORMS = (None, "rms", "layer")


class TunedNet(Net):
    def embed(self, name: str, ids: Value, *, onto: Value | None = None, shift: int = 0, scale: float = 1.0) -> Value:
        return self._call(
            "embedding",
            [ids, self._packed(name), self._or_unused(onto), self._crew],
            [ids.shape[0], self.config.hidden_size],
            layout=_LAYOUTS.index(self.tensors[name].dtype),
            shift=shift,
            scale=float(scale),
            adds=onto is not None,
        )

    def norm(self, x: Value, name: str) -> Value:
        kind = _NORMS.index(self.config.norm)
        return self._call("norm", [x, self._floats(name), self._crew], list(x.shape), kind=kind, eps=self._eps)

    def rotation(self, name: str) -> Value:
        shape = [self.positions.shape[0], self.config.head_dim]
        return self._call("rotation", [self.positions, self._floats(name)], shape)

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
        # An encoder's keys are needed only within the op, so every layer puts them in the first one's place.
        return self._attend(
            qkv,
            layer or 0,
            scale,
            causal=layer is not None,
            rotation=rotation,
            norms=head_norms,
            window=window,
            bias=bias,
        )

    def cross_attention(self, queries: Value, *, layer: int, scale: float | None = None) -> Value:
        return self._attend(queries, layer, scale, to_source=True)

    def store_source(self, keys_and_values: Value, *, layer: int) -> None:
        batch = [self.inputs[name] for name in ("row_offsets", "lengths", "page_table")]
        operands = [self.inputs["pool"], keys_and_values, *batch, self._number(layer), self._crew]
        ops.inplace_custom("pipelines_store", self.device, operands, parameters={"dim": self.config.head_dim})

    def head(self, hidden: Value) -> list[Value]:
        """The logits, then each row's log-sum-exp, best ids and best logits."""
        (logits,) = super().head(hidden)
        rows = logits.shape[0]
        types = [
            TensorType(DType.float32, [rows], self.device),
            TensorType(DType.int32, [rows, TOP_SCORES], self.device),
            TensorType(DType.float32, [rows, TOP_SCORES], self.device),
        ]
        summary = ops.custom("pipelines_scores", self.device, [logits, self._crew], types)
        return [logits, *(value.tensor for value in summary)]

    def with_head(self, hidden: Value) -> list[Value]:
        if "head_rows" not in self.inputs:
            return [hidden]
        rows = self.inputs["head_rows"].tensor
        return [hidden, *self.head(self._call("rows", [hidden, rows], [rows.shape[0], hidden.shape[1]]))]

    def outputs(self, results: list[Value]) -> list[Value]:
        ops.inplace_custom("pipelines_dismiss", self.device, [self.inputs["crew"], results[-1]])
        return results

    def _product(
        self, x: Value, name: str, bias: str, norm: str | None, activation: str | None, residual: Value | None
    ) -> Value:
        info, biased = self.tensors[name], bias in self.tensors
        optional = [self._optional(norm), self._optional(bias if biased else None), self._or_unused(residual)]
        return self._call(
            "linear",
            [x, self._packed(name), *optional, self._crew],
            [x.shape[0], info.shape[0] // 2 if info.gated else info.shape[0]],
            layout=_LAYOUTS.index(info.dtype),
            norm=_NORMS.index(self.config.norm if norm else None),
            eps=self._eps,
            biased=biased,
            activation=_ACTIVATIONS.index(activation),
            gated=info.gated,
            adds=residual is not None,
        )

    def _attend(
        self,
        rows: Value,
        layer: int,
        scale: float | None,
        *,
        to_source: bool = False,
        causal: bool = False,
        rotation: Value | None = None,
        norms: str | None = None,
        window: int = 0,
        bias: str | None = None,
    ) -> Value:
        own, source = ("row_offsets", "lengths", "page_table"), ("source_offsets", "source_lengths", "source_table")
        batch = [self.inputs[name] for name in (source if to_source else own)]
        optional = [self._or_unused(rotation), self._optional(norms), self._optional(bias)]
        result = TensorType(DType.float32, [rows.shape[0], self.config.heads * self.config.head_dim], self.device)
        return ops.inplace_custom(
            "pipelines_attention",
            self.device,
            [self.inputs["pool"], rows, *batch, *optional, self._number(layer), self._crew],
            [result],
            parameters={
                "dim": self.config.head_dim,
                "scale": self._scale(scale),
                "stores": not to_source,
                "causal": causal,
                "window": window,
                "rotates": rotation is not None,
                "norm": _NORMS.index(self.config.norm if norms else None),
                "eps": self._eps,
                "biased": bias is not None,
            },
        )[0].tensor

    def _call(self, kernel: str, operands: list[Value], shape: list[Any], **parameters: float) -> Value:
        result = TensorType(DType.float32, shape, self.device)
        return ops.custom(f"pipelines_{kernel}", self.device, operands, [result], parameters)[0].tensor

    def _packed(self, name: str) -> Value:
        return self._constant(name, DType.uint8, self.tensors[name].stored_shape)

    def _number(self, value: int) -> Value:
        """As an operand rather than a parameter, a layer's number costs no compilation of its own."""
        return ops.constant([value], DType.int32, self.device)

    def _optional(self, name: str | None) -> Value:
        return self._floats(name) if name else self._unused

    def _or_unused(self, value: Value | None) -> Value:
        return self._unused if value is None else value

    @cached_property
    def _unused(self) -> Value:
        return ops.constant([[0.0]], DType.float32, self.device)

    @cached_property
    def _crew(self) -> Value:
        handle = TensorType(DType.int64, [2], self.device)
        return ops.inplace_custom("pipelines_hire", self.device, [self.inputs["crew"]], [handle])[0].tensor

    @property
    def _eps(self) -> float:
        return float(self.config.norm_eps)
