"""What Nova looks at before it moves a server, from its request, its entry and its host."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from oslo_utils.strutils import bool_from_string

from scheduler_worker.model.demand import setting
from scheduler_worker.model.report import Instance
from scheduler_worker.model.request import Request
from scheduler_worker.planning.moves.cpus import Cpu, cpu_of
from scheduler_worker.planning.moves.pages import current_page_sizes
from scheduler_worker.state.columns.derived import Categories
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.state import HostState

# The hypervisor types of Nova's drivers that cannot evacuate, in lower case.
_WITHOUT_EVACUATION = frozenset({"ironic", "vmware vcenter server", "hyperv", "phyp", "zvm"})
# An export from before entries had a `state` gives it only in the text of `movable`.
_STATE_AS_TEXT = re.compile(r"Nova does not move a server whose state is (\S+)")


class Machine(NamedTuple):
    """A host, as far as moves to and from it go. Zero or empty is what it does not say."""

    cell: str
    service_version: int
    hypervisor: str
    hypervisor_version: int
    cpu: Cpu


class Server(NamedTuple):
    state: str
    task: str | None
    # Names of rows in `obstacles.TABLE`.
    features: tuple[str, ...]
    cpu_model: str | None
    cpu_flags: tuple[str, ...]
    # If its request leaves a choice of page sizes, those that it may have now.
    page_sizes: tuple[int, ...]
    # Where it runs before the plan.
    home: Machine
    tied_to_host: bool = False
    # It has NUMA cells, and its host reports the cells that they are in.
    is_in_cells: bool = False


def machines(fleet: Fleet) -> Categories[HostState, Machine]:
    return fleet.categories(_read_machine, _read_machine)


def machine_of(fleet: Fleet, node: HostState) -> Machine:
    """Hosts that are alike share one."""
    kinds = machines(fleet)
    return kinds.values[int(kinds.codes[node.row])]


def _read_machine(node: HostState) -> Machine:
    return Machine(
        node.cell_uuid or "",
        node.report.facts.nova_service_version or 0,
        (node.hypervisor_type or "").lower(),
        node.hypervisor_version or 0,
        cpu_of(node.cpu_info),
    )


def describe(fleet: Fleet, node: HostState, request: Request) -> Server:
    """The request is that of one instance on the node."""
    instance = node.listed.get(request.instance_uuids[0], Instance())
    given, in_text = instance.mobility, _STATE_AS_TEXT.fullmatch(str(instance.movable))
    return Server(
        in_text[1] if in_text else given.state,
        given.task,
        tuple(sorted({*given.features, *_features(request, node)})),
        given.cpu_model,
        given.cpu_flags,
        current_page_sizes(instance, request, node.report.hardware),
        machine_of(fleet, node),
        given.tied_to_host,
        bool(request.hardware and request.hardware.topology and node.report.hardware.cells),
    )


def _features(request: Request, node: HostState) -> Iterator[str]:
    specs = request.flavor.extra_specs
    if setting("hw:tpm_version", request.flavor, request.image):
        security = specs.get("hw:tpm_secret_security")
        yield f"vtpm_{security}" if security in ("host", "deployment") else "vtpm"
    if bool_from_string(setting("hw:mem_encryption", request.flavor, request.image)):
        yield "encrypted_memory"
    if specs.get("hw:pmem"):
        yield "persistent_memory"
    if specs.get("accel:device_profile"):
        yield "accelerator"
    for devices in request.hardware.pci if request.hardware else ():
        kinds = [dict(each) for each in devices.specs]
        # Only a port asks for a network. Nova unplugs its device for the move.
        if not any("physical_network" in each for each in kinds):
            is_migratable = all(bool_from_string(each.get("live_migratable")) for each in kinds)
            yield "migratable_pci_device" if is_migratable else "pci_device"
    if any(_is_mediated(resource, node) for resource in request.demand.resources):
        yield "mdev"
    if (node.hypervisor_type or "").lower() in _WITHOUT_EVACUATION:
        yield "other_driver"


def _is_mediated(resource: str, node: HostState) -> bool:
    """An operator may give mediated devices any custom class, and Nova does not record which.

    It does give each card a provider under the host's, where a class that is only counted, such
    as a licence, is on the host's own. If a host does not give its providers, the name must do.
    """
    if not resource.startswith("CUSTOM_"):
        return resource == "VGPU"
    if (providers := node.report.facts.placement_providers) is None:
        return "GPU" in resource or "MDEV" in resource
    below = (provider for provider in providers if provider.ancestors)
    return any(supply.resource == resource for each in below for supply in each.supplies)
