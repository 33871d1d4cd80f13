"""Reads Nova's RequestSpec into a Request.

The private classes declare the fields that are read of each of Nova's objects, and their limits.
"""

import uuid
from typing import Annotated, Any

import msgspec

from scheduler_worker.bus.wire.guest_pci import PciAliases
from scheduler_worker.bus.wire.hardware import parse_hardware_demand
from scheduler_worker.bus.wire.objects import (
    as_text,
    fields,
    parse_list,
    parse_object,
    text,
    with_fields,
)
from scheduler_worker.bus.wire.plain_json import size_as_json
from scheduler_worker.bus.wire.request_demand import read_demands
from scheduler_worker.bus.wire.request_group import read_server_group
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import (
    MAX_INSTANCES_PER_REQUEST,
    MAX_PCI_BYTES,
    MAX_REQUEST_BYTES,
)
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.request import Context, Request
from scheduler_worker.model.spec import CHECK_TYPE_HINT, Destination, Flavor, Image, Network
from scheduler_worker.model.value import Count, Identifier, Name, Value

_InstanceCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_INSTANCES_PER_REQUEST)]

_OLD_IMAGE_PROPERTIES = {
    "architecture": "hw_architecture",
    "hypervisor_type": "img_hv_type",
    "vm_mode": "hw_vm_mode",
    "hypervisor_version_requires": "img_hv_requested_version",
}


class _Spec(Value, frozen=True):
    flavor: dict[Identifier, Any]
    image: Any = None
    project_id: Identifier | None = None
    user_id: Identifier | None = None
    availability_zone: Identifier | None = None
    num_instances: Any = 1
    is_bfv: bool = False
    scheduler_hints: dict[Identifier, Any] = {}
    instance_group: Any = None
    ignore_hosts: frozenset[Identifier] = frozenset()
    force_hosts: frozenset[Identifier] = frozenset()
    force_nodes: frozenset[Identifier] = frozenset()
    requested_destination: Any = None
    requested_resources: list[Any] = []
    request_level_params: Any = None
    requested_networks: Any = None
    retry: Any = None
    metadata: dict[Identifier, Any] = {}
    system_metadata: dict[Identifier, Any] = {}


class _Caller(Value, frozen=True):
    """The fields that the scheduler reads of a call's context. The caller's token is not one."""

    request_id: Identifier | None = None
    project_id: Identifier | None = None
    user_id: Identifier | None = None
    scheduler_worker_client: bool = False


class _Call(Value, frozen=True):
    context: _Caller
    instance_uuids: Annotated[tuple[Name, ...], msgspec.Meta(max_length=MAX_INSTANCES_PER_REQUEST)]


class _Flavor(Value, frozen=True):
    vcpus: Count
    memory_mb: Count
    root_gb: Count = 0
    ephemeral_gb: Count = 0
    swap: Count = 0
    id: int | Identifier | None = None
    name: Identifier | None = None
    extra_specs: dict[Identifier, Any] = {}


class _Image(Value, frozen=True):
    id: Identifier | None = None
    disk_format: Identifier | None = None
    properties: dict[Identifier, Any] = {}


class _Destination(Value, frozen=True):
    host: Identifier | None = None
    node: Identifier | None = None
    cell: dict[Identifier, Any] = {}
    allow_cross_cell_move: bool = False
    # Each entry is a comma-separated list of UUIDs, and a host must be in one of each list.
    aggregates: tuple[str, ...] = ()
    forbidden_aggregates: frozenset[Identifier] = frozenset()


class _Cell(Value, frozen=True):
    uuid: Identifier = ""


class _Retry(Value, frozen=True):
    num_attempts: Count = 1
    hosts: Any = ()


