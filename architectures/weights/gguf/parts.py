"""Opens a GGUF file, or all the parts of a split one, and checks that they belong together."""

import re
from dataclasses import dataclass
from pathlib import Path

import gguf

from architectures.errors import CheckpointError
from architectures.weights.gguf.file_names import all_parts
from architectures.weights.stored import OTHER_FILE

_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
_RETIRED_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}


@dataclass(frozen=True)
class Part:
    path: Path
    reader: gguf.GGUFReader
    number: int
    """From 1, as in the file's name."""
    count: int
    total_tensors: int
    """In all the parts together."""


def open_parts(path: Path) -> list[Part]:
    """Given any of them. The first has the settings and the vocabulary."""
    paths = all_parts(path)
    missing = [each for each in paths if each != path and not each.is_file()]
    if len(missing) == len(paths) - 1:  # It is alone. A merged file may have kept the name of a part.
        part = _open(path)
        if part.count == 1:
            return [part]
        if not missing:
            raise CheckpointError(
                f"{path} is part {part.number} of {part.count} of a split GGUF file; the parts are found by their "
                f"names, so this one's must end in -{part.number:05}-of-{part.count:05}.gguf"
            )
    if missing:
        others = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(f"{missing[0]} is missing{others}; a split GGUF file needs all its parts in one folder")
    parts = [_open(each) for each in paths]
    _check_places(parts)
    _check_tensors(parts)
    return parts


def _open(path: Path) -> Part:
    try:
        reader = gguf.GGUFReader(path)
        split = {key: int(field.contents()) for key, field in reader.fields.items() if key in _SPLIT_KEYS}
    except (ValueError, IndexError, KeyError, OSError, OverflowError, TypeError) as error:
        raise _explain(path, error) from error
    if reader.byte_order == "S":
        raise CheckpointError(f"{path} was converted for a big-endian machine; use the ordinary file")
    index, count, total_tensors = (split.get(key, 0) for key in _SPLIT_KEYS)
    return Part(path, reader, index + 1, max(count, 1), total_tensors)  # Merging leaves a count of 0.


def _explain(path: Path, error: Exception) -> CheckpointError:
    if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
        kind = _RETIRED_TYPES.get(int(unknown[1]), f"number {unknown[1]}")
        return CheckpointError(f"{path} has tensors of the type {kind}, which is not supported; {OTHER_FILE}")
    if version := re.search(r"version (\d+)", str(error)):
        return CheckpointError(f"{path} has GGUF version {version[1]}, which is not supported; use another conversion")
    return CheckpointError(f"{path} is truncated or not a GGUF file ({error}); download it again")


def _check_places(parts: list[Part]) -> None:
    for number, part in enumerate(parts, 1):
        if (part.number, part.count) != (number, len(parts)):
            found = f"part {part.number} of {part.count}" if part.count > 1 else "a whole GGUF file"
            raise CheckpointError(f"{part.path} is named as part {number} of {len(parts)}, but it is {found}")


def _check_tensors(parts: list[Part]) -> None:
    """Parts carry no mark of their model, so their tensors are all that there is to go by."""
    first = parts[0]
    holders: dict[str, Part] = {}
    for part in parts:
        foreign = f"{part.path} does not belong with"
        if part.total_tensors != first.total_tensors:
            raise CheckpointError(
                f"{foreign} {first.path.name}: its model has {part.total_tensors} tensors, not {first.total_tensors}"
            )
        for tensor in part.reader.tensors:
            if (holder := holders.setdefault(tensor.name, part)) is not part:
                raise CheckpointError(f"{foreign} {holder.path.name}: both have the tensor {tensor.name}")
    if len(holders) != first.total_tensors:
        raise CheckpointError(
            f"the parts of {first.path} have {len(holders)} tensors, not {first.total_tensors}, "
            "so one is from another split; download them again"
        )
