"""The bridge's end of the bus: a publisher that also beats, and hears requests for a refresh."""

from collections.abc import Callable
from typing import Any

import oslo_messaging

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.client import Publisher
from scheduler_worker.model.bridge import SERVICE_NAME, Beat, outcome_topic, refresh_topic
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.value import Name, Value


class Question(Value, frozen=True):
    asker: Name
    # By the asker's clock, so it is only ever handed back.
    asked_at: float


class Link(Publisher):
    def on_question(self, callback: Callable[[Question], object], name: str) -> None:
        self._bus.listen(refresh_topic(self._topic), name, [_RefreshEndpoint(callback)])

    def serve_outcomes(self, endpoints: list[object], name: str) -> None:
        self._bus.listen(outcome_topic(self._topic), name, endpoints)

    def beat(self, beat: Beat, name: str) -> None:
        """On the reports' topic, so that it stays in order with them."""
        arguments = {"service_name": SERVICE_NAME, "host": name, "capabilities": plain(beat)}
        self._bus.fanout("update_service_capabilities", arguments, topic=self._topic, version="2.4")


class _RefreshEndpoint:
    target = oslo_messaging.Target(version="1.0")

    def __init__(self, callback: Callable[[Question], object]) -> None:
        self._callback = callback

    def refresh(self, context: object, **arguments: Any) -> None:
        self._callback(parse(arguments, Question, "refresh"))
