"""Converts a request, as operators write it in a file, to the keywords of the client."""

import functools
import logging
import uuid
from collections.abc import Callable, Collection
from typing import Any, cast

from scheduler_worker.bus.wire.keywords import as_list
from scheduler_worker.bus.wire.objects import DATA, text
from scheduler_worker.bus.wire.plain_json import as_plain_json
from scheduler_worker.client import Group, InvalidRequest, Request
from scheduler_worker.cmd.manage.inputs import cells, tables
from scheduler_worker.cmd.manage.inputs.tables import Entry, Vocabulary
from scheduler_worker.model.demand import why_ignored

LOG = logging.getLogger(__name__)

POLICIES = ("affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity")
_GROUP_FIELDS = {"id": "group"} | {
    name: name for name in ("policy", "scope", "members", "max_server_per_host")
}


def _text(name: str, value: Any) -> str:
    return text(value)


_NUMBERS = ("vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap", "count", "max_server_per_host")
_LISTS = ("instance_uuids", "members", "force_hosts", "force_nodes", "ignore_hosts")
_TEXTS = ("availability_zone", "project_id", "user_id", "image_id", "flavor_id", "flavor_name")
_READERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(_NUMBERS, cells.whole_number),
    **dict.fromkeys(_LISTS, cells.words),
    **dict.fromkeys((*_TEXTS, "group", "policy", "scope", "name", "delete"), _text),
    **dict.fromkeys(("extra_specs", "image_properties", "hints", "spec"), cells.mapping),
    "is_bfv": cells.boolean,
    "open_claims": cells.whole_number,
}
# Most of these aliases are the names that `openstack flavor show` uses.
_ALIASES = {
    "ram": "memory_mb",
    "ram_mb": "memory_mb",
    "disk": "root_gb",
    "disk_gb": "root_gb",
    "OS-FLV-EXT-DATA:ephemeral": "ephemeral_gb",
    "ephemeral": "ephemeral_gb",
    "swap_mb": "swap",
    "properties": "extra_specs",
    "zone": "availability_zone",
    "spec_obj": "spec",
}
_LOOKALIKES = {
    "vcpus": "cpu|^cores?$|corecount",
    "memory_mb": "^ram|mem(?!ber)",
    "root_gb": "disk|storage",
    "count": "^(instances|quantity|qty|replicas|vms|num.*)$",
    "availability_zone": "^az$|zone",
    "project_id": "project|tenant",
    "group": "group",
}
VOCABULARY = Vocabulary([*_READERS, "is_public", "rxtx_factor"], _ALIASES, _LOOKALIKES, key="vcpus")
# Flavor listings and recorded calls have these fields, which are dropped without a warning.
_IGNORED_FIELDS = frozenset(
    {
        *("id", "description", "rxtx_factor", "access_project_ids"),
        *("ID", "Description", "is_public"),
        *("OS-FLV-DISABLED:disabled", "os-flavor-access:is_public"),
        *("return_objects", "return_alternates", "request_id"),
    }
)


def read_requests(path: str) -> list[Entry]:
    """Reads a file of requests.

    An entry either has fields for `to_keywords`, or has `delete` with the name of an earlier entry.
    """
    entries = []
    ignored: set[str] = set()
    for entry in tables.read_entries(path, VOCABULARY):
        with entry.locating_errors():
            _require_long_flavor_list(entry.names)
            as_plain_json(entry.fields)
            fields, unknown = split_fields(entry.fields)
            for name in sorted(unknown - ignored):
                guess = VOCABULARY.guess(name, entry.names)
                LOG.warning("%s, line %d: ignoring the field %r%s", path, entry.line, name, guess)
                ignored.add(name)
        entries.append(entry._replace(fields=fields))
    return entries


def read_request_file(path: str) -> dict[str, Any]:
    entries = read_requests(path)
    if len(entries) != 1:
        raise InvalidRequest(f"{path}: has {len(entries)} requests, not one")
    return entries[0].fields


def read_fields(given: dict[str, Any]) -> dict[str, Any]:
    """Reads a request that is part of another file, such as a stack. Unknown fields are refused."""
    fields, unknown = split_fields(given)
    if unknown:
        raise InvalidRequest(f"unknown field {min(unknown)!r}")
    return fields


