"""Nova's scheduler API, versions 4.0 to 4.5."""

from typing import Any

from oslo_messaging import Target

from scheduler_worker.model.decision import Select
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.request import Request
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.wire import fanouts, reply
from scheduler_worker.wire.legacy_request import read_legacy_request
from scheduler_worker.wire.objects import parse, parse_list
from scheduler_worker.wire.request import RequestReader

Context = dict[str, Any]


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


class SchedulerApi:
    target = Target(version="4.5")

    def __init__(
        self, scheduler: Scheduler, select: Select, reader: RequestReader, track_instances: bool
    ) -> None:
        self._scheduler = scheduler
        self._select = select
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
        decision = self._select(request)
        return reply.selection_objects(decision) if return_objects else reply.destinations(decision)

    def update_aggregates(self, context: Context, aggregates: Any) -> None:
        for entry in parse_list(aggregates, "aggregates"):
            aggregate = fanouts.read_aggregate(entry)
            with self._scheduler.reading() as cache:
                cache.aggregates.update(aggregate, self._scheduler.clock())

    def delete_aggregate(self, context: Context, aggregate: Any) -> None:
        aggregate_id = fanouts.read_aggregate(aggregate).id
        with self._scheduler.reading() as cache:
            cache.aggregates.delete(aggregate_id, self._scheduler.clock())

    def update_instance_info(self, context: Context, host_name: Any, instance_info: Any) -> None:
        if self._track_instances:
            host, instances = (
                parse(host_name, str, "host_name"),
                fanouts.read_instances(instance_info),
            )
            with self._scheduler.reading() as cache:
                cache.announcements.update(host, instances)

    def delete_instance_info(self, context: Context, host_name: Any, instance_uuid: Any) -> None:
        host, uuid = parse(host_name, str, "host_name"), parse(instance_uuid, str, "instance_uuid")
        with self._scheduler.reading() as cache:
            cache.delete_instance(host, uuid)

    def sync_instance_info(self, context: Context, host_name: Any, instance_uuids: Any) -> None:
        if self._track_instances:
            host = parse(host_name, str, "host_name")
            uuids = parse(instance_uuids, list[str], "instance_uuids")
            with self._scheduler.reading() as cache:
                cache.announcements.sync(host, uuids)


class BaseApi:
    target = Target(namespace="baseapi", version="1.1")

    def ping(self, context: Context, arg: Any) -> dict[str, Any]:
        return {"service": "scheduler", "arg": arg}
