"""Helps to read and write Nova's versioned objects, which travel as plain dicts.

Such a dict has the object's name and version, and holds its fields under the key `DATA`.
"""

from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from scheduler_worker.model.parsing import parse

T = TypeVar("T")

DATA = "nova_object.data"


def fields(value: Any) -> Any:
    """Returns the fields of a versioned object. Any other value is returned as it is."""
    return value.get(DATA, value) if isinstance(value, dict) else value


def items(value: Any) -> Any:
    """Returns the members of a versioned list object. A plain list is returned as it is."""
    data = fields(value)
    return data.get("objects") if isinstance(data, dict) else data


def versioned(name: str, version: str, /, **data: Any) -> dict[str, Any]:
    return {
        "nova_object.name": name,
        "nova_object.namespace": "nova",
        "nova_object.version": version,
        DATA: data,
    }


def parse_object(value: Any, kind: type[T], field_name: str) -> T:
    """Parses a versioned or plain object, treating a null field as an absent one."""
    data = fields(value)
    if isinstance(data, dict) and None in data.values():
        data = {key: item for key, item in data.items() if item is not None}
    return parse({} if data is None else data, kind, field_name)


def parse_list(value: Any, field_name: str) -> list[Any]:
    members = items(value)
    if isinstance(members, list | tuple):
        return list(members)
    return parse(members, list[Any], field_name)


def as_text(mapping: dict[str, Any]) -> dict[str, str]:
    """Turns the values into strings and drops nulls.

    Nova keeps metadata and extra specs as strings, but other callers send numbers and booleans too.
    """
    return {key: text(value) for key, value in mapping.items() if value is not None}


def text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def seconds(moment: datetime) -> float:
    """Returns seconds since the epoch. A time with no zone is in UTC, as in all of OpenStack."""
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def with_fields(obj: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """Returns a copy of a versioned or plain object, with these fields changed."""
    data = fields(obj) | changes
    return obj | {DATA: data} if DATA in obj else data
