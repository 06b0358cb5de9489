"""How a family describes its weights, and how a packed tensor is described."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from architectures.config import ModelConfig
from architectures.weights.types import WEIGHT_TYPES

PANEL = 32
"""A packed matrix is cut into panels of this many outputs."""
HOST_PREFIX = "host."
"""Marks a tensor that is used outside the graphs."""
EXACT_HEAD = "exact_head"
"""In a quantized copy's graphs, the head of the model that it guesses for."""


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    layout: Literal["plain", "panels", "gated-panels"]
    shape: tuple[int, int]
    """Before packing. A matrix is [outputs, inputs]."""
    experts: int = 0
    """If set, it is a stack of so many such matrices, each packed by itself."""

    @property
    def gated(self) -> bool:
        return self.layout == "gated-panels"

    @property
    def stored_shape(self) -> tuple[int, int]:
        """[rows, bytes] when plain, else [panels, bytes]."""
        rows, columns = self.shape
        if self.layout == "plain":
            return rows, columns * 4
        weight_type = WEIGHT_TYPES[self.dtype]
        blocks = -(-columns // weight_type.block_weights)
        return -(-rows // PANEL) * (self.experts or 1), blocks * weight_type.block_bytes * PANEL

    @property
    def size(self) -> int:
        return self.stored_shape[0] * self.stored_shape[1]


@dataclass(frozen=True)
class Matrix:
    """Checkpoint matrices that take the same input, joined so that one matmul serves them all."""

    parts: Mapping[str, int]
    """Each one's name and number of outputs."""
    inputs: int
    role: Literal["layer", "vocabulary", "table", "router"] = "layer"
    gated: bool = False
    transposed: bool = False
    """The checkpoint holds [inputs, outputs]."""
    biases: tuple[str, ...] = ()
    """None, or one name for each part."""
    interleaved_heads: int = 0
    """If set, the checkpoint has this many heads one after another, each with its query, key and value."""
    experts: int = 0
    """If set, each part and each bias is a stack, with one for each expert."""

    def in_order(self, rows: np.ndarray) -> np.ndarray:
        """A part's rows or its bias, as the matmul gives its outputs."""
        if not self.interleaved_heads:
            return rows
        return rows.reshape(self.interleaved_heads, 3, -1).swapaxes(0, 1).reshape(rows.shape)

    @property
    def sources(self) -> dict[str, tuple[int, ...]]:
        order = -1 if self.transposed else 1
        shapes: dict[str, tuple[int, ...]] = {name: (n, self.inputs)[::order] for name, n in self.parts.items()}
        shapes |= {name: (n,) for name, n in zip(self.biases, self.parts.values(), strict=False)}
        return {name: (self.experts, *shape) for name, shape in shapes.items()} if self.experts else shapes


@dataclass(frozen=True)
class Array:
    """A small float32 tensor, made from checkpoint tensors of these names and shapes."""

    sources: Mapping[str, tuple[int, ...]]
    shape: tuple[int, int]
    make: Callable[..., np.ndarray]
    optional: bool = False
    """A source that the checkpoint lacks counts as zeros."""
    offset: float = 0.0
    """Added to what `make` gives."""


Spec = Matrix | Array


def linear(
    name: str,
    modules: Mapping[str, int],
    inputs: int,
    *,
    bias: bool = False,
    gated: bool = False,
    transposed: bool = False,
    interleaved_heads: int = 0,
    experts: int = 0,
    role: Literal["layer", "router"] = "layer",
) -> dict[str, Spec]:
    parts = {f"{module}.weight": outputs for module, outputs in modules.items()}
    biases = tuple(f"{module}.bias" for module in modules) if bias else ()
    return {name: Matrix(parts, inputs, role, gated, transposed, biases, interleaved_heads, experts)}


def vocabulary(source: str, config: ModelConfig) -> Matrix:
    return Matrix({source: config.vocab_size}, config.hidden_size, role="vocabulary")


def untied_vocabularies(names: Mapping[str, str], untied: Container[str], config: ModelConfig) -> dict[str, Spec]:
    """Of these checkpoint tensors, given with our names for them, those that do not share the embeddings."""
    return {name: vocabulary(source, config) for source, name in names.items() if source in untied}


def table(source: str, rows: int, width: int) -> Matrix:
    return Matrix({source: rows}, width, role="table")


def stacked(size: int, *sources: str, scale: float = 1.0, offset: float = 0.0) -> Array:
    shapes = dict.fromkeys(sources, (size,))
    return Array(shapes, (len(sources), size), lambda *rows: np.stack(rows) * scale, offset=offset)


def convolution(name: str, module: str, channels: int, taps: int, *, bias: bool) -> dict[str, Spec]:
    """A filter for each channel, as [taps, channels]."""
    filters = Array({f"{module}.weight": (channels, 1, taps)}, (taps, channels), lambda weight: weight[:, 0].T)
    return {name: filters, f"{name}.bias": stacked(channels, f"{module}.bias")} if bias else {name: filters}


def layer_norm(module: str, size: int, *, bias: bool = True) -> Array:
    if bias:
        return stacked(size, f"{module}.weight", f"{module}.bias")
    return Array({f"{module}.weight": (size,)}, (2, size), lambda gains: np.stack([gains, np.zeros_like(gains)]))


def host_linear(name: str, outputs: int, inputs: int, *, bias: bool = True, module: str = "") -> dict[str, Spec]:
    """`module` is the checkpoint's name for it, if that differs."""
    module = module or name
    weight = Array({f"{module}.weight": (outputs, inputs)}, (outputs, inputs), lambda matrix: matrix)
    specs: dict[str, Spec] = {HOST_PREFIX + name: weight}
    if bias:
        specs[f"{HOST_PREFIX}{name}.bias"] = stacked(outputs, f"{module}.bias")
    return specs


def head_name(tensors: Container[str]) -> str:
    """A tied model's embeddings are its output head too."""
    return "head" if "head" in tensors else "embeddings"


def piece_name(name: str, index: int) -> str:
    """A matrix whose parts have different types is stored in pieces."""
    return f"{name}+{index}" if index else name


def pieces(name: str, tensors: Container[str]) -> list[str]:
    found = [name]
    while piece_name(name, len(found)) in tensors:
        found.append(piece_name(name, len(found)))
    return found


def matrix_shapes(tensors: Mapping[str, TensorInfo]) -> dict[str, tuple[int, int]]:
    """Two encodings of a checkpoint differ in these only where one has a matrix in pieces."""
    return {name: info.shape for name, info in tensors.items() if info.layout != "plain"}


def matrix_numbers(tensors: Mapping[str, TensorInfo]) -> dict[str, int]:
    """A graph and an adapter know each matrix by this number."""
    return {name: number for number, name in enumerate(sorted(matrix_shapes(tensors)))}
