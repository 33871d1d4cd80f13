"""Checks the instances of a hand-written fleet file, and works out what they use of their host.

A worker ignores whatever it does not know in a report. In a file, an ignored typo would lead to a
wrong plan, so here each field is understood, refused or warned of.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from scheduler_worker.bus.wire.instances import ListedInstance
from scheduler_worker.bus.wire.keywords import to_spec
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.cmd.manage.inputs import cells, requests
from scheduler_worker.cmd.manage.inputs.tables import Vocabulary
from scheduler_worker.engine.drivers.driver import ENFORCERS
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.report import FLAT_FIGURES, PCPU, HostReport, Shape
from scheduler_worker.model.spec import Spec
from scheduler_worker.model.text import closest
from scheduler_worker.state.departure import flat_usage

Warn = Callable[[str], None]

_FIELDS = frozenset(ListedInstance.__struct_fields__)
_LOOKALIKES = {
    "uuid": "^(instance|server|vm)?(id|uuid|name)$",
    "movable": "migrat|mov|locked|^(pinned|fixed)$",
    "project_id": "project|tenant",
    "flavor_id": "flavou?r",
}
_VOCABULARY = Vocabulary(_FIELDS, {}, _LOOKALIKES, key="uuid")


def normalise(report: dict[str, Any], warn: Warn) -> dict[str, Any]:
    """Returns the report's fields, with its instances rewritten in the form that a worker reads."""
    if not isinstance(report.get("instances"), list):
        return report
    entries, seen = [], set()
    for position, given in enumerate(report["instances"], 1):
        uuid = given.get("uuid", position) if isinstance(given, dict) else given
        try:
            if repr(uuid) in seen:
                raise InvalidRequest("is listed twice")
            seen.add(repr(uuid))
            entries.append(_entry(given, warn) if isinstance(given, dict) else given)
        except InvalidRequest as fault:
            raise InvalidRequest(f"instance {uuid!r}: {fault}") from None
    return report | {"instances": entries}


def _entry(given: dict[str, Any], warn: Warn) -> dict[str, Any]:
    is_regular = _FIELDS.issuperset(given)
    entry = dict(given) if is_regular else _VOCABULARY.respelt(given)
    if "uuid" not in entry:
        raise InvalidRequest(f"uuid: is missing{_VOCABULARY.near_miss('uuid', entry)}")
    for name in () if is_regular else sorted(entry.keys() - _FIELDS):
        if ":" in name or requests.VOCABULARY.field(name) not in (None, "name"):
            raise InvalidRequest(f"{name!r} belongs in `request`")
        _VOCABULARY.check_spelling(name, entry)
        warn(f"ignoring the field {name!r} of an instance{_VOCABULARY.guess(name, entry)}")
    # Text that is not a yes or a no is kept, as the reason why the instance cannot move.
    if isinstance(movable := entry.get("movable"), str):
        entry["movable"] = cells.BOOLEAN_WORDS.get(movable.strip().lower(), movable)
    if isinstance(entry.get("request"), dict):
        entry["request"], warnings = _request(msgspec.json.encode(entry["request"]))
        for warning in warnings:
            warn(warning)
    return entry


# The result is cached, because many instances have the same request.
@functools.lru_cache(maxsize=4096)
def _request(text: bytes) -> tuple[dict[str, Any], list[str]]:
    """Returns an instance's request in the client's keywords, and the warnings about it."""
    given = {k: v for k, v in msgspec.json.decode(text).items() if v not in (None, "")}
    fields, unknown = requests.split_fields(given)
    if fields.get("count", 1) != 1:
        raise InvalidRequest("count: an entry is one instance; list each with its own uuid")
    if "policy" in fields and "group" not in fields:
        raise InvalidRequest("group: is missing, so its policy would hold for this instance alone")
    warnings = []
    for name in sorted(unknown):
        if _VOCABULARY.field(name):
            raise InvalidRequest(f"{name!r} belongs beside `request`, not in it")
        guess = requests.VOCABULARY.guess(name, given)
        warnings.append(f"ignoring the field {name!r} of an instance's request{guess}")
    keywords: dict[str, Any] = dict(requests.given_keywords(fields))
    if group := keywords.get("group"):
        keywords["group"] = vars(group)
        # An unknown policy is not always a typo, as a site's own plug-in may enforce it.
        if group.policy not in ENFORCERS:
            if meant := closest(group.policy, ENFORCERS):
                raise InvalidRequest(f"unknown policy {group.policy!r}: did you mean {meant}?")
            warnings.append(f"no built-in filter or weigher enforces the policy {group.policy!r}")
    return keywords, warnings


