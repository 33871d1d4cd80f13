"""The comparisons that an extra spec may make, such as `>= 4` or `<or> a <or> b`."""

import operator
from collections.abc import Callable

_NUMERIC: dict[str, Callable[[float, float], bool]] = {
    "=": operator.ge,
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


def matches(value: str, spec: str) -> bool:
    """A spec that starts with no operator must equal the value. What cannot be compared fails."""
    match spec.split():
        case ["<or>", *choices]:
            return value in choices[::2]
        case ["<all-in>", *parts]:
            return bool(parts) and all(part in value for part in parts)
        case [sign, *operands] if sign in _TEXTUAL:
            return bool(operands) and _TEXTUAL[sign](value, operands[0])
        case [sign, *operands] if sign in _NUMERIC:
            try:
                return bool(operands) and _NUMERIC[sign](float(value), float(operands[0]))
            except ValueError:
                return False
        case _:
            return value == spec