def split_fields(given: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Returns a request's known fields with their values parsed, and the unknown names.

    Raises InvalidRequest for a name that looks like a typo for a field.
    """
    given = VOCABULARY.respelt(given)
    if DATA in given or isinstance(given.get("flavor"), dict):
        return {"spec": given}, set()
    if isinstance(given.get("group"), dict):
        group = _group_fields(given.pop("group"))
        given = cells.unique_keys([*given.items(), *group.items()])
    fields = {name: _READERS[name](name, given[name]) for name in given.keys() & _READERS.keys()}
    unknown = set()
    for name in sorted(given.keys() - _READERS.keys() - _IGNORED_FIELDS):
        if ":" in name:
            field, key = _scoped(name)
            fields[field] = fields.get(field, {}) | {key: given[name]}
        elif "spec" not in fields:
            VOCABULARY.check_spelling(name, given)
            unknown.add(name)
    return fields, unknown


def policy_named(words: str) -> str:
    """Returns the policy's usual spelling, so that "Anti Affinity" is "anti-affinity"."""
    return "-".join(words.lower().replace("_", " ").split())


def missing_size(fields: dict[str, Any]) -> list[str]:
    return [] if "spec" in fields else [n for n in ("vcpus", "memory_mb") if n not in fields]


def to_keywords(fields: dict[str, Any]) -> Request:
    if missing := missing_size(fields):
        raise InvalidRequest(f"{missing[0]}: is missing")
    # Nova's users name a server group by this hint, and it is nova-api that looks the group up.
    if hinted := as_list(fields.get("hints", {}).get("group") or ()):
        fields = {"group": text(hinted[0])} | fields
    return given_keywords(fields)


def given_keywords(fields: dict[str, Any]) -> Request:
    """Does what `to_keywords` does, but accepts a request that has no size."""
    keywords = {name: fields[name] for name in fields.keys() & Request.__annotations__.keys()}
    if specs := keywords.get("extra_specs"):
        keywords["extra_specs"] = {
            key: _spec_value(key, text(specs[key])) for key in specs if specs[key] is not None
        }
    if "policy" in fields:
        keywords["group"] = Group(
            fields.get("group") or str(uuid.uuid4()),
            policy_named(fields["policy"]),  # type: ignore[arg-type]
            members=fields.get("members", ()),
            max_server_per_host=fields.get("max_server_per_host", 1),
            scope=fields.get("scope"),
        )
    elif group_fields := fields.keys() & {"group", "scope", "members", "max_server_per_host"}:
        raise InvalidRequest(
            f"{min(group_fields)}: needs a policy, such as {' or '.join(POLICIES[:2])}"
        )
    return cast(Request, keywords)


# The cache also keeps a warning from being repeated for each row.
@functools.lru_cache
def _spec_value(key: str, value: str) -> str:
    """Tidies an extra spec's value, and warns if a worker would ignore the spec, as Nova does."""
    if key.startswith("trait") and value.strip().lower() in ("required", "forbidden"):
        return value.strip().lower()
    if why := why_ignored(key, value):
        LOG.warning("Ignoring the extra spec %s=%s: %s", key, value, why)
    return value


def _require_long_flavor_list(names: Collection[str]) -> None:
    """Refuses the output of `openstack flavor list` without --long, which has no extra specs."""
    fields = set(map(VOCABULARY.field, names))
    if "is_public" in fields and "extra_specs" not in fields:
        raise InvalidRequest(
            "lacks the flavors' properties and swap, which decide where they fit: "
            "use `openstack flavor list --long`"
        )


def _group_fields(group: dict[str, Any]) -> dict[str, Any]:
    """Flattens a group that is written as an object, as it is in a host's report."""
    if unknown := group.keys() - _GROUP_FIELDS.keys():
        known = ", ".join(_GROUP_FIELDS)
        raise InvalidRequest(f"group: unknown field {min(unknown)!r}; it may have {known}")
    given = {field: group.get(name) for name, field in _GROUP_FIELDS.items()}
    return {field: value for field, value in given.items() if value not in (None, "")}


def _scoped(name: str) -> tuple[str, str]:
    """Returns the field and the key for a column such as `hint:group` or `hw:cpu_policy`.

    Traits and resource classes are put in capitals, as Placement names them.
    """
    scope, _, key = name.partition(":")
    scope = scope.lower()
    if scope.startswith(("trait", "resources")):
        return "extra_specs", f"{scope}:{'_'.join(key.upper().split())}"
    if scope in ("hint", "image"):
        return "hints" if scope == "hint" else "image_properties", key.lower()
    return "extra_specs", f"{scope}:{key.lower() if scope == 'hw' else key}"
