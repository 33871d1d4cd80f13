"""The JSON of a message, which oslo.messaging wraps in more JSON."""

import contextlib
import json
from typing import Any, Literal

import msgspec
from oslo_messaging._drivers import common

# Decoded all at once, a longer message would not fit the CPU's cache and would cost twice as much.
_LONG_MESSAGE = 32 << 10


class _Envelope(msgspec.Struct, rename={"version": "oslo.version", "message": "oslo.message"}):
    version: Literal["2.0"]
    message: str


class _ReportArguments(msgspec.Struct, forbid_unknown_fields=True):
    service_name: Any
    host: Any
    capabilities: list[msgspec.Raw]


class _ReportCast(msgspec.Struct, rename={"unique_id": "_unique_id", "msg_id": "_msg_id"}):
    method: Literal["update_service_capabilities"]
    version: str
    args: _ReportArguments
    namespace: None = None
    unique_id: str | None = None
    msg_id: None = None


def open_envelope(body: bytes | str) -> Any:
    """The message's fields. A long list of reports comes as an iterator."""
    try:
        text = msgspec.json.decode(body, type=_Envelope).message
    except msgspec.DecodeError:
        return common.deserialize_msg(json.loads(body))  # an older form, or none
    if len(text) > _LONG_MESSAGE:
        with contextlib.suppress(msgspec.DecodeError):
            return _report_by_report(msgspec.json.decode(text, type=_ReportCast))
    return _decode(text)


def _report_by_report(cast: _ReportCast) -> dict[str, Any]:
    reports = (_decode(bytes(raw)) for raw in cast.args.capabilities)
    arguments = msgspec.structs.asdict(cast.args) | {"capabilities": reports}
    return {
        "method": cast.method,
        "version": cast.version,
        "args": arguments,
        "_unique_id": cast.unique_id,
    }


def _decode(text: bytes | str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        # Python writes NaN and the like, which must spoil only the report that holds them.
        return json.loads(text)
