"""Checks of a caller's arguments. Each failure names the argument."""

import contextlib
import math
import numbers
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipelines.errors import OptionError

PathLike = str | os.PathLike[str]
_NOT_IN_A_PATH = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # The other surrogates stand for undecodable bytes.


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, whole: bool = False) -> None:
    """None passes."""
    typed = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if value is None or (typed and low <= value <= high and abs(value) != math.inf):
        return
    wanted = "a whole number" if whole else "a number"
    if high < math.inf:
        wanted += f" from {low} to {high}"
    elif low > -math.inf:
        wanted += f", at least {low}"
    raise OptionError(name, f"must be {wanted}, not {value!r}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value is not None and not (isinstance(value, Hashable) and value in choices):
        raise OptionError(name, f"must be one of {', '.join(map(str, choices))}, not {value!r}")


def check_kind(name: str, value: object, kind: Any, described: str, *, optional: bool = True) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise OptionError(name, f"must be {described}, not {type(value).__name__}")


def check_switch(name: str, value: Any) -> None:
    """A text such as "false" would count as true."""
    if value is not None and not (isinstance(value, Hashable) and value in (True, False)):
        raise OptionError(name, f"must be True or False, not {value!r}")


def checked_path(name: str, value: Any) -> Path:
    check_kind(name, value, str | os.PathLike, "a path", optional=False)
    if _NOT_IN_A_PATH.search(str(value)):
        raise OptionError(name, "holds a character that no path can have")
    return Path(value)


def as_bytes(name: str, size: Any) -> int:
    """Under a megabyte, the unit was most likely forgotten."""
    from pydantic import ByteSize, TypeAdapter

    with contextlib.suppress(ValueError, OverflowError):
        if (count := int(TypeAdapter(ByteSize).validate_python(size))) >= 10**6:
            return count
    raise OptionError(name, f"must be a size of at least 1MB, such as 500MB or 20GiB, not {size!r}")


def is_list(value: Any) -> bool:
    """Whether it has items in an order, as a list, a tuple or an array has."""
    indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__") and getattr(value, "ndim", 1) > 0
    return indexed and not isinstance(value, str | bytes | Mapping)


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Of an option that takes one value or several."""
    if value is None:
        return ()
    return tuple(value) if is_list(value) else (value,)
