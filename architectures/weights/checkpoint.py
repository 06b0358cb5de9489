"""A checkpoint's tensors, read one at a time; and the reader for safetensors files."""

from collections.abc import Callable, Iterable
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

    @classmethod
    def of(cls, array: np.ndarray) -> "Stored":
        name = array.dtype.name
        return cls(name if name in _SAFETENSORS_TYPES.values() else None, array.shape, lambda: array)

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
                    tensors[name] = Stored(dtype, tuple(header.get_shape()), partial(_load, path, name))
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{path} is missing, truncated or not a safetensors file ({error}); download or copy it again"
            ) from error
    return tensors


def _load(path: Path, name: str) -> np.ndarray:
    # Opened anew each time, so that what has been read leaves this process's memory.
    with safe_open(path, framework="numpy") as file:
        return np.asarray(file.get_tensor(name))
