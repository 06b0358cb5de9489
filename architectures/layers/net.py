"""The operations that a forward pass may use. A family does not know which backend implements them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from architectures.layers.layout import Body, Place
from architectures.layers.specs import Attention
from architectures.weights.specs import head_name, pieces

if TYPE_CHECKING:  # MAX's graph builder is slow to import, and a start from a bundle does without it.
    from max.graph import TensorValue

    Value: TypeAlias = TensorValue
else:
    Value = Any


class Epilogue(NamedTuple):
    """What follows a matmul: `activation(y + bias) * scale + residual`. `soft_cap` takes the scale as its bound."""

    bias: str
    """Used if the model has a tensor of this name."""
    activation: str | None = None
    scale: float = 1.0
    residual: Value | None = None


class Net(ABC):
    """Names are those of the family's `weights` and `layers`. Activations have one row a token."""

    def __init__(self, body: Body, inputs: Mapping[str, Any]) -> None:
        self.body = body
        self.config = body.config
        self.tensors = body.tensors
        self.inputs = inputs

    @property
    def tokens(self) -> Value:
        return self.inputs["tokens"].tensor

    @property
    def positions(self) -> Value:
        return self.inputs["positions"].tensor

    @property
    def segments(self) -> Value:
        return self.inputs["segments"].tensor

    @property
    def states(self) -> Value:
        """For a built-in draft, the final hidden state from which each token was chosen."""
        return self.inputs["states"].tensor

    def embeddings_of(self, side: str) -> str:
        """The name of the encoder's or the decoder's token table. They seldom have their own."""
        own = f"{side}.embeddings"
        return own if own in self.tensors else "embeddings"

    def embed_inputs(self, name: str = "embeddings", *, scale: float = 1.0) -> Value:
        """Each token's embedding, times the scale. The token -1 - i stands for row i of the batch's media instead."""
        return self._embed(name, self.tokens, self.inputs["media"].tensor, None, 0, scale)

    def embed(self, name: str, ids: Value, *, onto: Value | None = None, shift: int = 0, scale: float = 1.0) -> Value:
        """`table[ids + shift] * scale + onto`. A token that stands for media reads the table's first row."""
        return self._embed(name, ids, None, onto, shift, scale)

    @abstractmethod
    def norm(self, x: Value, name: str, *, residual: Value | None = None, factor: str | None = None) -> Value:
        """The family's kind of normalization; with a residual, `(norm(x) + residual) * factor`.

        Rows that are wider than the weights are normalized in parts of that width.
        """

    @abstractmethod
    def multiply(self, x: Value, factors: Value, first_column: int) -> Value:
        """By as many columns of `factors` as `x` has, or by its only column."""

    def join(self, left: Value, right: Value) -> Value:
        """Side by side."""
        raise NotImplementedError("this backend has no drafts")

    def linear(
        self,
        x: Value,
        name: str,
        *,
        norm: str | None = None,
        activation: str | None = None,
        scale: float = 1.0,
        residual: Value | None = None,
    ) -> Value:
        """`activation(norm(x) @ weights.T + bias) * scale + residual`.

        For a gated matrix, the activated first half of the outputs multiplies the second half.
        """
        names = pieces(name, self.tensors)
        if len(names) == 1:
            return self._matmul(x, name, norm, Epilogue(f"{name}.bias", activation, scale, residual))
        assert residual is None and scale == 1
        return self._joined_matmuls(x, names, norm, activation)

    def attention(self, rows: Value, name: str) -> Value:
        """Rows hold queries, keys and values. Without values, the keys serve for both.

        For a layer that sees the source or the model, or shares another's keys, they hold only queries.
        """
        return self._attention(rows, *self._attention_layer(name))

    def recurrent(self, rows: Value, name: str) -> Value:
        """Rows hold what the layer's rule takes."""
        raise NotImplementedError("this backend has no recurrent layers")

    def experts(
        self,
        x: Value,
        logits: Value,
        name: str,
        *,
        chosen: int,
        normalizes: bool,
        norm: str,
        activation: str,
        bound: float = 1.0,
        scale: float = 1.0,
        residual: Value | None = None,
    ) -> Value:
        """`scale * sum(weight * expert(norm(x))) + residual`, over the `chosen` experts with the highest logits.

        An expert is the gated matrix `name.up`, and then `name.down`. The weights are a softmax of the logits: if it
        `normalizes`, only of those that were chosen. Any tensor `name.factors` multiplies them.
        """
        raise NotImplementedError("this backend has no experts")

    def store_source(self, keys_and_values: Value, name: str) -> None:
        """Keeps what this cross-attention layer will read. Comes after the encoder's own attention."""
        layer, place = self._attention_layer(name)
        self._store_source(keys_and_values, replace(layer, sees="all"), place)

    def keep_needed_rows(self, *values: Value) -> list[Value]:
        """Comes where no later layer makes keys. A backend may drop the rows whose result no one reads."""
        return list(values)

    def head(self, hidden: Value) -> list[Value]:
        """The logits."""
        return [self._matmul(hidden, head_name(self.tensors), None, self._head_epilogue)]

    def run(self, forward: "Callable[[Net], Value]", hand_on: "Callable[[Net, Value], Value]") -> list[Value]:
        """A forward pass's hidden states, as they are handed on. A backend may add the head's results."""
        return [hand_on(self, forward(self))]

    def outputs(self, results: list[Value]) -> list[Value]:
        """Ends the graph."""
        return results

    @abstractmethod
    def _embed(
        self, name: str, ids: Value, media: Value | None, onto: Value | None, shift: int, scale: float
    ) -> Value: ...

    @abstractmethod
    def _matmul(self, x: Value, name: str, norm: str | None, epilogue: Epilogue) -> Value:
        """`linear` for a matrix of one type."""

    @abstractmethod
    def _joined_matmuls(self, x: Value, names: list[str], norm: str | None, activation: str | None) -> Value:
        """`linear` for a matrix whose two or three pieces have different types."""

    @abstractmethod
    def _attention(self, rows: Value, layer: Attention, place: Place) -> Value: ...

    @abstractmethod
    def _store_source(self, keys_and_values: Value, layer: Attention, place: Place) -> None: ...

    @property
    def _head_epilogue(self) -> Epilogue:
        if self.config.logit_cap:
            return Epilogue("head.bias", "soft_cap", self.config.logit_cap)
        return Epilogue("head.bias", None, self.config.logit_scale)

    def _attention_layer(self, name: str) -> tuple[Attention, Place]:
        layer = self.body.layers[name]
        assert isinstance(layer, Attention)
        return layer, self.body.cache.places[name]
