"""The names of a split GGUF file's parts. Every start reads them, so this does without the gguf library."""

import re
from pathlib import Path

_PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf")


def all_parts(path: Path) -> list[Path]:
    """In order, given any of them. A file that is not named like a part is its own only part."""
    part = _PART.fullmatch(path.name)
    if not part or not 1 <= int(part["number"]) <= int(part["count"]):
        return [path]
    numbers = range(1, int(part["count"]) + 1)
    return [path.with_name(f"{part['stem']}-{number:05}-of-{part['count']}.gguf") for number in numbers]


def whole_stem(path: Path) -> str:
    """The name without its suffix, and without the number of its part."""
    part = _PART.fullmatch(path.name)
    return part["stem"] if part else path.stem
