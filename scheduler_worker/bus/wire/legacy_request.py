"""Reads `request_spec` and `filter_properties`, which calls had up to RPC version 4.2."""

from typing import Any

import msgspec

from scheduler_worker.bus.wire.objects import fields, parse_object
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.request import Request
from scheduler_worker.model.value import Count, Identifier, Value

_SIZES = ("vcpus", "memory_mb", "root_gb", "ephemeral_gb")
_FROM_INSTANCE = (
    "project_id",
    "user_id",
    "availability_zone",
    "numa_topology",
    "pci_requests",
)
_METADATA = ("metadata", "system_metadata")
_FROM_FILTER_PROPERTIES = (
    "scheduler_hints",
    "ignore_hosts",
    "force_hosts",
    "force_nodes",
    "retry",
    "requested_destination",
    "pci_requests",
)


class _RequestSpec(Value, frozen=True):
    instance_type: dict[str, Any] = {}
    instance_properties: dict[str, Any] = {}
    instance_uuids: Any = None
    num_instances: Any = 1
    image: Any = None
    instance_group: Any = None
    filter: Identifier | tuple[Identifier, ...] = ()


class _MetadataRow(Value, frozen=True):
    key: str
    value: Any = None


class _Retry(Value, frozen=True):
    num_attempts: Count = 0


class _GroupProperties(Value, frozen=True):
    scheduler_hints: dict[str, Any] = {}
    group_policies: str | tuple[str, ...] = ()
    group_hosts: tuple[str, ...] = ()
    group_nodes: tuple[str, ...] = ()
    group_members: tuple[str, ...] = ()
    group_rules: dict[str, Any] = {}
    group_uuid: str | None = None


def read_legacy_request(
    reader: RequestReader,
    request_spec: Any,
    filter_properties: Any,
    instance_uuids: Any = None,
    context: Any = None,
) -> Request:
    """Recasts the two dicts as a RequestSpec, so that one reader serves every version."""
    old = parse_object(request_spec, _RequestSpec, "request_spec")
    properties = parse_object(filter_properties, dict[str, Any], "filter_properties")
    instance = parse_object(old.instance_properties, dict[str, Any], "instance_properties")
    # A null NUMA topology is the caller's verdict that there is none, so nulls are kept.
    with_nulls = fields(old.instance_properties)
    spec = {
        **{key: with_nulls[key] for key in _FROM_INSTANCE if key in with_nulls},
        **{key: _metadata(instance.get(key), key) for key in _METADATA},
        **{key: properties[key] for key in _FROM_FILTER_PROPERTIES if key in properties},
        "flavor": _flavor(
            parse_object(old.instance_type, dict[str, Any], "instance_type"), instance
        ),
        "image": old.image,
        "num_instances": old.num_instances,
        "instance_group": old.instance_group or _group(properties),
    }
    request = reader.read(spec, instance_uuids or old.instance_uuids, context=context)
    names = (old.filter,) if isinstance(old.filter, str) else old.filter
    return msgspec.structs.replace(request, filter_names=tuple(filter(None, map(str.strip, names))))


def count_attempt(request: Request, filter_properties: Any) -> Request:
    """Counts the current attempt, which `num_attempts` leaves out before RPC version 3.0."""
    properties = parse_object(filter_properties, dict[str, Any], "filter_properties")
    retry = parse_object(properties.get("retry"), _Retry, "retry")
    return msgspec.structs.replace(request, num_attempts=retry.num_attempts + 1)


def _metadata(value: Any, field_name: str) -> Any:
    """An instance that was read from the database has its metadata as rows."""
    if not isinstance(value, list):
        return value
    return {row.key: row.value for row in parse(value, list[_MetadataRow], field_name)}


def _flavor(flavor: dict[str, Any], instance: dict[str, Any]) -> dict[str, Any]:
    sizes = {"vcpus": 0} | {key: instance[key] for key in _SIZES if key in instance}
    # In 2011, a flavor's root disk was called `local_gb`.
    if "local_gb" in flavor:
        sizes["root_gb"] = flavor["local_gb"]
    return sizes | {"id": instance.get("instance_type_id")} | flavor


def _group(properties: dict[str, Any]) -> dict[str, Any] | None:
    group = parse_object(properties, _GroupProperties, "filter_properties")
    if not (group.group_policies or group.group_hosts or group.scheduler_hints.get("group")):
        return None
    policies = group.group_policies
    return {
        "uuid": group.group_uuid,
        "policies": [policies] if isinstance(policies, str) else policies,
        "hosts": group.group_hosts,
        "nodes": group.group_nodes,
        "members": group.group_members,
        "rules": group.group_rules,
    }
