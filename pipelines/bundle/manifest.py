"""`manifest.json`: what a bundle holds. docs/formats.md describes it field by field."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from architectures.backends.backend import BackendName
from architectures.plan import Device
from architectures.weights.specs import TensorInfo
from pipelines.bundle.migrations import EARLIER_VERSIONS
from pipelines.checkpoints.contents import Contents
from pipelines.errors import PipelinesError

FORMAT_VERSION = 8
MANIFEST = "manifest.json"
WEIGHTS = "weights.bin"
TOKENIZER = "tokenizer.json"
MEF = "model.mef"
DRAFT = "draft"
"""A folder with another bundle, which guesses ahead for this one."""


class FileRecord(msgspec.Struct, frozen=True, kw_only=True):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class Graphs(msgspec.Struct, frozen=True, kw_only=True):
    """What a MEF was compiled from, and for."""

    signature: str
    strategy: BackendName
    device: Device
    max_version: str
    kernel_fingerprint: str
    platform: str
    cpu_features: list[str]
    gpu_target: str | None
    model: str = ""
    """What a draft's graphs take for granted about its model."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    source: str
    family: str
    encoding: str
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    offsets: dict[str, int]
    """Where each tensor starts in the weights file."""
    files: dict[str, FileRecord]
    contents: Contents | None = None
    graphs: Graphs | None = None
    has_draft: bool = False

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not path.is_file():
            raise PipelinesError(f"{folder} is not a bundle: it has no {MANIFEST}")
        try:
            fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
            if fields.get("format_version") not in (*EARLIER_VERSIONS, FORMAT_VERSION):
                raise PipelinesError(
                    f"{path} has format version {fields.get('format_version')}, but this release reads up to version "
                    f"{FORMAT_VERSION}; upgrade max-pipelines or export the model again"
                )
            return msgspec.convert(fields | {"format_version": FORMAT_VERSION}, cls)
        except msgspec.DecodeError as error:
            raise PipelinesError(f"{path} is damaged ({error}); export the model again") from error
