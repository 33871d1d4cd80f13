"""Limits messages to "plain" JSON, which every parser, database and log on their way can hold.

Plain JSON has no NaN, no half of a surrogate pair, no very long number and no very deep nesting.
Python's `json` accepts the first two, and fails a whole message for one of the last two.
"""

import json
import math
import re
from typing import Any

import msgspec

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_DEPTH, MAX_DIGITS
from scheduler_worker.model.text import abridged

_TOO_LARGE = 10**MAX_DIGITS
_TOO_LONG = b"0" * (MAX_DIGITS + 1)
# This table turns every digit into 0, and braces into square brackets.
_TO_OUTLINE = bytes.maketrans(b"123456789{}", b"000000000[]")
_NOT_BRACKETS_OR_QUOTES = bytes(set(range(256)) - set(b'[]"'))


def as_plain_json(value: Any, field_name: str = "") -> bytes:
    """Returns the value as JSON. Raises InvalidRequest, naming the field, if it is not plain."""
    if b"null" in (data := _encoded(value, field_name)):
        try:
            json.dumps(msgspec.to_builtins(value), allow_nan=False)
        except (TypeError, ValueError):
            _raise_any_fault(value, field_name)
    return data


def size_as_json(value: Any, field_name: str) -> int:
    """Returns the value's size in bytes as JSON, or raises InvalidRequest if it is not plain.

    Unlike `as_plain_json`, this lets NaN and infinity pass, as if they were null.
    """
    return len(_encoded(value, field_name))


def _encoded(value: Any, field_name: str) -> bytes:
    try:
        data = msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        _raise_any_fault(value, field_name)
        raise InvalidRequest(f"{field_name}: {error}") from None
    if _may_exceed_limits(data):
        _raise_any_fault(value, field_name)
    return data


def _raise_any_fault(value: Any, field_name: str) -> None:
    """This looks at each item in Python, so it runs only once something seems wrong."""
    if fault := _fault_in(value, MAX_DEPTH):
        problem, *keys = fault
        path = ".".join(filter(None, [field_name, *reversed(keys[-4:])]))
        raise InvalidRequest(f"{path}: {problem}" if path else problem)


def _may_exceed_limits(data: bytes) -> bool:
    """Tells whether JSON may have too long a number or too deep a nesting.

    This runs on most messages, so it uses only operations on bytes, and never loops over values.
    """
    outline = data.translate(_TO_OUTLINE)
    if _TOO_LONG in outline:
        return True
    if outline.count(b"[") <= MAX_DEPTH:
        return False
    if b"\\" in outline:
        outline = outline.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = outline.translate(None, _NOT_BRACKETS_OR_QUOTES).replace(b'""', b"")
    # Only the brackets outside strings count.
    brackets = b"".join(marks.split(b'"')[::2])
    # Each round removes the innermost pairs, so whatever is left at the end is too deep.
    return all(brackets := brackets.replace(b"[]", b"") for _ in range(MAX_DEPTH))


def _fault_in(value: Any, levels: int) -> list[str] | None:
    """Returns the first problem, followed by the keys that lead to it from the inside out."""
    # `isinstance` would accept numpy's float64, which is a float that cannot be encoded.
    kind = type(value)
    if kind is str:
        is_valid = value.isascii() or not re.search("[\ud800-\udfff]", value)
        return None if is_valid else ["holds text that is not valid Unicode"]
    if kind is int:
        return None if abs(value) < _TOO_LARGE else [f"has more than {MAX_DIGITS} digits"]
    if kind is float:
        return None if math.isfinite(value) else ["is not a finite number"]
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return _encoding_fault(value)
    if not levels:
        return [f"is nested more than {MAX_DEPTH} deep"]
    if isinstance(value, dict) and (fault := _encoding_fault(dict.fromkeys(value))):
        return fault
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if fault := _fault_in(item, levels - 1):
            return [*fault, abridged(str(key), 100)]
    return None


def _encoding_fault(value: Any) -> list[str] | None:
    """Returns why msgspec cannot encode the value, if it cannot. Times and UUIDs pass."""
    try:
        msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        return [str(error)]
    return None
