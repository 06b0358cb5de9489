"""A snapshot's tensors, and their file. docs/formats.md has the format."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import DTypeLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from kvcache import migrations
from kvcache.errors import SnapshotError
from kvcache.params import TOP_SCORES
from kvcache.prefix import SCOPE_BYTES
from kvcache.types import CACHE_TYPES

FORMAT = "max-pipelines-cache"
VERSION = "6"
SCORE_FIELDS = {
    "token": "next_tokens",
    "logprob": "next_logprobs",
    "top_ids": "top_ids",
    "top_logprobs": "top_logprobs",
}
Rows = slice | np.ndarray


class Shape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int
    hidden_size: int
    cache_type: str
    state: tuple[int, ...] = ()
    """Of a checkpoint, if the model has recurrent layers."""


def _tensor_types(
    shape: Shape, count: int, entries: int | None, checkpoints: int
) -> dict[str, tuple[DTypeLike, tuple[int, ...]]]:
    """With `entries`, the number of pairs of a position and a layer that have keys, those of a sparse file."""
    leading = (count, shape.layers) if entries is None else (entries,)
    cache_type = CACHE_TYPES[shape.cache_type]
    types: dict[str, tuple[DTypeLike, tuple[int, ...]]] = {
        "tokens": (np.int32, (count,)),
        "parents": (np.int32, (count,)),
        "ends": (np.int32, (count,)),
        "scopes": (np.uint8, (count, SCOPE_BYTES)),
        "keys": (cache_type.numbers, (*leading, shape.kv_heads, shape.head_dim)),
        "values": (cache_type.numbers, (*leading, shape.kv_heads, shape.head_dim)),
        "hidden": (np.float32, (count, shape.hidden_size)),
        "next_tokens": (np.int32, (count,)),
        "next_logprobs": (np.float32, (count,)),
        "top_ids": (np.int32, (count, TOP_SCORES)),
        "top_logprobs": (np.float32, (count, TOP_SCORES)),
    }
    if cache_type.scales:
        blocks = cache_type.scale_count(shape.head_dim)
        types["key_scales"] = types["value_scales"] = (cache_type.scales, (*leading, shape.kv_heads, blocks))
    if entries is not None:
        types["kept"] = (np.int32, (count, shape.layers))
    if shape.state:
        types["state_rows"] = (np.int32, (checkpoints,))
        types["states"] = (np.float32, (checkpoints, *shape.state))
    return types


def is_snapshot(path: Path) -> bool:
    try:
        with safe_open(path, framework="numpy") as file:
            return bool((file.metadata() or {}).get("format") == FORMAT)
    except (SafetensorError, OSError):
        return False


class Snapshot:
    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self.tensors = tensors
        self._entries: np.ndarray | None = None  # [rows, layers]: where each one's keys lie, if not all have some
        if "kept" in tensors:
            self._entries = np.cumsum(tensors["kept"] != 0).reshape(tensors["kept"].shape) - 1

    @classmethod
    def empty(cls, shape: Shape, kept: np.ndarray, checkpoints: int) -> "Snapshot":
        """`kept` is [rows, layers], and 1 where there will be keys and values."""
        entries = None if kept.all() else int(kept.sum())
        types = _tensor_types(shape, len(kept), entries, checkpoints)
        tensors: dict[str, np.ndarray] = {name: np.zeros(size, kind) for name, (kind, size) in types.items()}
        return cls(tensors if entries is None else tensors | {"kept": kept})

    @classmethod
    def read(cls, path: Path, shape: Shape, fingerprints: Sequence[str]) -> "Snapshot":
        """Checked views of the mapped file; the library's own reader would copy each tensor first."""
        if not is_snapshot(path):
            raise SnapshotError(f"{path} is missing, truncated or not a cache snapshot")
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata()
            sizes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
        version = metadata.get("version")
        if version != VERSION and version not in migrations.VERSIONS:
            raise SnapshotError(f"{path} has format version {version}; this release reads up to {VERSION}")
        if metadata.get("fingerprint") not in fingerprints:
            raise SnapshotError(f"{path} was saved under other weights, another encoding or another config")
        saved = metadata.get("cache_type", "float32")
        if saved != shape.cache_type and not migrations.converts(version, saved, shape.cache_type):
            raise SnapshotError(f"{path} holds a {saved} cache, not {shape.cache_type}; give --kv-cache-dtype {saved}")

        entries = math.prod(sizes.get("keys", ())[:1]) if "kept" in sizes else None
        count, checkpoints = (math.prod(sizes.get(name, ())) for name in ("tokens", "state_rows"))
        types = _tensor_types(shape._replace(cache_type=saved), count, entries, checkpoints)
        for name in migrations.VERSIONS.get(version, ()):
            del types[name]
        memory = np.memmap(path, np.uint8, "r").data
        start = len(memory) - sum(np.dtype(kind).itemsize * math.prod(size) for kind, size in types.values())
        if sizes != {name: size for name, (_, size) in types.items()} or start < 0:
            raise SnapshotError(f"{path} is damaged: its tensors are not those of this model's cache")
        tensors: dict[str, np.ndarray] = {}
        for name, size in sizes.items():
            tensors[name] = np.frombuffer(memory, types[name][0], math.prod(size), start).reshape(size)
            start += tensors[name].nbytes

        parents = tensors["parents"]
        is_tree = np.all((parents >= -1) & (parents < np.arange(len(parents))))
        adds_up = entries is None or np.count_nonzero(tensors["kept"]) == entries
        has_rows = all(0 <= row < count for row in tensors.get("state_rows", ()))
        if _checksum(tensors) != metadata.get("xxh3") or not (is_tree and adds_up and has_rows):
            raise SnapshotError(f"{path} is damaged: it does not match its checksum")
        return cls(tensors if version == VERSION else migrations.upgraded(tensors, shape.cache_type))

    def write(self, path: Path, fingerprint: str, cache_type: str) -> None:
        metadata = {"format": FORMAT, "version": VERSION, "fingerprint": fingerprint, "cache_type": cache_type}
        metadata["xxh3"] = _checksum(self.tensors)
        try:
            save_file(self.tensors, path, metadata)
        except SafetensorError as error:
            raise SnapshotError(f"could not write the snapshot: {error}") from error

    def has(self, rows: Rows, layers: tuple[int, ...]) -> bool:
        """Whether all these rows have the keys and values of all these layers."""
        return self._entries is None or bool(self.tensors["kept"][rows][:, list(layers)].all())

    def get(self, name: str, rows: Rows, layers: tuple[int, ...]) -> np.ndarray:
        """The keys, the values or their scales, as [rows, layers, heads, dim]."""
        if self._entries is None:
            return self.tensors[name][rows][:, _index(layers)]
        return self.tensors[name][self._entries[rows][:, _index(layers)]]

    def put(self, name: str, rows: slice, layers: tuple[int, ...], values: np.ndarray) -> None:
        if self._entries is None:
            self.tensors[name][rows, _index(layers)] = values
        else:
            self.tensors[name][self._entries[rows, _index(layers)]] = values


def _checksum(tensors: dict[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _index(layers: tuple[int, ...]) -> slice | list[int]:
    """A slice where one will do, since that copies nothing."""
    return slice(len(layers)) if layers == tuple(range(len(layers))) else list(layers)
