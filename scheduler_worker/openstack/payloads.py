"""Converts a RequestSpec to a notification's payload, in Nova's versioned and legacy formats."""

from collections.abc import Callable
from typing import Any, NamedTuple

from scheduler_worker.bus.wire.objects import DATA, fields, items, versioned

Fields = dict[str, Any]


class _PayloadSchema(NamedTuple):
    """The fields that one type of Nova object has in its payload. No other field is published."""

    version: str
    # These space-separated fields are null in the payload if the object lacks them.
    always: str
    # These fields are left out of the payload if the object lacks them.
    if_set: str = ""
    # This computes the payload's fields that are not plain copies of the object's.
    derived: Callable[[Fields], Fields] = lambda _: {}


def _derived_spec_fields(spec: Fields) -> Fields:
    groups = map(fields, items(spec.get("security_groups")) or ())
    return {
        "force_hosts": next(iter(spec.get("force_hosts") or ()), None),
        "force_nodes": next(iter(spec.get("force_nodes") or ()), None),
        "security_groups": [group.get("uuid") or group.get("name") for group in groups],
    }


def _derived_retry_fields(retry: Fields) -> Fields:
    nodes = map(fields, items(retry.get("hosts")) or ())
    return {"hosts": [node.get("hypervisor_hostname") for node in nodes]}


def _public_image_properties(properties: Fields) -> Fields:
    return {name: value for name, value in properties.items() if not name.endswith("secret_uuid")}


_SCHEMAS = {
    "RequestSpec": _PayloadSchema(
        "1.1",
        "instance_uuid project_id user_id availability_zone flavor ignore_hosts instance_group "
        "image numa_topology pci_requests num_instances requested_destination retry "
        "scheduler_hints",
        derived=_derived_spec_fields,
    ),
    "Flavor": _PayloadSchema(
        "1.4",
        "flavorid name description memory_mb vcpus root_gb ephemeral_gb swap rxtx_factor "
        "vcpu_weight disabled is_public extra_specs projects",
    ),
    "ImageMeta": _PayloadSchema(
        "1.0",
        "id name status visibility protected checksum owner size virtual_size container_format "
        "disk_format created_at updated_at tags direct_url min_ram min_disk properties",
    ),
    "ImageMetaProps": _PayloadSchema("1.20", "", derived=_public_image_properties),
    "InstanceGroup": _PayloadSchema(
        "1.1",
        "uuid name user_id project_id policy policies members hosts",
        derived=lambda group: {"rules": group.get("_rules") or {}},
    ),
    "InstanceNUMATopology": _PayloadSchema("1.0", "instance_uuid cells emulator_threads_policy"),
    "InstanceNUMACell": _PayloadSchema(
        "1.2",
        "id cpuset pcpuset cpuset_reserved memory pagesize cpu_topology cpu_pinning_raw "
        "cpu_policy cpu_thread_policy",
    ),
    "VirtCPUTopology": _PayloadSchema("1.0", "sockets cores threads"),
    "InstancePCIRequests": _PayloadSchema("1.0", "instance_uuid requests"),
    "InstancePCIRequest": _PayloadSchema("1.1", "count spec alias_name request_id numa_policy"),
    "Destination": _PayloadSchema("1.0", "aggregates", if_set="host node cell"),
    "CellMapping": _PayloadSchema("2.0", "uuid name disabled"),
    "SchedulerRetries": _PayloadSchema("1.0", "num_attempts", derived=_derived_retry_fields),
}
_PAYLOAD_NAMES = {"InstanceGroup": "ServerGroup"}
_FLAVOR_SIZES = ("root_gb", "ephemeral_gb", "memory_mb", "vcpus")


def versioned_payload(spec: Fields) -> Any:
    return _payload(spec, fields(spec).get("instance_uuid"))


def _payload(value: Any, instance_uuid: str | None) -> Any:
    """Converts nested objects too, and fills in `instance_uuid` for those that lack it."""
    if isinstance(value, list):
        return [_payload(item, instance_uuid) for item in value]
    if not _is_object(value):
        return value
    name = value["nova_object.name"]
    schema, data = _SCHEMAS[name], {"instance_uuid": instance_uuid} | value[DATA]
    names = schema.always.split() + [each for each in schema.if_set.split() if data.get(each)]
    copied = {each: _payload(data.get(each), instance_uuid) for each in names}
    payload_name = _PAYLOAD_NAMES.get(name, name) + "Payload"
    return versioned(payload_name, schema.version, **copied | schema.derived(value[DATA]))


def legacy_payload(spec: Fields) -> Fields:
    data = fields(spec)
    flavor = _legacy_value(data.get("flavor")) or {}
    copied = ("numa_topology", "pci_requests", "project_id", "user_id", "availability_zone")
    instance = {
        "uuid": data.get("instance_uuid"),
        **{name: _legacy_value(data[name]) for name in copied if name in data},
        **{name: flavor[name] for name in _FLAVOR_SIZES if name in flavor},
    }
    request_spec = {
        "num_instances": data.get("num_instances", 1),
        "image": _legacy_value(data.get("image")) or {},
        "instance_properties": instance,
        "instance_type": flavor,
    }
    return {"request_spec": request_spec}


def _legacy_value(value: Any) -> Any:
    """Replaces each versioned object in the value with a plain dict of its fields."""
    if isinstance(value, list):
        return [_legacy_value(item) for item in value]
    if not _is_object(value):
        return value
    return {name: _legacy_field(name, item) for name, item in value[DATA].items()}


def _legacy_field(name: str, value: Any) -> Any:
    """Legacy notifications write a time with microseconds and without a time zone."""
    if name.endswith("_at") and isinstance(value, str):
        return value.removesuffix("Z") + ".000000"
    return _legacy_value(value)


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) and DATA in value
