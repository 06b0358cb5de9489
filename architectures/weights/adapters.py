"""Lays a LoRA adapter out for `kernels/matmul/adapters.mojo`, whatever the types of the matrices that it changes."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from architectures.weights.layouts import row_order
from architectures.weights.recipes import Recipe
from architectures.weights.specs import PANEL, Matrix, TensorInfo, matrix_numbers
from kvcache.alignment import CACHE_LINE, aligned_zeros

_TYPES = ("float32", "bfloat16", "float16")
"""In the kernel's order."""
_HALF = PANEL // 2
_RANKS = 4
"""Rows of A that are interleaved."""
_FIELDS = 6
"""Of the kernel's `_Update`: the rank, the type, and the addresses of four arrays."""


@dataclass(frozen=True)
class Factors:
    """A checkpoint's matrix gains `scale * b @ a`."""

    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [outputs, rank]
    scale: float


class Adapter:
    """The kernels follow addresses into its memory, so it must outlive each pass that uses it.

    It fits any graph that has the same `matrix_shapes`.
    """

    def __init__(self, factors: Mapping[str, Factors], recipes: Mapping[str, Recipe]) -> None:
        """`factors` are under the names of `adaptable` matrices, and have their shapes."""
        numbers = matrix_numbers({name: recipe.info for name, recipe in recipes.items()})
        packed = {
            name: _pack(recipe.spec, recipe.info, factors)
            for name, recipe in recipes.items()
            if isinstance(recipe.spec, Matrix) and not factors.keys().isdisjoint(recipe.spec.parts)
        }
        # One block, in the order of use: it gets huge pages, and a prefetch that runs on fetches what comes next.
        self._memory = aligned_zeros(sum(_room(array) for arrays in packed.values() for array in arrays))
        self._updates = np.zeros((len(numbers), _FIELDS), np.int64)
        digest, start = hashlib.blake2b(digest_size=16), 0
        for name, arrays in packed.items():
            a, scales, *_ = arrays
            fields = [len(scales), _TYPES.index(a.dtype.name)]
            for array in arrays:
                self._memory[start : start + array.nbytes] = array.ravel().view(np.uint8)
                fields.append(self._memory.ctypes.data + start)
                start += _room(array)
            self._updates[numbers[name]] = fields
            digest.update(f"{name} {a.dtype.name} {a.shape}".encode())
        digest.update(self._memory.data)
        self.key = digest.digest()
        """The same for adapters that compute the same."""
        self.address: int = self._updates.ctypes.data


def adaptable(recipes: Mapping[str, Recipe]) -> dict[str, tuple[int, int]]:
    """The checkpoint's matrices that an adapter may change, each with its outputs and inputs."""
    specs = (recipe.spec for recipe in recipes.values())
    linear = (spec for spec in specs if isinstance(spec, Matrix) and spec.role in ("layer", "router"))
    return {name: (rows, spec.inputs) for spec in linear if not spec.experts for name, rows in spec.parts.items()}


def _room(array: np.ndarray) -> int:
    return array.nbytes + -array.nbytes % CACHE_LINE


def _pack(spec: Matrix, info: TensorInfo, factors: Mapping[str, Factors]) -> list[np.ndarray]:
    """The parts of a joined matrix share one A, in which each has ranks of its own."""
    changed = [factors[name] for name in spec.parts if name in factors]
    types = {array.dtype for each in changed for array in (each.a, each.b)}
    dtype = types.pop() if len(types) == 1 and changed[0].a.dtype.name in _TYPES else np.dtype(np.float32)
    rank = -(-sum(len(each.a) for each in changed) // _RANKS) * _RANKS
    a = np.zeros((rank, -(-spec.inputs // _HALF) * _HALF), dtype)
    scales = np.zeros(rank, np.float32)
    # A last row, which no rank reaches, is for the lanes that a panel leaves empty.
    b = np.zeros((info.shape[0] + 1, rank), dtype)
    reaches = np.zeros(b.shape, bool)
    first_row = first_rank = 0
    for name, outputs in spec.parts.items():
        if own := factors.get(name):
            rows, ranks = slice(first_row, first_row + outputs), slice(first_rank, first_rank + len(own.a))
            a[ranks, : spec.inputs] = own.a
            scales[ranks] = own.scale
            b[rows, ranks] = spec.in_order(own.b)
            reaches[rows, ranks] = True
            first_rank = ranks.stop
        first_row += outputs

    lanes = row_order(replace(info, dtype="float32")).reshape(-1, _HALF)
    kept = reaches[lanes].any(axis=1)  # [halves, rank]; neighbouring parts have neighbouring ranks.
    lines = b[lanes].swapaxes(1, 2)[kept]
    halves = np.zeros((len(lanes) + 1, 2), np.int32)
    halves[:-1, 0] = kept.argmax(axis=1)
    halves[1:, 1] = kept.sum(axis=1).cumsum()
    return [a.reshape(rank // _RANKS, _RANKS, -1, _HALF).swapaxes(1, 2), scales, halves, lines]