class RequestReader(Value, frozen=True):
    """Reads requests. Its fields are the few options that change what a request means."""

    pci_aliases: PciAliases | None = None
    # If this is true, pinned CPUs are charged to VCPU on a node that has no PCPU inventory.
    pcpu_fallback: bool = True

    def read(
        self,
        spec_obj: Any,
        instance_uuids: Any = None,
        wants_alternates: bool = False,
        context: Any = None,
    ) -> Request:
        """Reads the arguments of `select_destinations`. Raises InvalidRequest."""
        call = parse({"context": context or {}, "instance_uuids": instance_uuids or ()}, _Call, "")
        caller, uuids = call.context, call.instance_uuids
        if size_as_json(spec_obj, "spec_obj") + size_as_json(call, "call") > MAX_REQUEST_BYTES:
            raise InvalidRequest(f"request: is over the limit of {MAX_REQUEST_BYTES} bytes")
        spec = parse_object(spec_obj, _Spec, "spec_obj")
        if len(set(uuids)) < len(uuids):
            raise InvalidRequest("instance_uuids: an instance is named twice")
        instances = uuids or tuple(
            str(uuid.uuid4())
            for _ in range(parse(spec.num_instances, _InstanceCount, "num_instances"))
        )
        flavor, image = _flavor(spec.flavor), _image(spec.image)
        hints = {name: _hint_values(name, value) for name, value in spec.scheduler_hints.items()}
        is_rebuild = hints.get(CHECK_TYPE_HINT) == ("rebuild",)
        # A rebuild skips most checks, so the hint alone is not trusted: older Nova APIs pass it on
        # from a tenant, and keep it for each later move. In a real rebuild Nova also forces the
        # instance's host, which a tenant cannot.
        if is_rebuild and not (len(instances) == 1 and (spec.force_hosts or spec.force_nodes)):
            is_rebuild, spec_obj = False, _without_hint(spec_obj, CHECK_TYPE_HINT)
            del hints[CHECK_TYPE_HINT]
        target = parse_object(spec.requested_destination, _Destination, "requested_destination")
        cell = parse(fields(target.cell), _Cell, "requested_destination.cell")
        retry = parse_object(spec.retry, _Retry, "retry")
        granular, flat = read_demands(
            flavor,
            image,
            is_bfv=spec.is_bfv,
            requested_resources=spec.requested_resources,
            request_level_params=spec.request_level_params,
            aggregates=target.aggregates,
            forbidden_aggregates=target.forbidden_aggregates,
            pcpu_fallback=self.pcpu_fallback,
        )
        hardware = parse_hardware_demand(fields(spec_obj), flavor, image, self.pci_aliases)
        if hardware and len(instances) * len(msgspec.json.encode(hardware.pci)) > MAX_PCI_BYTES:
            raise InvalidRequest(f"pci_requests: come to over {MAX_PCI_BYTES} bytes in all")
        return Request(
            instance_uuids=instances,
            flavor=flavor,
            demand=flat,
            granular=granular,
            hardware=hardware,
            image=image,
            project_id=spec.project_id or caller.project_id,
            user_id=spec.user_id or caller.user_id,
            availability_zone=spec.availability_zone or None,
            hints=hints,
            group=read_server_group(spec.instance_group, hints, instances[0]),
            networks=_networks(spec.requested_networks) if spec.requested_networks else (),
            is_bfv=spec.is_bfv,
            is_rebuild=is_rebuild,
            metadata=as_text(spec.metadata),
            system_metadata=as_text(spec.system_metadata),
            destination=Destination(
                target.host or None,
                target.node or None,
                cell.uuid or None,
                target.allow_cross_cell_move,
            ),
            ignore_hosts=spec.ignore_hosts,
            force_hosts=spec.force_hosts,
            force_nodes=spec.force_nodes,
            tried=frozenset(map(_tried_node, parse_list(retry.hosts, "retry.hosts"))),
            num_attempts=retry.num_attempts,
            wants_alternates=wants_alternates,
            is_anonymous=not uuids,
            is_from_client=caller.scheduler_worker_client,
            request_id=caller.request_id,
            nova_spec=_without_cell_urls(spec_obj) if target.cell else spec_obj,
            context=Context(context) if context else None,
        )


def _flavor(value: Any) -> Flavor:
    flavor = parse_object(value, _Flavor, "flavor")
    return Flavor(
        flavor.vcpus,
        flavor.memory_mb,
        flavor.root_gb,
        flavor.ephemeral_gb,
        flavor.swap,
        None if flavor.id is None else str(flavor.id),
        flavor.name,
        as_text(flavor.extra_specs),
    )


def _image(value: Any) -> Image:
    image = parse_object(value, _Image, "image")
    if fields(image.properties) == {}:
        return Image(image.id, image.disk_format)
    given = parse(fields(image.properties), dict[Identifier, Any], "image.properties")
    return Image(image.id, image.disk_format, image_properties(given))


def image_properties(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the properties under today's names, with the required traits as one list."""
    properties = {new: given[old] for old, new in _OLD_IMAGE_PROPERTIES.items() if old in given}
    properties |= {key: item for key, item in given.items() if key not in _OLD_IMAGE_PROPERTIES}
    traits = parse(given.get("traits_required") or [], list[Identifier], "image.traits_required")
    traits += [
        key.removeprefix("trait:")
        for key, item in given.items()
        if key.startswith("trait:") and item == "required"
    ]
    if traits:
        properties["traits_required"] = traits
    return properties


def _networks(value: Any) -> tuple[Network, ...]:
    name = "requested_networks"
    return tuple(parse_object(network, Network, name) for network in parse_list(value, name))


def _hint_values(name: str, value: Any) -> tuple[str, ...]:
    """Returns a hint's values as strings.

    Nova sends a list of strings. Other callers send one value, or a JsonFilter query as a list.
    """
    if value is None:
        return ()
    is_query = name == "query" and isinstance(value, list) and len(value) > 1
    return tuple(map(text, value)) if isinstance(value, list) and not is_query else (text(value),)


def _tried_node(entry: Any) -> tuple[str, str | None]:
    """Reads a failed attempt: a ComputeNode, a [host, node] pair or, in 2012.2, a host name."""
    data = fields(entry)
    if isinstance(data, dict):
        data = data.get("host"), data.get("hypervisor_hostname")
    elif isinstance(data, str):
        data = data, None
    return parse(data, tuple[Identifier, Identifier | None], "retry.hosts")


def _without_hint(spec_obj: dict[str, Any], name: str) -> dict[str, Any]:
    """Removes a hint from the RequestSpec itself, where plug-ins written for Nova would read it."""
    hints = fields(spec_obj)["scheduler_hints"]
    return with_fields(spec_obj, scheduler_hints={key: hints[key] for key in hints if key != name})


def _without_cell_urls(spec_obj: dict[str, Any]) -> dict[str, Any]:
    """Blanks the URLs of the destination's cell, because they hold passwords."""
    destination = fields(spec_obj)["requested_destination"]
    cell = with_fields(fields(destination)["cell"], transport_url="", database_connection="")
    return with_fields(spec_obj, requested_destination=with_fields(destination, cell=cell))
