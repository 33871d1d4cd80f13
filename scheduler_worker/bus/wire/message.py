"""Parses the JSON text of a message.

A report's instances and NUMA cells are most of its size, and seldom change. They are left as text,
because their readers can recognise text that they have seen far faster than it can be parsed.
"""

import contextlib
from typing import Any

import msgspec
from msgspec import Raw

from scheduler_worker.bus.wire.instances import UnparsedEntries
from scheduler_worker.model.limits import MAX_REPORT_BYTES

_Fields = dict[str, Raw]


class _ReportCast(msgspec.Struct, forbid_unknown_fields=True):
    service_name: str
    host: str
    capabilities: list[_Fields] | _Fields


_value = msgspec.json.Decoder().decode
_items = msgspec.json.Decoder(list[Raw]).decode


def read_message(text: str) -> dict[str, Any]:
    """Returns the message's fields. Raises ValueError unless it is an object in strict JSON."""
    with contextlib.suppress(msgspec.ValidationError):
        if '"update_service_capabilities"' in text:
            message = msgspec.json.decode(text, type=_Fields)
            cast = msgspec.json.decode(message.pop("args", b"null"), type=_ReportCast)
            given = cast.capabilities
            reports = list(map(_report, given)) if isinstance(given, list) else _report(given)
            arguments = msgspec.structs.asdict(cast) | {"capabilities": reports}
            return _values(message) | {"args": arguments}
    return msgspec.json.decode(text, type=dict[str, Any])


def _report(fields: _Fields) -> dict[str, Any]:
    unparsed: dict[str, Any] = {}
    # The size limit applies to compact JSON, so a report that may be near it is parsed whole, and
    # measured later.
    if sum(map(len, fields.values())) < MAX_REPORT_BYTES // 2:
        if (listed := bytes(fields.get("instances", b""))).startswith(b"[") and b"{" in listed:
            unparsed["instances"] = UnparsedEntries(map(bytes, _items(fields.pop("instances"))))
        if "numa_cells" in fields:
            unparsed["numa_cells"] = fields.pop("numa_cells")
    return _values(fields) | unparsed


def _values(fields: _Fields) -> dict[str, Any]:
    return dict(zip(fields, map(_value, fields.values()), strict=True))
