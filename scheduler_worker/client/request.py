"""From a caller's keywords to the arguments of `select_destinations`."""

import dataclasses
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST
from scheduler_worker.wire.objects import DATA


@dataclasses.dataclass(frozen=True)
class Group:
    """A server group. The scheduler remembers the members that it has placed itself."""

    id: str
    policy: Literal["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity"]
    _: dataclasses.KW_ONLY
    members: Iterable[str] = ()
    hosts: Iterable[str] = ()
    max_server_per_host: int = 1
    # A metadata key, such as "rack", whose values stand in for hosts.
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

    # A whole RequestSpec, plain or versioned. The other keywords are laid over it.
    spec: Mapping[str, Any] | None


# Each table gives a RequestSpec field by its keyword.
_FLAVOR = {
    **{name: name for name in ("vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap")},
    "extra_specs": "extra_specs",
    "flavor_id": "id",
    "flavor_name": "name",
}
_IMAGE = {"image_id": "id", "image_properties": "properties"}
_PLAIN = ("availability_zone", "is_bfv", "project_id", "user_id")
_LISTS = ("force_hosts", "force_nodes", "ignore_hosts")


def to_arguments(request: Request) -> dict[str, Any]:
    if unknown := request.keys() - Request.__annotations__.keys():
        raise TypeError(f"unknown keywords: {', '.join(sorted(unknown))}")
    given: dict[str, Any] = {key: value for key, value in request.items() if value is not None}
    spec = given.get("spec", {})
    base = _fields(spec)
    uuids = _instance_uuids(given, base)
    changes = {name: given[name] for name in _PLAIN if name in given}
    changes |= {name: as_list(given[name]) for name in _LISTS if name in given}
    for part, table in ("flavor", _FLAVOR), ("image", _IMAGE):
        if fields := {field: given[key] for key, field in table.items() if key in given}:
            changes[part] = _overlay(base.get(part) or {}, fields)
    hints = {name: as_list(values) for name, values in given.get("hints", {}).items()}
    if group := given.get("group"):
        changes["instance_group"] = _group_fields(group, uuids)
        hints |= {"group_scope": [group.scope]} if group.scope else {}
    if hints:
        changes["scheduler_hints"] = _overlay(base.get("scheduler_hints") or {}, hints)
    changes |= {"instance_uuid": uuids[0], "num_instances": len(uuids)}
    return {"spec_obj": _overlay(spec, changes), "instance_uuids": uuids}


def as_list(names: str | Iterable[str]) -> list[str]:
    """A lone name is a list of one, not of its letters."""
    is_many = isinstance(names, Iterable) and not isinstance(names, str)
    return [str(name) for name in names] if is_many else [str(names)]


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


def _group_fields(group: Group, uuids: list[str]) -> dict[str, Any]:
    return {
        "uuid": group.id,
        "policy": group.policy,
        "members": sorted({*as_list(group.members), *uuids}),
        "hosts": as_list(group.hosts),
        "_rules": {"max_server_per_host": str(group.max_server_per_host)},
    }


def _fields(thing: object) -> Mapping[str, Any]:
    fields = thing.get(DATA, thing) if isinstance(thing, Mapping) else thing
    if not isinstance(fields, Mapping):
        raise InvalidRequest(f"spec: expected an object, not {type(fields).__name__}")
    return fields


def _overlay(thing: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    fields = {**_fields(thing), **changes}
    return {**thing, DATA: fields} if DATA in thing else fields
