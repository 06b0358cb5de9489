"""Rules for the numbers within a schema's bounds, in plain digits or with an exponent."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal
from fractions import Fraction

from dataprocessing.schemas.branches import Schema
from pipelines.grammar.characters import numerals, within
from pipelines.grammar.lark import Rules, either, regex

_WHOLE, _FRACTION, _ZEROS = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?", r"(\.0{1,6})?"
_LEAST_EXPONENT, _GREATEST_EXPONENT = -324, 307
_GREATEST_POWER = 18
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_INFINITY = Decimal("inf")


@dataclass(frozen=True)
class _Interval:
    low: Decimal
    high: Decimal
    has_low: bool = True
    has_high: bool = True

    def __contains__(self, value: Decimal | int) -> bool:
        return (self.low < value or (self.has_low and value == self.low)) and (
            value < self.high or (self.has_high and value == self.high)
        )

    def __bool__(self) -> bool:
        return self.low < self.high or self.low in self

    def __and__(self, other: "_Interval") -> "_Interval":
        low, high = max(self.low, other.low), min(self.high, other.high)
        return _Interval(low, high, low in self and low in other, high in self and high in other)

    def __neg__(self) -> "_Interval":
        return _Interval(-self.high, -self.low, self.has_high, self.has_low)

    def scaled(self, exponent: int) -> "_Interval":
        return _Interval(self.low.scaleb(exponent), self.high.scaleb(exponent), self.has_low, self.has_high)


_MANTISSAS = _Interval(Decimal(1), Decimal(10), has_high=False)


def _interval(branch: Schema) -> _Interval:
    def bound(key: str, usual: Decimal) -> Decimal:
        return Decimal(repr(branch[key])) if key in branch else usual

    inclusive = _Interval(bound("minimum", -_INFINITY), bound("maximum", _INFINITY))
    return inclusive & _Interval(
        bound("exclusiveMinimum", -_INFINITY), bound("exclusiveMaximum", _INFINITY), False, False
    )


def _above(bound: Decimal, *, inclusive: bool) -> str:
    """Among the numerals without a sign or an exponent, matches those above the bound."""
    digits = format(bound.copy_abs(), "f")
    whole, _, fraction = digits.partition(".")
    fraction, point = fraction.rstrip("0"), rf"{whole}\."
    forms = [f"[0-9]{{{len(whole) + 1},}}{_FRACTION}", f"{point}{fraction}[0-9]*[1-9][0-9]*"]
    for at, digit in enumerate(map(int, whole)):
        if digit < 9:
            forms.append(f"{whole[:at]}[{digit + 1}-9][0-9]{{{len(whole) - at - 1}}}{_FRACTION}")
    for at, digit in enumerate(map(int, fraction)):
        if digit < 9:
            forms.append(f"{point}{fraction[:at]}[{digit + 1}-9][0-9]*")
    if inclusive:
        forms.append(f"{point}{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    return regex("|".join(forms))


def _digits(sizes: _Interval, fraction: str = _FRACTION) -> str:
    parts = [regex(_WHOLE + fraction)]
    if 0 not in sizes:
        parts.append(_above(sizes.low, inclusive=sizes.has_low))
    if sizes.high.is_finite():
        parts.append(f"~{_above(sizes.high, inclusive=not sizes.has_high)}")
    return f"({' & '.join(parts)})"


def _exponents(first: int, last: int) -> str:
    forms = []
    for sign, sizes in ((r"\+?", (max(first, 0), last)), ("-", (max(-last, 0), -first))):
        if sizes[0] <= sizes[1]:
            by_width = {width: within((sizes,), 0, 10**width - 1) for width in (1, 2, 3)}
            forms += [sign + numerals(fitting, width, 10) for width, fitting in by_width.items() if fitting]
    return regex(f"[eE]({'|'.join(forms)})")


def _decimals(sizes: _Interval) -> Iterator[str]:
    """Only with the least and the greatest exponent do the digits before it matter."""
    yield _digits(sizes)
    if not sizes.high:
        return
    first = sizes.low.adjusted() if sizes.low else _LEAST_EXPONENT
    last = min(sizes.high.adjusted(), _GREATEST_EXPONENT) if sizes.high.is_finite() else _GREATEST_EXPONENT
    if first + 1 < last:
        yield f"{_digits(_MANTISSAS)} {_exponents(first + 1, last - 1)}"
    for exponent in (first, last):
        if mantissas := sizes.scaled(-exponent) & _MANTISSAS:
            yield f"{_digits(mantissas)} {_exponents(exponent, exponent)}"


def _integers(sizes: _Interval) -> Iterator[str]:
    """A fraction before an exponent is left out: it would turn a model's 4.5 into 4.5e1."""
    yield _digits(sizes, _ZEROS)
    for digit in range(1, 10):
        if powers := [power for power in range(1, _GREATEST_POWER + 1) if digit * 10**power in sizes]:
            yield f'"{digit}" {_exponents(powers[0], powers[-1])}'


def _spellings(interval: _Interval, *, whole: bool) -> Iterator[str]:
    spell = _integers if whole else _decimals
    sizes = _Interval(Decimal(0), _INFINITY)
    if interval & sizes:
        yield from spell(interval & sizes)
    if interval.low < 0:
        yield f'"-" {either(spell(-interval & sizes))}'


def listed_numbers(rules: Rules, values: list[float]) -> str:
    forms = []
    for value in values:
        plain = format(Decimal(repr(value)).normalize(), "f")
        forms += [re.escape(repr(value)), re.escape(plain) + ("0{0,6}" if "." in plain else _ZEROS)]
    return rules.terminal(regex("|".join(forms)))


def _multiples(rules: Rules, branch: Schema, interval: _Interval) -> str | None:
    """Only llguidance has a pattern for multiples, and it wants as many decimals as the step has.

    So each smaller number of decimals gets the least step that has no more.
    """
    step, forms = Decimal(repr(branch["multipleOf"])).normalize(), []
    if step <= 0:
        raise ValueError("multipleOf must be above 0")
    decimals = 0 if branch["type"] == "integer" else max(-int(step.as_tuple().exponent), 0)
    for count in range(decimals + 1):
        coarser = step * Fraction(step.scaleb(count)).denominator
        lowest = (interval.low / coarser).to_integral_value(ROUND_CEILING) * coarser
        if lowest.is_infinite() or lowest in interval or lowest + coarser in interval:
            limits = {key: branch[key] for key in _BOUNDS if key in branch} | {"multipleOf": float(coarser)}
            limits |= {"type": "number" if count else "integer", "x-guidance": {"whitespace_flexible": False}}
            forms.append(rules.add(f"%json {json.dumps(limits)}") + ("" if count else f" {regex(_ZEROS)}"))
    return either(forms) if forms else None


def number(rules: Rules, branch: Schema) -> str | None:
    """None if no number fits."""
    interval, whole = _interval(branch), branch["type"] == "integer"
    if not interval:
        return None
    if "multipleOf" in branch:
        return _multiples(rules, branch, interval)
    if not whole and interval == _interval({}):
        return rules.terminal(f'"-"? {regex(_WHOLE + _FRACTION)} {_exponents(_LEAST_EXPONENT, _GREATEST_EXPONENT)}?')
    return rules.terminal(either(_spellings(interval, whole=whole)))
