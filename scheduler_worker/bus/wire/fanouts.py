"""Reads the aggregates and instances that Nova sends to every scheduler by fanout."""

from typing import Any

from scheduler_worker.bus.wire.instances import describe_instance
from scheduler_worker.bus.wire.objects import as_text, fields, parse_list, parse_object
from scheduler_worker.bus.wire.plain_json import size_as_json
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.records import Aggregate
from scheduler_worker.model.report import Instance
from scheduler_worker.model.value import Identifier, Name, Value

_IMAGE_PREFIX = "image_"


class _Aggregate(Value, frozen=True):
    id: int | Name | None = None
    uuid: Name | None = None
    name: Name | None = None
    hosts: frozenset[str] = frozenset()
    metadata: dict[str, Any] = {}


class _Instance(Value, frozen=True):
    uuid: Identifier
    node: Identifier | None = None
    project_id: Identifier | None = None
    instance_type_id: int | Identifier | None = None
    system_metadata: dict[Identifier, Any] = {}


def read_aggregate(value: Any) -> Aggregate:
    size_as_json(value, "aggregate")
    given = parse_object(value, _Aggregate, "aggregate")
    key = given.uuid or given.name if given.id is None else str(given.id)
    if key is None:
        raise InvalidRequest("aggregate: needs an `id`, a `uuid` or a `name`")
    return Aggregate(key, given.name or key, given.uuid, given.hosts, as_text(given.metadata))


def instance_entries(instance_info: Any) -> list[Any]:
    """Returns `instance_info` as a list. Nova sometimes sends a single instance instead."""
    data = fields(instance_info)
    is_single = isinstance(data, dict) and "uuid" in data
    return [instance_info] if is_single else parse_list(instance_info, "instance_info")


def read_instance(entry: Any) -> tuple[str, tuple[Instance, str | None]]:
    """Returns the instance's UUID, paired with its description and the name of its node."""
    size_as_json(entry, "instance_info")
    given = parse_object(entry, _Instance, "instance_info")
    image_properties = frozenset(
        (key.removeprefix(_IMAGE_PREFIX), value)
        for key, value in as_text(given.system_metadata).items()
        if key.startswith(_IMAGE_PREFIX)
    )
    described = describe_instance(given.project_id, given.instance_type_id, image_properties)
    return given.uuid, (described, given.node)
