"""The JSON text of a message, to its fields.

A report's instances and NUMA cells are most of its bulk, and seldom new. They stay text, which
their readers recognise far sooner than it can be parsed.
"""

import contextlib
from typing import Any

import msgspec
from msgspec import Raw

from scheduler_worker.bus.wire.instances import Unread
from scheduler_worker.model.limits import MAX_REPORT_BYTES

_Fields = dict[str, Raw]


class _ReportCast(msgspec.Struct, forbid_unknown_fields=True):
    service_name: str
    host: str
    capabilities: list[_Fields] | _Fields


_value = msgspec.json.Decoder().decode
_items = msgspec.json.Decoder(list[Raw]).decode


def read_message(text: str) -> dict[str, Any]:
    """Raises ValueError unless it is an object, in strict JSON."""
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
    bulk: dict[str, Any] = {}
    # One that may be over the limit is measured without its blanks, and so is parsed whole.
    if sum(map(len, fields.values())) < MAX_REPORT_BYTES // 2:
        if (listed := bytes(fields.get("instances", b""))).startswith(b"[") and b"{" in listed:
            bulk["instances"] = Unread(map(bytes, _items(fields.pop("instances"))))
        if "numa_cells" in fields:
            bulk["numa_cells"] = fields.pop("numa_cells")
    return _values(fields) | bulk


def _values(fields: _Fields) -> dict[str, Any]:
    return dict(zip(fields, map(_value, fields.values()), strict=True))
