"""The ways in which a notation may write a character within a string: as it is, or as one of its escapes."""

import functools
import string
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]
"""Of numbers or code points, in order. Each has its first and its last."""
ANY: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
NEVER_ESCAPED = frozenset(string.ascii_letters + string.digits + " _-")
"""No writer escapes these. In a name or a pattern, an escape would let the model choose them blindly, by number."""
_JSON_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))


def within(ranges: Ranges, first: int, last: int) -> Ranges:
    return tuple((max(low, first), min(high, last)) for low, high in ranges if low <= last and high >= first)


def _excluding(ranges: Ranges, characters: Iterable[str]) -> Ranges:
    for code in map(ord, characters):
        if within(ranges, code, code):
            ranges = within(ranges, 0, code - 1) + within(ranges, code + 1, 0x10FFFF)
    return ranges


def _by_remainder(ranges: Ranges, divisor: int) -> dict[Ranges, list[int]]:
    """Divides each number. Gives the quotients, grouped by the remainders that go with them."""
    remainders: dict[int, Ranges] = defaultdict(tuple)
    for low, high in ranges:
        for quotient in range(low // divisor, high // divisor + 1):
            start = quotient * divisor
            remainders[quotient] += ((max(low - start, 0), min(high - start, divisor - 1)),)
    grouped = defaultdict(list)
    for quotient, each in remainders.items():
        grouped[each].append(quotient)
    return grouped


def numerals(ranges: Ranges, width: int, base: int = 16) -> str:
    """A regular expression for these numbers in so many digits."""
    if not width:
        return ""
    forms = []
    for rest, firsts in _by_remainder(ranges, base ** (width - 1)).items():
        digits = "".join(dict.fromkeys("".join(f"{first:x}{first:X}" for first in firsts)))
        forms.append(f"[{digits}]{numerals(rest, width - 1, base)}")
    return forms[0] if len(forms) == 1 else f"({'|'.join(forms)})"


def _class(ranges: Ranges) -> str:
    return "[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges) + "]"


@dataclass(frozen=True)
class Quoting:
    must_escape: str = ""
    """If any character must, the notation has JSON's escapes."""
    python: bool = False
    """It has Python's too."""

    def pattern(self, ranges: Ranges) -> str:
        """A regular expression for any one of these characters. Empty if none can be written."""
        return _pattern(self, ranges)


@functools.lru_cache(4096)
def _pattern(quoting: Quoting, ranges: Ranges) -> str:
    plain = _excluding(ranges, quoting.must_escape)
    forms = [_class(plain)] if plain else []
    if not quoting.must_escape:
        return "".join(forms)
    short = _JSON_ESCAPES | ({"'": "'"} if quoting.python else {})
    letters = sorted(ord(letter) for each, letter in short.items() if within(ranges, ord(each), ord(each)))
    if letters:
        forms.append(r"\\" + _class(tuple((code, code) for code in letters)))
    escaped = ranges if ranges == ANY else _excluding(ranges, NEVER_ESCAPED)
    by_number = [("u", 4, 0xFFFF), *([("x", 2, 0xFF), ("U", 8, 0x10FFFF)] if quoting.python else [])]
    for letter, width, last in by_number:
        if fitting := within(escaped, 0, last):
            forms.append(rf"\\{letter}{numerals(fitting, width)}")
    # Past U+FFFF, JSON has a pair of surrogates, each with ten bits.
    for lows, highs in _by_remainder(within(escaped, 0x10000, 0x10FFFF), 0x400).items():
        first = numerals(tuple((0xD7C0 + high,) * 2 for high in highs), 4)
        second = numerals(tuple((0xDC00 + low, 0xDC00 + high) for low, high in lows), 4)
        forms.append(rf"\\u{first}\\u{second}")
    return "|".join(forms)


VERBATIM = Quoting()
JSON_QUOTING = Quoting('"\\' + "".join(map(chr, range(0x20))))


def python_quoting(quote: str) -> Quoting:
    """Templates write a string's line breaks and tabs as they are, so models may too."""
    return Quoting(quote + "\\" + "".join(chr(code) for code in range(0x20) if chr(code) not in "\n\t"), python=True)
