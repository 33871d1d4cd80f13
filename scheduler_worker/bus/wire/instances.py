"""Reads and writes the entries of a report's `instances`.

Many instances have the same project, flavor and image, so equal descriptions share one object.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable
from typing import Annotated, Any
from weakref import WeakValueDictionary

import msgspec

from scheduler_worker.bus.wire.keywords import as_list, to_spec
from scheduler_worker.bus.wire.objects import parse_object
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.hardware import MAX_CELLS, MAX_CPUS
from scheduler_worker.model.holds import HOLD_HINT
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.report import Instance, Mobility, Shape
from scheduler_worker.model.request import Request
from scheduler_worker.model.spec import ServerGroup, Spec
from scheduler_worker.model.value import Count, Identifier, Name, Text, Value


class ListedInstance(Value, frozen=True):
    """An entry of `instances` that describes its instance. An entry may also be a bare UUID."""

    uuid: Identifier
    name: Identifier | None = None
    project_id: Identifier | None = None
    flavor_id: int | Identifier | None = None
    image_properties: dict[Identifier, Any] | None = None
    request: dict[str, Any] | None = None
    movable: bool | Text | None = None
    state: Identifier | None = None
    task: Identifier | None = None
    features: tuple[Identifier, ...] = ()
    cpu_model: Identifier | None = None
    cpu_flags: tuple[Identifier, ...] = ()
    page_size_kb: Count | None = None
    tied_to_host: bool = False
    numa_cells: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_CELLS)] = ()
    pinned_cpus: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_CPUS)] = ()
    # The limit tells a time in milliseconds from one in seconds.
    moved_at: Annotated[float, msgspec.Meta(ge=0, le=1e11)] | None = None
    may_relieve: bool = True


class _Keywords(Value, frozen=True):
    """The types of an entry's `request`, which is written in the keywords of the client."""

    vcpus: Count = 0
    memory_mb: Count = 0
    root_gb: Count = 0
    ephemeral_gb: Count = 0
    swap: Count = 0
    extra_specs: dict[str, Any] = {}
    image_properties: dict[str, Any] = {}
    hints: dict[str, Any] = {}
    availability_zone: str = ""
    is_bfv: bool = False
    spec: dict[str, Any] = {}


class _Group(Value, frozen=True):
    id: Name
    policy: Name
    max_server_per_host: Count = 1
    scope: Identifier = ""


_Entries = list[Identifier | ListedInstance]
_UNDESCRIBED = Instance()
_DEFAULT_MOBILITY = Mobility()
_FIELD = "instances.request"
# These tell one instance from another. `_kind_of` gives all the other fields but its group.
_OWN_FIELDS = ("name", "project_id", "numa_cells", "pinned_cpus", "moved_at", "may_relieve")
_kind_of = operator.attrgetter("shape", "flavor_id", "image_properties", "movable", "mobility")
_shapes: WeakValueDictionary[bytes, Shape] = WeakValueDictionary()


def read_instances(entries: Any) -> dict[str, Instance]:
    return dict(map(read_instance, parse(entries, _Entries, "instances")))


def read_instance(entry: str | ListedInstance) -> tuple[str, Instance]:
    if isinstance(entry, str):
        return entry, _UNDESCRIBED
    properties, keywords = entry.image_properties, dict(entry.request or ())
    group = keywords.pop("group", None)
    common = describe_instance(
        entry.project_id,
        entry.flavor_id,
        frozenset((key, str(value)) for key, value in properties.items()) if properties else None,
        _shape(keywords) if keywords else None,
        entry.movable in (True, None) or entry.movable or False,
        Mobility(
            entry.state or _DEFAULT_MOBILITY.state,
            entry.task,
            entry.features,
            entry.cpu_model,
            entry.cpu_flags,
            entry.page_size_kb,
            entry.tied_to_host,
        ),
    )
    is_special = entry.name or entry.numa_cells or entry.pinned_cpus or entry.moved_at
    if group is None and entry.may_relieve and not is_special:
        return entry.uuid, common
    # Few instances have the same name, group, cells or pins, so this description is not shared.
    return entry.uuid, msgspec.structs.replace(
        common,
        group=None if group is None else _group(parse_object(group, _Group, f"{_FIELD}.group")),
        numa_cells=entry.numa_cells,
        pinned_cpus=entry.pinned_cpus,
        name=entry.name,
        moved_at=entry.moved_at,
        may_relieve=entry.may_relieve,
    )


