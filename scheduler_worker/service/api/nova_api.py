"""Nova's scheduler API, versions 4.0 to 4.5."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from oslo_messaging import Target

from scheduler_worker.bus.wire import fanouts, reply
from scheduler_worker.bus.wire.legacy_request import read_legacy_request
from scheduler_worker.bus.wire.objects import fields, parse_list
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model.errors import InvalidRequest, NoValidHost
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.records import Aggregate
from scheduler_worker.model.request import Request
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.model.value import Identifier
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.service.select import Selector
from scheduler_worker.state.topology.aggregates import check_limits

T = TypeVar("T")
Context = dict[str, Any]

_throttle = Throttle()


def read_request(
    reader: RequestReader,
    context: Context,
    spec_obj: Any = None,
    instance_uuids: Any = None,
    request_spec: Any = None,
    filter_properties: Any = None,
    wants_alternates: bool = False,
) -> Request:
    """The request in the arguments of `select_destinations`, in either of its forms."""
    if spec_obj is not None:
        return reader.read(spec_obj, instance_uuids, wants_alternates, context)
    if request_spec is not None:
        return read_legacy_request(reader, request_spec, filter_properties, instance_uuids, context)
    raise InvalidRequest("spec_obj: is missing")


def request_in(arguments: dict[str, Any], reader: RequestReader, context: Context) -> Request:
    """As `read_request`, given all of a call's arguments, even those that shape the reply."""
    names = "spec_obj", "instance_uuids", "request_spec", "filter_properties"
    return read_request(reader, context, **{x: arguments[x] for x in names if x in arguments})


def drop_invalid(entries: list[Any], read: Callable[[Any], T], kind: str, key: str = "") -> list[T]:
    return list(valid_among(entries, read, kind, key))


def valid_among(entries: list[Any], read: Callable[[Any], T], kind: str, key: str) -> Iterator[T]:
    """Read each entry of a cast. One that is invalid is left out, and logged by its field `key`."""
    for entry in entries:
        try:
            yield read(entry)
        except InvalidRequest as fault:
            name = data.get(key) if isinstance(data := fields(entry), dict) else entry
            _throttle.warn(f"{kind} {name!r:.300}", "Dropped %s %.300r: %s", kind, name, fault)


def valid_aggregates(entries: list[Any]) -> list[Aggregate]:
    return drop_invalid(
        entries, lambda entry: check_limits(fanouts.read_aggregate(entry)), "aggregate", "name"
    )


class SchedulerApi:
    target = Target(version="4.5")

    def __init__(
        self, scheduler: Scheduler, selector: Selector, reader: RequestReader, track_instances: bool
    ) -> None:
        self._updates = scheduler.updates
        self._bridges = scheduler.bridges
        self._selector = selector
        self._reader = reader
        self._track_instances = track_instances

    def select_destinations(
        self,
        context: Context,
        request_spec: Any = None,
        filter_properties: Any = None,
        spec_obj: Any = None,
        instance_uuids: Any = None,
        return_objects: bool = False,
        return_alternates: bool = False,
    ) -> list[Any]:
        request = read_request(
            self._reader,
            context,
            spec_obj,
            instance_uuids,
            request_spec,
            filter_properties,
            wants_alternates=bool(return_objects and return_alternates),
        )
        try:
            decision = self._selector.select(request)
        except NoValidHost as refusal:
            if request.is_from_client:
                raise
            raise NoValidHost(reply.within_novas_fault(refusal.refusal)) from None
        return reply.selection_objects(decision) if return_objects else reply.destinations(decision)

    def update_aggregates(self, context: Context, aggregates: Any) -> None:
        self._bridges.note_aggregate_change()
        for aggregate in valid_aggregates(parse_list(aggregates, "aggregates")):
            self._updates.update_aggregate(aggregate)

    def delete_aggregate(self, context: Context, aggregate: Any) -> None:
        self._bridges.note_aggregate_change()
        self._updates.delete_aggregate(fanouts.read_aggregate(aggregate).id)

    def update_instance_info(self, context: Context, host_name: Any, instance_info: Any) -> None:
        if self._track_instances:
            host = parse(host_name, Identifier, "host_name")
            entries = fanouts.instance_entries(instance_info)
            instances = dict(drop_invalid(entries, fanouts.read_instance, "instance", "uuid"))
            self._updates.update_instances(host, instances)

    def delete_instance_info(self, context: Context, host_name: Any, instance_uuid: Any) -> None:
        host, uuid = parse(host_name, str, "host_name"), parse(instance_uuid, str, "instance_uuid")
        self._updates.delete_instance(host, uuid)

    def sync_instance_info(self, context: Context, host_name: Any, instance_uuids: Any) -> None:
        if self._track_instances:
            host = parse(host_name, Identifier, "host_name")
            entries = parse(instance_uuids, list[Any], "instance_uuids")
            uuids = drop_invalid(entries, lambda uuid: parse(uuid, Identifier, ""), "instance")
            self._updates.sync_instances(host, uuids)


class BaseApi:
    target = Target(namespace="baseapi", version="1.1")

    def ping(self, context: Context, arg: Any) -> dict[str, Any]:
        return {"service": "scheduler", "arg": arg}
