"""Converts a caller's keywords to the arguments of `select_destinations`."""

import dataclasses
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from scheduler_worker.bus.wire.keywords import as_list, spec_fields, to_spec
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST


@dataclasses.dataclass(frozen=True)
class Group:
    """A server group. The scheduler remembers the members that it has placed itself."""

    id: str
    policy: Literal["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity"]
    _: dataclasses.KW_ONLY
    members: Iterable[str] = ()
    hosts: Iterable[str] = ()
    max_server_per_host: int = 1
    # With a metadata key here, such as "rack", the policy applies to racks instead of hosts.
    scope: str | None = None


class Request(TypedDict, total=False):
    """The keywords of `select`, `explain` and `capacity`."""

    vcpus: int
    memory_mb: int
    root_gb: int
    ephemeral_gb: int
    swap: int
    extra_specs: Mapping[str, str]
    flavor_id: str | int | None
    flavor_name: str | None

    count: int | None
    instance_uuids: Iterable[str] | None

    image_id: str | None
    image_properties: Mapping[str, Any]
    is_bfv: bool

    availability_zone: str | None
    group: Group | None
    hints: Mapping[str, str | Iterable[str]]
    force_hosts: Iterable[str]
    force_nodes: Iterable[str]
    ignore_hosts: Iterable[str]

    project_id: str | None
    user_id: str | None
    request_id: str | None

    # This is a whole RequestSpec, plain or versioned. The other keywords override its fields.
    spec: Mapping[str, Any] | None


def to_arguments(request: Request) -> dict[str, Any]:
    """Returns the call's arguments, making up instance UUIDs if the request names none."""
    if not isinstance(request, Mapping):
        raise TypeError("a request must be a dict of keywords")
    if isinstance(request.get("group"), Mapping | str):
        raise TypeError("group must be a Group")
    if unknown := request.keys() - Request.__annotations__.keys():
        raise TypeError(f"unknown keywords: {', '.join(sorted(map(str, unknown)))}")
    given: dict[str, Any] = {key: value for key, value in request.items() if value is not None}
    uuids = _instance_uuids(given, spec_fields(given.get("spec", {})))
    return {"spec_obj": to_spec(given, uuids), "instance_uuids": uuids}


def _instance_uuids(given: Mapping[str, Any], spec: Mapping[str, Any]) -> list[str]:
    uuids = as_list(given["instance_uuids"]) if "instance_uuids" in given else None
    count = given.get("count", spec.get("num_instances", 1) if uuids is None else len(uuids))
    if not isinstance(count, int) or not 1 <= count <= MAX_INSTANCES_PER_REQUEST:
        raise InvalidRequest(f"count must be from 1 to {MAX_INSTANCES_PER_REQUEST}, not {count!r}")
    if uuids is not None:
        if len(uuids) != count:
            raise InvalidRequest(f"count is {count}, but instance_uuids has {len(uuids)}")
        return uuids
    if count == 1 and "count" not in given and spec.get("instance_uuid"):
        return [spec["instance_uuid"]]
    return [str(uuid.uuid4()) for _ in range(count)]