def with_usage(report: HostReport, fields: Mapping[str, Any], warn: Warn) -> HostReport:
    """Fills in each used figure that the file's `fields` leave out, by adding up the instances."""
    figures = [
        f"{name}_used"
        for name in FLAT_FIGURES.values()
        if fields.get(f"{name}_used") is None and not getattr(report.usage, f"{name}_used")
    ]
    classes = [
        name
        for name, inventory in report.inventories.items()
        if fields["inventories"][name].get("used") is None and not inventory.used
    ]
    if not (report.instances and (figures or classes)):
        return report
    if not all(_sizes_on(report)):
        lacking = [name for name in figures if name.removesuffix("_used") in fields]
        for name in *lacking, *(f"inventories.{name}.used" for name in classes):
            warn(f"{name} is missing, and not every instance has a request with its size")
    flat, by_class = _used_by_instances(report)
    return replace(
        report,
        usage=replace(report.usage, **{name: flat[name] for name in figures}),
        inventories=report.inventories
        | {name: replace(report.inventories[name], used=by_class[name]) for name in classes},
    )


def check_usage(report: HostReport, warn: Warn) -> None:
    """Warns if the host's figures show less in use than its instances take."""
    flat, by_class = _used_by_instances(report)
    for resource, name in FLAT_FIGURES.items():
        is_a_limit = getattr(report.usage, name) and resource not in report.inventories
        if is_a_limit and getattr(report.usage, f"{name}_used") < flat[f"{name}_used"]:
            warn(f"{name}_used is less than the host's instances take")
    # What instances take from a shared pool shows in the pool's figures, and not in the host's.
    pooled = {pool.resource for pool in report.shared_pools}
    for resource, inventory in report.inventories.items():
        if inventory.used < by_class[resource] and resource not in pooled:
            warn(f"inventories.{resource}.used is less than the host's instances take")
    numa_cells = report.hardware.cells
    if numa_cells and not any(cell.memory_usage for cell in numa_cells):
        sizes = _sizes_on(report)
        if any(size and size.hardware and size.hardware.topology for size in sizes):
            warn("numa_cells have no memory_usage, though instances of the host have NUMA cells")


def _used_by_instances(report: HostReport) -> tuple[Counter[str], Counter[str]]:
    """Adds up what the instances use, once by flat figure and once by resource class."""
    flat, by_class = Counter[str](), Counter[str]()
    kinds = Counter(
        (instance.shape, report.consumers is None or uuid in report.consumers)
        for uuid, instance in (report.instances or {}).items()
    )
    for (shape, is_consumer), count in kinds.items():
        if request := _size_of(shape):
            resources = request.demand.on_node(PCPU in report.inventories)
            for name, amount in flat_usage(report, request, resources).items():
                flat[name] += count * amount
            for name, amount in resources.items() if is_consumer else ():
                by_class[name] += count * amount
    return flat, by_class


def _sizes_on(report: HostReport) -> Iterator[Spec | None]:
    return map(_size_of, {each.shape for each in (report.instances or {}).values()})


def _size_of(shape: Shape | None) -> Spec | None:
    return (shape.spec or _without_devices(shape)) if shape else None


@functools.lru_cache
def _without_devices(shape: Shape) -> Spec | None:
    """Reads a request without its PCI aliases, which need a config and do not affect its size."""
    keywords = msgspec.json.decode(shape.keywords)
    if requests.missing_size(keywords):
        return None
    (keywords.get("extra_specs") or {}).pop("pci_passthrough:alias", None)
    try:
        return RequestReader().read(to_spec(keywords, ["sized"]))
    except InvalidRequest:
        return None