class InstanceWriter:
    """Writes the shortest entries that `read_instance` reads back as the same instances.

    What many instances have in common is written, and passed through `redact`, only once. Entries
    share those parts, so they must not be changed.
    """

    def __init__(self, redact: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> None:
        self._redact = redact
        self._common: dict[object, dict[str, Any]] = {}

    def write(self, uuid: str, instance: Instance) -> str | dict[str, Any]:
        kind = _kind_of(instance)
        if (common := self._common.get(kind)) is None:
            common = self._common[kind] = self._redact(_common_fields(instance))
        entry = {"uuid": uuid, **common}
        for name in _OWN_FIELDS:
            if (value := getattr(instance, name)) != getattr(_UNDESCRIBED, name):
                entry[name] = value
        if group := instance.group:
            written = {name: getattr(group, name) for name in _Group.__struct_fields__}
            entry["request"] = {**common.get("request", {}), "group": written}
        return entry if len(entry) > 1 else uuid


def _common_fields(instance: Instance) -> dict[str, Any]:
    fields = {
        "flavor_id": instance.flavor_id,
        "image_properties": dict(instance.image_properties) or None,
        "request": instance.shape and msgspec.json.decode(instance.shape.keywords),
        "movable": instance.movable if instance.shape or instance.movable is not True else None,
    }
    for name, value in msgspec.structs.asdict(instance.mobility).items():
        if value != getattr(_DEFAULT_MOBILITY, name):
            fields[name] = value
    return {name: value for name, value in fields.items() if value is not None}


def request_of(instance: Instance, reader: RequestReader) -> Request:
    """Returns the request that would place the instance again. Raises InvalidRequest."""
    given = msgspec.json.decode(instance.shape.keywords) if instance.shape else {}
    own = {name: getattr(instance, name) for name in ("project_id", "flavor_id", "group")}
    return _read_request(given | {name: value for name, value in own.items() if value}, reader)


def spec_of(shape: Shape | None, reader: RequestReader) -> Spec | None:
    """Returns what such an instance needs, even if that takes options such as PCI aliases."""
    try:
        return (shape.spec or request_of(Instance(shape=shape), reader)) if shape else None
    except InvalidRequest:
        return None


@functools.lru_cache(maxsize=16384)
def describe_instance(
    project_id: str | None,
    flavor_id: int | str | None,
    image_properties: frozenset[tuple[str, str]] | None,
    shape: Shape | None = None,
    movable: bool | str = True,
    mobility: Mobility = _DEFAULT_MOBILITY,
) -> Instance:
    """Builds an Instance. The cache makes equal descriptions share one object."""
    return Instance(
        project_id and sys.intern(project_id),
        None if flavor_id is None else sys.intern(str(flavor_id)),
        image_properties or _UNDESCRIBED.image_properties,
        shape,
        movable=movable,
        mobility=mobility,
    )


def _read_request(keywords: dict[str, Any], reader: RequestReader) -> Request:
    given = {name: value for name, value in keywords.items() if value is not None}
    if "spec" not in given and not given.keys() >= {"vcpus", "memory_mb"}:
        raise InvalidRequest("its size is not known")
    return reader.read(to_spec(given, ["reported"]), ["reported"])


def _shape(keywords: dict[str, Any]) -> Shape:
    """Returns the one Shape object that all instances with these keywords share."""
    text = msgspec.json.encode(keywords, order="sorted")
    if (shape := _shapes.get(text)) is None:
        named = parse_object(keywords, _Keywords, _FIELD).hints.get(HOLD_HINT)
        hold_name = str(next(iter(as_list(named)), "")) if named else None
        spec = None
        # A bad extra spec must not get the host's whole report refused, so the shape gets no spec.
        with contextlib.suppress(InvalidRequest):
            spec = _read_request(keywords, RequestReader()).spec
        shape = _shapes.setdefault(text, Shape(text, spec, hold_name))
    return shape


@functools.lru_cache(maxsize=4096)
def _group(given: _Group) -> ServerGroup:
    return ServerGroup(
        given.id,
        Policy(given.policy),
        max_server_per_host=given.max_server_per_host,
        scope=None if given.scope in ("", "host") else sys.intern(given.scope),
    )
