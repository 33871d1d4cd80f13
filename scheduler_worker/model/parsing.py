"""Checks untrusted values against a type, and names the field that is at fault."""

from typing import Any, TypeVar

import msgspec

from scheduler_worker.model.errors import InvalidRequest

T = TypeVar("T")

# msgspec gives the path of a fault only in its message, and words it differently for a bad key.
_KEY_ERROR_REWORDING = " - at `key` in `$", " as a key - at `$"


def parse(value: Any, kind: type[T], field_name: str) -> T:
    """Converts a value to `kind`, or raises InvalidRequest naming the field at fault."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, _, path = str(error).replace(*_KEY_ERROR_REWORDING).partition(" - at `$")
        raise InvalidRequest(f"{field_name}{path.rstrip('`')}: {problem}".lstrip(".: ")) from None
