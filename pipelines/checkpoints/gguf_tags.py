"""Finds the GGUF file that `owner/repo:TAG` means, among the names of a repository's files."""

import re
from collections.abc import Iterable
from pathlib import Path

from architectures.weights.gguf.file_names import all_parts, whole_stem
from pipelines.errors import PipelinesError

_QUANTIZED = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|MXFP4|NVFP4)(?:_[A-Z0-9]+)*(?![A-Z0-9])")
_FLOAT = re.compile(r"(?<![A-Z0-9])(?:BF|FP?)(?:16|32)(?![A-Z0-9])")


def gguf_models(names: Iterable[str]) -> list[Path]:
    """One file for each model: of a split one, its first part."""
    paths = (Path(name) for name in names if name.lower().endswith(".gguf"))
    return sorted({all_parts(path)[0] for path in paths if not _is_accessory(path)})


def _is_accessory(path: Path) -> bool:
    """A vision projector, a draft or an importance matrix. A model that was quantized with one may say so."""
    name = path.name.upper()
    return (
        "MMPROJ" in name
        or name.startswith(("IMATRIX", "MTP-", "DFLASH-", "EAGLE3-"))
        or ("IMATRIX" in name and not _QUANTIZED.search(name))
    )


def _type_of(path: Path) -> str | None:
    """A name may also have the type that the model was converted from, as `model-bf16.Q4_0.gguf` does."""
    for name in (whole_stem(path), path.parent.name):
        if types := _QUANTIZED.findall(name.upper()) or _FLOAT.findall(name.upper()):
            return str(types[-1])
    return None


def draft_file_for(model: Path, files: Iterable[Path]) -> Path | None:
    """The `mtp-` file that is named after this model. Q8_0 comes first, as the type that floats would be rounded to."""
    found = set()
    for path in files:
        if path.name.startswith("mtp-") and path.suffix == ".gguf":
            name = whole_stem(path).upper().removeprefix("MTP-")
            untyped = _FLOAT.sub("", _QUANTIZED.sub("", name)).strip("-._")
            if re.match(rf"{re.escape(untyped)}($|[-._])", whole_stem(model).upper()):
                found.add((-len(untyped), _type_of(path) != "Q8_0", all_parts(path)[0]))
    return min(found)[-1] if found else None


def tags_of(models: list[Path]) -> list[str]:
    return sorted({_type_of(path) or whole_stem(path) for path in models})


def with_tag(models: list[Path], tag: str) -> list[Path]:
    """A tag is a file's type, or any other run of whole parts of its name."""
    tag = tag.upper()
    if _QUANTIZED.fullmatch(tag) or _FLOAT.fullmatch(tag):
        exact = [path for path in models if _type_of(path) == tag]
        return exact or [path for path in models if _type_of(path) == f"UD-{tag}"]
    exact = [path for path in models if whole_stem(path).upper() == tag]
    whole_parts = re.compile(rf"(^|[-.]){re.escape(tag)}($|[-.])")
    return exact or [path for path in models if whole_parts.search(whole_stem(path).upper())]


def choose_tagged(models: list[Path], repository: str, tag: str) -> Path:
    if not models:
        raise PipelinesError(f"{repository} has no GGUF model for the tag {tag} to choose; name it without a tag")
    found = with_tag(models, tag)
    if not found:
        raise PipelinesError(f"{repository} has no GGUF file with the tag {tag}; it has: {', '.join(tags_of(models))}")
    if len(found) > 1:
        raise PipelinesError(
            f"{repository} has several GGUF files with the tag {tag}: {', '.join(map(str, found))}; "
            "give more of the name as the tag, or leave the tag out and name one with --weight-path"
        )
    return found[0]
