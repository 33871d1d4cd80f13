"""Gathers the facts that Nova checks before a move, from a request and its host's report."""

import functools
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

# Nova's drivers for these hypervisor types cannot evacuate. The names are in lower case.
_WITHOUT_EVACUATION = frozenset({"ironic", "vmware vcenter server", "hyperv", "phyp", "zvm"})


class Machine(NamedTuple):
    """The facts about a host that matter to a move. Zero or empty means that one is not known."""

    cell: str
    service_version: int
    hypervisor: str
    hypervisor_version: int
    cpu: Cpu


class Server(NamedTuple):
    """The facts about an instance that matter to a move."""

    state: str
    task: str | None
    # These are keys of `obstacles.TABLE`.
    features: tuple[str, ...]
    cpu_model: str | None
    cpu_flags: tuple[str, ...]
    # If the request leaves a choice of page sizes, the server may be using any of these now.
    page_sizes: tuple[int, ...]
    # The server runs here before the plan's first move.
    home: Machine
    tied_to_host: bool = False
    # This is true if the server has a NUMA topology and its host reports NUMA cells.
    has_numa_cells: bool = False


@functools.lru_cache(maxsize=1024)
def rebuilt(server: Server) -> Server:
    """Returns the server without the facts that tie only a running one to its kind of host."""
    cpu = Cpu(server.home.cpu.arch, vendor="", model="", flags=frozenset())
    home = server.home._replace(cell="", service_version=0, hypervisor_version=0, cpu=cpu)
    return server._replace(cpu_model=None, cpu_flags=(), page_sizes=(), home=home)


def machines(fleet: Fleet) -> Categories[HostState, Machine]:
    return fleet.categories(read_machine, read_machine)


def machine_of(fleet: Fleet, node: HostState) -> Machine:
    """Returns the node's `Machine`, which all nodes with the same facts share."""
    kinds = machines(fleet)
    return kinds.values[int(kinds.codes[node.row])]


def read_machine(node: HostState) -> Machine:
    return Machine(
        node.cell_uuid or "",
        node.report.facts.nova_service_version or 0,
        (node.hypervisor_type or "").lower(),
        node.hypervisor_version or 0,
        cpu_of(node.cpu_info),
    )


def describe(fleet: Fleet, node: HostState, request: Request) -> Server:
    """Returns the facts about the request's one instance, which must be on the node."""
    instance = node.listed.get(request.instance_uuids[0], Instance())
    given = instance.mobility
    return Server(
        given.state,
        given.task,
        features_of(instance, request, node),
        given.cpu_model,
        given.cpu_flags,
        current_page_sizes(instance, request, node.report.hardware),
        machine_of(fleet, node),
        given.tied_to_host,
        bool(request.hardware and request.hardware.topology and node.report.hardware.cells),
    )


def features_of(instance: Instance, request: Request, node: HostState) -> tuple[str, ...]:
    return tuple(sorted({*instance.mobility.features, *_implied_features(request, node)}))


def _implied_features(request: Request, node: HostState) -> Iterator[str]:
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
        # A device with a physical network is a port's, which Nova unplugs for the move.
        if not any("physical_network" in each for each in kinds):
            is_migratable = all(bool_from_string(each.get("live_migratable")) for each in kinds)
            yield "migratable_pci_device" if is_migratable else "pci_device"
    if any(_is_mediated(resource, node) for resource in request.demand.resources):
        yield "mdev"
    if (node.hypervisor_type or "").lower() in _WITHOUT_EVACUATION:
        yield "other_driver"


def _is_mediated(resource: str, node: HostState) -> bool:
    """Tells whether a resource class stands for mediated devices, such as vGPUs.

    An operator may give those any custom class, and Nova does not record which. But each card has
    a child provider in Placement, whereas a class that is only counted, such as a licence, is on
    the host's own provider. If the host does not report its providers, the class's name decides.
    """
    if not resource.startswith("CUSTOM_"):
        return resource == "VGPU"
    if (providers := node.report.facts.placement_providers) is None:
        return "GPU" in resource or "MDEV" in resource
    below = (provider for provider in providers if provider.ancestors)
    return any(supply.resource == resource for each in below for supply in each.supplies)
