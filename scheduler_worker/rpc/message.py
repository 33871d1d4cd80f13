"""An RPC message, taken out of oslo.messaging's envelope."""

import math
import time
from datetime import datetime
from typing import Any

import msgspec
from oslo_messaging._drivers import common

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.rpc.envelope import open_envelope
from scheduler_worker.wire.objects import seconds

_CONTEXT_PREFIX = "_context_"
# oslo.messaging's default for `rpc_response_timeout`.
_USUAL_PATIENCE = 60.0


class _Header(msgspec.Struct):
    # The dispatcher checks these four, so that a caller hears what is wrong with them.
    method: Any = None
    namespace: Any = None
    version: Any = "1.0"
    args: Any = {}
    unique_id: str | None = msgspec.field(name="_unique_id", default=None)
    msg_id: str | None = msgspec.field(name="_msg_id", default=None)
    reply_queue: str | None = msgspec.field(name="_reply_q", default=None)
    monitor_timeout: float | None = msgspec.field(name="_timeout", default=None)


class Message(_Header):
    """Its context holds the caller's token, so it must never be logged."""

    context: dict[str, Any] = {}
    arrived_at: float = 0.0
    # Seconds of silence after which the caller gives up.
    patience: float = _USUAL_PATIENCE
    # It was in the broker before this worker began to take calls, for who knows how long.
    was_waiting: bool = False

    def __repr__(self) -> str:
        return f"<message {self.method!r:.80}>"

    @property
    def is_call(self) -> bool:
        return bool(self.msg_id and self.reply_queue)

    def age(self) -> float:
        """Seconds since it was sent, as far as can be told.

        A message carries no time of sending. The time at which its context was made is earlier
        and from another clock, so it counts only for one that is known to have waited.
        """
        age = time.monotonic() - self.arrived_at
        if not self.was_waiting:
            return age
        try:
            made = datetime.fromisoformat(self.context["timestamp"])
        except (KeyError, TypeError, ValueError):
            return age
        return max(age, time.time() - seconds(made))


def read_message(body: bytes | str, expiration_ms: str | None = None) -> Message:
    """`expiration_ms` is the AMQP property, which holds the caller's whole time-out."""
    try:
        fields = open_envelope(body)
        header = msgspec.convert(fields, _Header, strict=False)
        patience = header.monitor_timeout or float(expiration_ms or 0) / 1000
    except (ValueError, TypeError, AttributeError, RecursionError, common.RPCException) as error:
        # The error's own words could quote the message.
        raise InvalidRequest(f"not an RPC message ({type(error).__name__})") from None
    message = Message(*msgspec.structs.astuple(header))
    start = len(_CONTEXT_PREFIX)
    message.context = {key[start:]: fields[key] for key in fields if key[:start] == _CONTEXT_PREFIX}
    message.arrived_at = time.monotonic()
    if 0 < patience < math.inf:
        message.patience = patience
    return message
