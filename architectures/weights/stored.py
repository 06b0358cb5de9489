"""A checkpoint's tensors, read one at a time; and the reader for safetensors files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors asks it for)
import numpy as np
from safetensors import SafetensorError, safe_open

from architectures.errors import CheckpointError
from architectures.weights.quantize import dequantize

OTHER_FILE = "use another quantization of the model, such as Q4_K_M or Q8_0"
_SAFETENSORS_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Stored:
    dtype: str | None
    """None for a type that cannot hold weights."""
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    load_item: Callable[[int], np.ndarray] | None = None
    """One index of the first axis, where that is cheaper than loading all."""

    @classmethod
    def of(cls, array: np.ndarray) -> "Stored":
        name = array.dtype.name
        return cls(name if name in _SAFETENSORS_TYPES.values() else None, array.shape, lambda: array)

    @classmethod
    def stack(cls, dtype: str | None, shape: tuple[int, ...], load_item: Callable[[int], np.ndarray]) -> "Stored":
        return cls(dtype, shape, lambda: np.stack([load_item(index) for index in range(shape[0])]), load_item)

    def item(self, index: int) -> "Stored":
        load = partial(self.load_item, index) if self.load_item else lambda: self.load()[index]
        return Stored(self.dtype, self.shape[1:], load)

    def items(self) -> Iterator["Stored"]:
        return map(self.item, range(self.shape[0]))

    def some(self, rows: slice) -> "Stored":
        return Stored(self.dtype, (len(range(self.shape[0])[rows]), *self.shape[1:]), lambda: self.load()[rows])

    def rows(self) -> np.ndarray:
        """[rows, bytes]; a vector is one row."""
        return np.ascontiguousarray(self.load()).view(np.uint8).reshape(*self.shape[:-1] or (1,), -1)

    def floats(self) -> np.ndarray:
        assert self.dtype is not None
        return dequantize(self.rows(), self.dtype).reshape(self.shape)

    def equals(self, other: "Stored") -> bool:
        """By value, whatever their types."""
        if self.shape != other.shape or None in (self.dtype, other.dtype):
            return False
        if self.dtype == other.dtype:
            return np.array_equal(self.rows(), other.rows())
        return np.array_equal(self.floats(), other.floats())


def read_safetensors(paths: Iterable[Path]) -> dict[str, Stored]:
    tensors = {}
    for path in paths:
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    header = file.get_slice(name)
                    dtype = _SAFETENSORS_TYPES.get(header.get_dtype())
                    load = partial(_load, path, name)
                    tensors[name] = Stored(dtype, tuple(header.get_shape()), load, load)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{path} is missing, truncated or not a safetensors file ({error}); download or copy it again"
            ) from error
    return tensors


def _load(path: Path, name: str, index: int | None = None) -> np.ndarray:
    # Opened anew each time, so that what has been read leaves this process's memory.
    with safe_open(path, framework="numpy") as file:
        return np.asarray(file.get_tensor(name) if index is None else file.get_slice(name)[index])
