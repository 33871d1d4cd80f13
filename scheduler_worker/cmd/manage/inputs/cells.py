"""Reads the value of one field, such as a table's cell, as people type it or programs print it.

Each reader takes the field's name, for its error messages, and the value.
"""

import ast
import re
from collections import Counter
from typing import Any

from scheduler_worker.bus.wire.plain_json import as_plain_json
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse

BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "1", "enabled"), True),
    **dict.fromkeys(("false", "no", "n", "0", "disabled"), False),
}


def whole_number(name: str, value: Any) -> int:
    """Reads a whole number. "8,192" and "8.192" are refused, as they may be fractions."""
    if match := re.fullmatch(r"([0-9]{1,18})([.,]00?)?", str(value).strip()):
        return int(match[1])
    if (number := _scientific(str(value))) is not None and number.is_integer():
        return int(number)
    raise InvalidRequest(f"{name}: {value!r} is not a whole number; write only digits, as in 8192")


def decimal_number(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[0-9]+(\.[0-9]*|,[0-9]{1,2})?", value.strip()):
        return float(value.replace(",", "."))
    if (number := _scientific(value)) is not None:
        return number
    raise InvalidRequest(f"{name}: {value!r} is not a number; write it as in 1.5")


def _scientific(text: str) -> float | None:
    """Reads a number like 1.3E+05, which a spreadsheet writes if a column is too narrow."""
    is_scientific = re.fullmatch(r"[0-9]([.,][0-9]+)?[eE][-+]?[0-9]{1,2}", text.strip())
    return float(text.replace(",", ".")) if is_scientific else None


def boolean(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if (meaning := BOOLEAN_WORDS.get(value.strip().lower())) is None:
        raise InvalidRequest(f"{name}: {value!r} is neither true nor false")
    return meaning


def words(name: str, value: Any) -> Any:
    return re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value


def mapping(name: str, value: Any) -> dict[str, Any]:
    """Reads a mapping, which `openstack` prints as {'a': '1', 'b': '2'} or as a='1', b='2'."""
    if isinstance(value, str):
        value = _python_literal(value) if value.startswith("{") else _quoted_pairs(value)
        if value is None:
            raise InvalidRequest(f"{name}: is not keys with values; write them as in a='1', b='2'")
        as_plain_json(value, name)
    return parse(value, dict[str, Any], name)


def _python_literal(text: str) -> Any:
    try:
        # The CSV of `openstack` doubles each backslash.
        return ast.literal_eval(text.replace("\\\\", "\\"))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None


def _quoted_pairs(text: str) -> dict[str, str] | None:
    """Reads a='1', b='2'. Quotes in a value are not escaped, so it ends only at the next key."""
    parts = re.split(r"(?<='), ?(?=[^=']++=')", text)
    pairs = [re.fullmatch(r"([^=']++)='(.*)'", part) for part in parts]
    return unique_keys([(pair[1], pair[2]) for pair in pairs if pair]) if all(pairs) else None


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a dict, and refuses a repeated key, of which JSON and YAML silently keep the last."""
    if len(unique := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidRequest(f"{name}: is given twice")
    return unique
