"""Nova's scheduler API of 2012 to 2014, versions 2.x and 3.x."""

from typing import Any

from oslo_messaging import Target

from scheduler_worker.bus.wire import reply
from scheduler_worker.bus.wire.legacy_request import count_attempt, read_legacy_request
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model.request import Request
from scheduler_worker.service.api.nova_api import Context
from scheduler_worker.service.select import Selector


class SchedulerApi3:
    target = Target(version="3.1")

    def __init__(self, selector: Selector, reader: RequestReader) -> None:
        self._selector = selector
        self._reader = reader

    def select_destinations(
        self, context: Context, request_spec: Any, filter_properties: Any
    ) -> list[dict[str, Any]]:
        request = self._read(context, request_spec, filter_properties)
        return reply.destinations(self._selector.select(request))

    def _read(self, context: Context, request_spec: Any, filter_properties: Any) -> Request:
        return read_legacy_request(self._reader, request_spec, filter_properties, context=context)


class SchedulerApi2(SchedulerApi3):
    """Version 2 also has `select_hosts`, and its callers leave it to us to count the attempts."""

    target = Target(version="2.9")

    def select_hosts(
        self, context: Context, request_spec: Any, filter_properties: Any
    ) -> list[str]:
        destinations = self.select_destinations(context, request_spec, filter_properties)
        return [destination["host"] for destination in destinations]

    def _read(self, context: Context, request_spec: Any, filter_properties: Any) -> Request:
        request = super()._read(context, request_spec, filter_properties)
        return count_attempt(request, filter_properties)
