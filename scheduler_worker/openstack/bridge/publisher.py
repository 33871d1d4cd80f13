"""The bridge's end of the message bus."""

import itertools
import secrets
from collections.abc import Callable
from typing import Any

import oslo_messaging
from oslo_config import cfg

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.client import Publisher
from scheduler_worker.model.bridge import CastNumber, Heartbeat, outcome_topic, refresh_topic
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.value import Name, Value


class RefreshRequest(Value, frozen=True):
    """A worker's request that the bridge read and publish everything that has changed by now."""

    asker: Name
    # This time is on the worker's clock. The bridge only echoes it in the beat that answers.
    asked_at: float


class BridgePublisher(Publisher):
    """A publisher of reports that also sends beats and listens to the workers."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        super().__init__(conf)
        # This tells one running bridge from another.
        self.id = secrets.token_hex(8)
        self._cast_numbers = itertools.count()

    def on_refresh_request(self, callback: Callable[[RefreshRequest], object], name: str) -> None:
        """Calls `callback` on another thread for each request. `name` names the queue."""
        self._bus.listen(refresh_topic(self._topic), name, [_RefreshEndpoint(callback)])

    def serve_queries(self, endpoints: list[object], name: str) -> None:
        """Starts to answer the workers' RPC calls with these endpoints."""
        self._bus.listen(outcome_topic(self._topic), name, endpoints)

    def beat(self, beat: Heartbeat) -> None:
        """Sends a beat on the reports' topic, so that it stays in order with the reports."""
        self._fanout("bridge_heartbeat", {"heartbeat": plain(beat)})

    def _next_context(self, method: str) -> dict[str, Any]:
        # Load is sent by another thread, and so in no fixed order. No refusal rests on it.
        if method == "update_load":
            return {}
        return dict(plain(CastNumber(self.id, next(self._cast_numbers))))


class _RefreshEndpoint:
    target = oslo_messaging.Target(version="1.0")

    def __init__(self, callback: Callable[[RefreshRequest], object]) -> None:
        self._callback = callback

    def refresh(self, context: object, **arguments: Any) -> None:
        self._callback(parse(arguments, RefreshRequest, "refresh"))
