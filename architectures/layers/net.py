"""The layers that a forward pass may use. A model file does not know which implementation it has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

from max.dtype import DType
from max.graph import DeviceRef, TensorType, TensorValue, ops

from architectures.plan import GraphPlan
from architectures.weights.specs import pieces

Value: TypeAlias = TensorValue


class Net(ABC):
    """Weights are named as in the family's `weights`. Activations have one row a token."""

    def __init__(self, plan: GraphPlan, inputs: Mapping[str, Any], device: DeviceRef) -> None:
        self.config = plan.config
        self.tensors = plan.tensors
        self.inputs = inputs
        self.device = device
        self._constants: dict[str, Value] = {}

    @property
    def tokens(self) -> Value:
        return self.inputs["tokens"].tensor

    @property
    def positions(self) -> Value:
        return self.inputs["positions"].tensor

    @property
    def segments(self) -> Value:
        return self.inputs["segments"].tensor

    def embeddings_of(self, side: str) -> str:
        """The name of the encoder's or the decoder's token table. They seldom have their own."""
        own = f"{side}.embeddings"
        return own if own in self.tensors else "embeddings"

    @abstractmethod
    def embed(self, name: str, ids: Value, *, onto: Value | None = None, shift: int = 0, scale: float = 1.0) -> Value:
        """`table[ids + shift] * scale + onto`."""

    @abstractmethod
    def norm(self, x: Value, name: str) -> Value:
        """The family's kind of normalization."""

    def linear(
        self,
        x: Value,
        name: str,
        *,
        norm: str | None = None,
        activation: str | None = None,
        residual: Value | None = None,
    ) -> Value:
        """`activation(norm(x) @ weights.T + bias) + residual`.

        For a gated matrix, the activated first half of the outputs multiplies the second half.
        """
        # Only parts that a checkpoint stores in different types stay apart; these have no residual.
        parts = [
            self._product(x, piece, f"{piece}.bias", norm, activation, residual) for piece in pieces(name, self.tensors)
        ]
        return parts[0] if len(parts) == 1 else ops.concat(parts, axis=-1)

    @abstractmethod
    def rotation(self, name: str) -> Value:
        """Each token's RoPE cosines, then its sines."""

    @abstractmethod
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
        """Self-attention over rows of queries, keys and values.

        With a `layer` it is causal, and extends that layer's cache. Without one, every token sees its whole
        sequence and nothing is kept. `bias` names a table of scores by head and distance.
        """

    @abstractmethod
    def store_source(self, keys_and_values: Value, *, layer: int) -> None:
        """Keeps what a decoder layer's cross-attention will read. Comes after the encoder's own attention."""

    @abstractmethod
    def cross_attention(self, queries: Value, *, layer: int, scale: float | None = None) -> Value:
        """Attention to the source that `store_source` kept."""

    def head(self, hidden: Value) -> list[Value]:
        """The logits."""
        matrix = "head" if "head" in self.tensors else "embeddings"
        return [self._product(hidden, matrix, "head.bias", None, None, None)]

    def with_head(self, hidden: Value) -> list[Value]:
        """A forward pass's hidden states and, if the graph is told of rows that need it, the head's results."""
        return [hidden]

    @abstractmethod
    def outputs(self, results: list[Value]) -> list[Value]:
        """Ends the graph. Keys and values follow the results, where they are not written in place."""

    @abstractmethod
    def _product(
        self, x: Value, name: str, bias: str, norm: str | None, activation: str | None, residual: Value | None
    ) -> Value:
        """One piece of `linear`. The bias is used if the model has a tensor of that name."""

    def _scale(self, scale: float | None) -> float:
        return self.config.head_dim**-0.5 if scale is None else scale

    def _constant(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Value:
        if name not in self._constants:
            constant = ops.constant_external(name, TensorType(dtype, shape, DeviceRef.CPU()))
            self._constants[name] = constant.to(self.device)
        return self._constants[name]

    def _floats(self, name: str) -> Value:
        return self._constant(name, DType.float32, self.tensors[name].shape)
