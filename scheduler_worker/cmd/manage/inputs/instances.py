"""The instances of a fleet file, as people write them, and what they take of their host.

A worker passes over whatever it does not know in a report. In a file that would make a wrong plan
of a slip, so here each field is understood, refused or warned of.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping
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
from scheduler_worker.model.report import FLAT_FIGURES, PCPU, HostReport, Instance, Shape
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


def understood(report: dict[str, Any], warn: Warn) -> dict[str, Any]:
    """The report's fields, with its instances written as a worker would have to be given them."""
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
    entry = dict(given) if given.keys() <= _FIELDS else _VOCABULARY.respelt(given)
    if "uuid" not in entry:
        raise InvalidRequest(f"uuid: is missing{_VOCABULARY.near_miss('uuid', entry)}")
    for name in sorted(entry.keys() - _FIELDS):
        if ":" in name or requests.VOCABULARY.field(name) not in (None, "name"):
            raise InvalidRequest(f"{name!r} belongs in `request`")
        _VOCABULARY.check_spelling(name, entry)
        warn(f"ignoring the field {name!r} of an instance{_VOCABULARY.guess(name, entry)}")
    if isinstance(movable := entry.get("movable"), str):  # any other text says why it is not
        entry["movable"] = cells.TRUTHS.get(movable.strip().lower(), movable)
    if isinstance(entry.get("request"), dict):
        entry["request"], doubts = _request(msgspec.json.encode(entry["request"]))
        for doubt in doubts:
            warn(doubt)
    return entry


@functools.lru_cache(maxsize=4096)  # most instances have a request like another's
def _request(text: bytes) -> tuple[dict[str, Any], list[str]]:
    """The client's keywords, and the doubts about them."""
    given = {k: v for k, v in msgspec.json.decode(text).items() if v not in (None, "")}
    fields, spare = requests.understand(given)
    if fields.get("count", 1) != 1:
        raise InvalidRequest("count: an entry is one instance; list each with its own uuid")
    if "policy" in fields and "group" not in fields:
        raise InvalidRequest("group: is missing, so its policy would hold for this instance alone")
    doubts = []
    for name in sorted(spare):
        if _VOCABULARY.field(name):
            raise InvalidRequest(f"{name!r} belongs beside `request`, not in it")
        guess = requests.VOCABULARY.guess(name, given)
        doubts.append(f"ignoring the field {name!r} of an instance's request{guess}")
    keywords: dict[str, Any] = dict(requests.given_keywords(fields))
    if group := keywords.get("group"):
        keywords["group"] = dataclasses.asdict(group)
        if group.policy not in ENFORCERS:  # a site's own plug-in may enforce it
            if meant := closest(group.policy, ENFORCERS):
                raise InvalidRequest(f"unknown policy {group.policy!r}: did you mean {meant}?")
            doubts.append(f"no built-in filter or weigher enforces the policy {group.policy!r}")
    return keywords, doubts


def with_usage(report: HostReport, fields: Mapping[str, Any], warn: Warn) -> HostReport:
    """A used figure that the report's `fields` leave out is what its instances take."""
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
    if not all(map(_size_of, report.instances.values())):
        lacking = [name for name in figures if name.removesuffix("_used") in fields]
        for name in *lacking, *(f"inventories.{name}.used" for name in classes):
            warn(f"{name} is missing, and not every instance has a request with its size")
    flat, by_class = _taken(report)
    return replace(
        report,
        usage=replace(report.usage, **{name: flat[name] for name in figures}),
        inventories=report.inventories
        | {name: replace(report.inventories[name], used=by_class[name]) for name in classes},
    )


def check_usage(report: HostReport, warn: Warn) -> None:
    """Warns if the host seems to have room that its instances have taken."""
    flat, by_class = _taken(report)
    for resource, name in FLAT_FIGURES.items():
        is_a_limit = getattr(report.usage, name) and resource not in report.inventories
        if is_a_limit and getattr(report.usage, f"{name}_used") < flat[f"{name}_used"]:
            warn(f"{name}_used is less than the host's instances take")
    for resource, inventory in report.inventories.items():
        if inventory.used < by_class[resource]:
            warn(f"inventories.{resource}.used is less than the host's instances take")
    numa_cells = report.hardware.cells
    if numa_cells and not any(cell.memory_usage for cell in numa_cells):
        sizes = map(_size_of, (report.instances or {}).values())
        if any(size and size.hardware and size.hardware.topology for size in sizes):
            warn("numa_cells have no memory_usage, though instances of the host have NUMA cells")


def _taken(report: HostReport) -> tuple[Counter[str], Counter[str]]:
    """By flat figure and by resource class: what would be freed if all the instances left."""
    flat, by_class = Counter[str](), Counter[str]()
    for uuid, instance in (report.instances or {}).items():
        if request := _size_of(instance):
            resources = request.demand.on_node(PCPU in report.inventories)
            flat.update(flat_usage(report, request, resources))
            if report.consumers is None or uuid in report.consumers:
                by_class.update(resources)
    return flat, by_class


def _size_of(instance: Instance) -> Spec | None:
    shape = instance.shape
    return (shape.spec or _without_devices(shape)) if shape else None


@functools.lru_cache
def _without_devices(shape: Shape) -> Spec | None:
    """Only a config defines PCI aliases, but they have no bearing on an instance's size."""
    keywords = msgspec.json.decode(shape.keywords)
    if requests.missing_size(keywords):
        return None
    (keywords.get("extra_specs") or {}).pop("pci_passthrough:alias", None)
    try:
        return RequestReader().read(to_spec(keywords, ["sized"]))
    except InvalidRequest:
        return None
