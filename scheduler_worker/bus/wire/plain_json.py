"""Keeps messages to the JSON that every reader, store and log on their way can hold.

Python's own reader lets in more: NaN, and halves of surrogate pairs. It also gives up on a whole
message for one long number or deep list.
"""

import math
import re
from typing import Any

import msgspec

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_DEPTH, MAX_DIGITS
from scheduler_worker.model.text import abridged

_TOO_LARGE = 10**MAX_DIGITS
_TOO_LONG = b"0" * (MAX_DIGITS + 1)
_ALIKE = bytes.maketrans(b"123456789{}", b"000000000[]")
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[]"'))
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[-+.\w]+|.', re.DOTALL)


def check_plain(value: Any, field_name: str = "") -> None:
    """Raises InvalidRequest, naming the field, for anything that is not such JSON."""
    if fault := _fault_in(value, MAX_DEPTH):
        problem, *keys = fault
        path = ".".join(filter(None, [field_name, *reversed(keys[-4:])]))
        raise InvalidRequest(f"{path}: {problem}" if path else problem)


def size_as_json(value: Any, field_name: str) -> int:
    """Like `check_plain` and far quicker, but takes NaN and infinity for null."""
    try:
        data = msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        check_plain(value, field_name)
        raise InvalidRequest(f"{field_name}: {error}") from None
    if _may_be_outsize(data):
        check_plain(value, field_name)
    return len(data)


def readable(text: str) -> str:
    """JSON text, with what is far past a limit cut down to just past it.

    So the message can be read, and the part at fault is then refused alone and by name.
    """
    if not _may_be_outsize(text.encode(errors="replace")):
        return text
    kept, depth, deepest = [], 0, 2 * MAX_DEPTH
    for match in _TOKEN.finditer(text):
        token = match[0]
        depth -= token in "]}"
        if depth < deepest:
            kept.append(token[: MAX_DIGITS + 2] if token.lstrip("-").isdigit() else token)
        depth += token in "[{"
    return "".join(kept)


def _may_be_outsize(data: bytes) -> bool:
    """Whether JSON may have too long a number or too deep a list. No loop is over its values."""
    shape = data.translate(_ALIKE)
    if _TOO_LONG in shape:
        return True
    if shape.count(b"[") <= MAX_DEPTH:
        return False
    if b"\\" in shape:
        shape = shape.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = shape.translate(None, _NO_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])  # those outside texts
    return all(brackets := brackets.replace(b"[]", b"") for _ in range(MAX_DEPTH))


def _fault_in(value: Any, levels: int) -> list[str] | None:
    """The first problem, and then the keys that lead to it, from the inside out."""
    kind = type(value)  # not isinstance: numpy's float64 is a float that cannot be encoded
    if kind is str:
        is_sound = value.isascii() or not re.search("[\ud800-\udfff]", value)
        return None if is_sound else ["holds text that is not valid Unicode"]
    if kind is int:
        return None if abs(value) < _TOO_LARGE else [f"has more than {MAX_DIGITS} digits"]
    if kind is float:
        return None if math.isfinite(value) else ["is not a finite number"]
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return _fault_in_other(value)
    if not levels:
        return [f"is nested more than {MAX_DEPTH} deep"]
    if isinstance(value, dict) and (fault := _fault_in_other(dict.fromkeys(value))):
        return fault
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if fault := _fault_in(item, levels - 1):
            return [*fault, abridged(str(key), 100)]
    return None


def _fault_in_other(value: Any) -> list[str] | None:
    """Times, UUIDs and the like have a form in JSON."""
    try:
        msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        return [str(error)]
    return None
