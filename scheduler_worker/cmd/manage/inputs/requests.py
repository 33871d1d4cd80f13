"""A request as operators write it, to the keywords of the client."""

import functools
import logging
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from scheduler_worker.client import Group, InvalidRequest, Request
from scheduler_worker.cmd.manage.inputs import tables
from scheduler_worker.cmd.manage.inputs.tables import Entry, Vocabulary
from scheduler_worker.wire.demand import why_passed_over
from scheduler_worker.wire.objects import DATA, parse, text
from scheduler_worker.wire.plain_json import check_plain

LOG = logging.getLogger(__name__)

POLICIES = ("affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity")
_PROPERTY = r"([^=']++)='([^']*+)'(?:, |$)"


def _text(name: str, value: Any) -> str:
    return text(value)


def _mapping(name: str, value: Any) -> dict[str, Any]:
    return parse(value, dict[str, Any], name)


def _properties(name: str, value: Any) -> dict[str, Any]:
    """Older `openstack` commands print them as one text: a='1', b='2'."""
    if isinstance(value, str) and re.fullmatch(f"({_PROPERTY})+", value):
        return dict(re.findall(_PROPERTY, value))
    return _mapping(name, value)


_NUMBERS = ("vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap", "count", "max_server_per_host")
_LISTS = ("instance_uuids", "members", "force_hosts", "force_nodes", "ignore_hosts")
_TEXTS = ("availability_zone", "project_id", "user_id", "image_id", "flavor_id", "flavor_name")
_READERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(_NUMBERS, tables.whole_number),
    **dict.fromkeys(_LISTS, tables.words),
    **dict.fromkeys((*_TEXTS, "group", "policy", "scope", "name", "delete"), _text),
    "extra_specs": _properties,
    **dict.fromkeys(("image_properties", "hints", "spec"), _mapping),
    "is_bfv": tables.truth,
    "open_claims": tables.whole_number,
}
# Chiefly the names that `openstack flavor show` uses.
_ALIASES = {
    "ram": "memory_mb",
    "ram_mb": "memory_mb",
    "disk": "root_gb",
    "disk_gb": "root_gb",
    "OS-FLV-EXT-DATA:ephemeral": "ephemeral_gb",
    "ephemeral": "ephemeral_gb",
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
_VOCABULARY = Vocabulary(_READERS, _ALIASES, _LOOKALIKES, key="vcpus")
_OF_NO_CONCERN = frozenset(
    {
        *("id", "description", "rxtx_factor", "access_project_ids"),
        *("ID", "Description", "RXTX Factor", "Is Public"),
        *("OS-FLV-DISABLED:disabled", "os-flavor-access:is_public"),
        *("return_objects", "return_alternates"),
    }
)


def read_requests(path: str) -> list[Entry]:
    """Entries whose fields `to_keywords` takes, or that `delete` an earlier entry by its `name`."""
    entries = tables.read_entries(path, _VOCABULARY)
    ignored = set(_OF_NO_CONCERN)
    for entry in entries:
        with entry.blamed():
            check_plain(entry.fields)
            fields = _understood(entry.fields)
            for name in _unknown(entry.fields.keys() - ignored, is_spec="spec" in fields):
                _VOCABULARY.check_spelling(name)
                guess = _VOCABULARY.guess(name)
                LOG.warning("%s, line %d: ignoring the field %r%s", path, entry.line, name, guess)
                ignored.add(name)
            entry.fields.clear()
            entry.fields.update(fields)
    return entries


def read_request_file(path: str) -> dict[str, Any]:
    entries = read_requests(path)
    if len(entries) != 1:
        raise InvalidRequest(f"{path}: has {len(entries)} requests, not one")
    return entries[0].fields


def read_fields(given: dict[str, Any]) -> dict[str, Any]:
    """A request that is part of another file, where no field is to be passed over."""
    given = dict(zip(_VOCABULARY.spelt(given), given.values(), strict=True))
    for name in _unknown(given.keys() - _OF_NO_CONCERN, is_spec=False):
        _VOCABULARY.check_spelling(name)
        raise InvalidRequest(f"unknown field {name!r}")
    return _understood(given)


def policy_named(words: str) -> str:
    return "-".join(words.lower().replace("_", " ").split())


def missing_size(fields: dict[str, Any]) -> list[str]:
    return [] if "spec" in fields else [n for n in ("vcpus", "memory_mb") if n not in fields]


def to_keywords(fields: dict[str, Any]) -> Request:
    if missing := missing_size(fields):
        raise InvalidRequest(f"{missing[0]}: is missing")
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
    elif needy := fields.keys() & {"group", "scope", "members", "max_server_per_host"}:
        raise InvalidRequest(f"{min(needy)}: needs a policy, such as {' or '.join(POLICIES[:2])}")
    return cast(Request, keywords)


@functools.lru_cache  # which also keeps a warning from being repeated for each row
def _spec_value(key: str, value: str) -> str:
    """A worker passes over a trait or a resource that it cannot read, as Nova does."""
    if key.startswith("trait") and value.strip().lower() in ("required", "forbidden"):
        return value.strip().lower()
    if why := why_passed_over(key, value):
        LOG.warning("Ignoring the extra spec %s=%s: %s", key, value, why)
    return value


def _understood(given: dict[str, Any]) -> dict[str, Any]:
    if DATA in given or isinstance(given.get("flavor"), dict):
        return {"spec": given}
    fields = {name: _READERS[name](name, given[name]) for name in given.keys() & _READERS.keys()}
    for name in given.keys() - _READERS.keys() - _OF_NO_CONCERN:
        if ":" in name:
            field, key = _scoped(name)
            fields.setdefault(field, {})[key] = given[name]
    return fields


def _scoped(name: str) -> tuple[str, str]:
    """Where a column with a colon in its name belongs. Traits and resources are in capitals."""
    scope, _, key = name.partition(":")
    scope = scope.lower()
    if scope.startswith(("trait", "resources")):
        return "extra_specs", f"{scope}:{'_'.join(key.upper().split())}"
    if scope in ("hint", "image"):
        return "hints" if scope == "hint" else "image_properties", key.lower()
    return "extra_specs", f"{scope}:{key.lower() if scope == 'hw' else key}"


def _unknown(names: Iterable[str], is_spec: bool) -> Iterator[str]:
    return (name for name in sorted(names) if not (is_spec or name in _READERS or ":" in name))
