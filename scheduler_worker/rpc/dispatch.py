"""Finds and runs the endpoint method that a message names, by oslo.messaging's rules."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import oslo_messaging

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.rpc.message import Message

_VERSION = re.compile(r"\d{1,9}(\.\d{1,9}){1,2}")
_DEFAULT_TARGET = oslo_messaging.Target()


def dispatch(endpoints: Sequence[object], message: Message) -> Any:
    method = _find(endpoints, message)
    if not isinstance(message.args, dict):
        raise InvalidRequest("args: must be an object")
    try:
        return method(message.context, **message.args)
    except TypeError:
        # Checking the names only after a failure keeps the cost off good messages.
        _check_names(method, message)
        raise


def _find(endpoints: Sequence[object], message: Message) -> Callable[..., Any]:
    name, version = str(message.method)[:100], str(message.version)[:100]
    is_version_served = False
    for endpoint in endpoints if _VERSION.fullmatch(version) else ():
        target = getattr(endpoint, "target", _DEFAULT_TARGET)
        if message.namespace in target.accepted_namespaces and _serves(target.version, version):
            is_version_served = True
            method: Callable[..., Any] | None = getattr(endpoint, name, None)
            if inspect.isroutine(method) and not name.startswith("_"):
                return method
    if is_version_served:
        raise oslo_messaging.NoSuchMethod(name)
    raise oslo_messaging.UnsupportedVersion(version, method=name)


def _serves(highest: str | None, wanted: str) -> bool:
    major, _, minor = (highest or "1.0").partition(".")
    wanted_major, wanted_minor, *_ = wanted.split(".")
    return major == wanted_major and int(wanted_minor) <= int(minor)


def _check_names(method: Callable[..., Any], message: Message) -> None:
    try:
        inspect.signature(method).bind(message.context, **message.args)
    except TypeError as error:
        raise InvalidRequest(f"{message.method}: {error!s:.200}") from None
