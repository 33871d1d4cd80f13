"""The comparisons that an extra spec may make, such as `>= 4` or `<or> a <or> b`."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

_NUMERIC: dict[str, Callable[[Any, float], Any]] = {
    "=": operator.ge,  # In Nova's extra specs, a single "=" means "at least".
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
}
_TEXTUAL: dict[str, Callable[[str, str], bool]] = {
    "s==": operator.eq,
    "s!=": operator.ne,
    "s<": operator.lt,
    "s<=": operator.le,
    "s>": operator.gt,
    "s>=": operator.ge,
    "<in>": operator.contains,
}


def matcher(spec: str) -> Callable[[str], bool]:
    """Return a function that tests a host's value against the extra spec.

    A spec that starts with no operator must equal the value. A value that cannot be compared, such
    as text where a number is needed, fails the test.
    """
    if compare := numeric_test(spec):
        return lambda value: not math.isnan(number := _number(value)) and compare(number)
    match spec.split():
        case ["<or>", *choices]:
            return frozenset(choices[::2]).__contains__
        case ["<all-in>", *parts]:
            return lambda value: bool(parts) and all(part in value for part in parts)
        case [sign, operand, *_] if sign in _TEXTUAL:
            return lambda value: _TEXTUAL[sign](value, operand)
        case [sign, *_] if sign in _TEXTUAL or sign in _NUMERIC:
            return lambda value: False
        case _:
            return lambda value: value == spec


def numeric_test(spec: str) -> Callable[[Any], Any] | None:
    """Return a test of a number or of a whole column, or None if the spec is not numeric."""
    match spec.split():
        case [sign, operand, *_] if sign in _NUMERIC and not math.isnan(bound := _number(operand)):
            return lambda numbers: _NUMERIC[sign](numbers, bound)
    return None


def describe(specs: Mapping[str, str]) -> str:
    return ", ".join(f"{key} {spec!r}" for key, spec in specs.items())


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
