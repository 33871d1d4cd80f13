"""Checks untrusted values against a type, and names the field that is at fault."""

from typing import Any, TypeVar

import msgspec

from scheduler_worker.model.errors import InvalidRequest

T = TypeVar("T")

_OF_A_KEY = " - at `key` in `$", " as a key - at `$"


def parse(value: Any, kind: type[T], field_name: str) -> T:
    """Check and convert a value, naming the field at fault if it does not fit."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, _, path = str(error).replace(*_OF_A_KEY).partition(" - at `$")
        raise InvalidRequest(f"{field_name}{path.rstrip('`')}: {problem}".lstrip(".: ")) from None
