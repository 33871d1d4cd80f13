"""Builds a RequestSpec from a request in the client's keywords, such as `vcpus` and `hints`."""

from collections.abc import Iterable, Mapping
from typing import Any

from scheduler_worker.bus.wire.objects import DATA
from scheduler_worker.model.errors import InvalidRequest

# `_FLAVOR` and `_IMAGE` map a keyword to the field of the flavor or image that it sets.
_FLAVOR = {
    **{name: name for name in ("vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap")},
    "extra_specs": "extra_specs",
    "flavor_id": "id",
    "flavor_name": "name",
}
_IMAGE = {"image_id": "id", "image_properties": "properties"}
_PLAIN = ("availability_zone", "is_bfv", "project_id", "user_id")
_LISTS = ("force_hosts", "force_nodes", "ignore_hosts")


def to_spec(keywords: Mapping[str, Any], uuids: list[str]) -> dict[str, Any]:
    """Returns the RequestSpec in the keyword `spec`, if any, with the other keywords applied.

    The caller must have removed the keywords whose value is None.
    """
    spec = keywords.get("spec", {})
    base = spec_fields(spec)
    changes = {name: keywords[name] for name in _PLAIN if name in keywords}
    changes |= {name: as_list(keywords[name]) for name in _LISTS if name in keywords}
    for part, table in ("flavor", _FLAVOR), ("image", _IMAGE):
        if fields := {field: keywords[key] for key, field in table.items() if key in keywords}:
            changes[part] = _overlay(base.get(part) or {}, fields)
    hints = {name: as_list(values) for name, values in keywords.get("hints", {}).items()}
    if group := keywords.get("group"):
        changes["instance_group"] = {
            "uuid": group.id,
            "policy": group.policy,
            "members": sorted({*as_list(group.members), *uuids}),
            "hosts": as_list(group.hosts),
            "_rules": {"max_server_per_host": str(group.max_server_per_host)},
        }
        hints |= {"group_scope": [group.scope]} if group.scope else {}
    if hints:
        changes["scheduler_hints"] = _overlay(base.get("scheduler_hints") or {}, hints)
    return _overlay(spec, changes | {"instance_uuid": uuids[0], "num_instances": len(uuids)})


def as_list(names: str | Iterable[str]) -> list[str]:
    """Returns the names as a list. A single name becomes a list of one, not of its letters."""
    is_many = isinstance(names, Iterable) and not isinstance(names, str)
    return [str(name) for name in names] if is_many else [str(names)]


def spec_fields(obj: object) -> Mapping[str, Any]:
    """Returns the fields of a RequestSpec or of a part of one, be it versioned or plain."""
    fields = obj.get(DATA, obj) if isinstance(obj, Mapping) else obj
    if not isinstance(fields, Mapping):
        raise InvalidRequest(f"spec: expected an object, not {type(fields).__name__}")
    return fields


def _overlay(obj: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    fields = {**spec_fields(obj), **changes}
    return {**obj, DATA: fields} if DATA in obj else fields
