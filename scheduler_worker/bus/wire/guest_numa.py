"""Reads the guest NUMA topology that a caller worked out and sent as `numa_topology`."""

from typing import Annotated, Any

import msgspec

from scheduler_worker.bus.wire.objects import fields
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.hardware import (
    MAX_CELLS,
    CpuPolicy,
    EmulatorPolicy,
    GuestCell,
    GuestTopology,
    PageSize,
    ThreadPolicy,
)
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.value import LARGEST_FIGURE, Count, Value

# In Nova, a negative page size stands for a choice that is made once the host is known.
_PAGE_SIZE_CODES: dict[int, PageSize] = {-1: "small", -2: "large", -3: "any"}


class _Cell(Value, frozen=True):
    memory: Count
    cpuset: frozenset[Count] = frozenset()
    pcpuset: frozenset[Count] = frozenset()
    pagesize: Annotated[int, msgspec.Meta(ge=-3, le=LARGEST_FIGURE)] | None = None
    cpu_policy: CpuPolicy | None = None
    cpu_thread_policy: ThreadPolicy | None = None


class _Topology(Value, frozen=True):
    cells: Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_CELLS)] = []
    emulator_threads_policy: EmulatorPolicy | None = None


def unpack(value: Any, name: str) -> Any:
    """Returns a field's content, whether it came as a versioned object, a dict or JSON text."""
    if value and isinstance(value, str):
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidRequest(f"{name}: {error}") from None
    return fields(value) if isinstance(value, dict) else value


def read_topology(value: Any) -> GuestTopology | None:
    given = unpack(value, "numa_topology")
    if not given:
        return None
    topology = parse(given, _Topology, "numa_topology")
    isolates_emulator = topology.emulator_threads_policy == "isolate"
    cells = tuple(
        _guest_cell(parse(fields(cell), _Cell, "numa_topology.cells"), isolates_emulator and not i)
        for i, cell in enumerate(topology.cells)
    )
    return GuestTopology(cells) if cells else None


def _guest_cell(cell: _Cell, hosts_emulator: bool) -> GuestCell:
    policy = cell.cpu_policy or "shared"
    # Nova releases that predate mixed guests list pinned vCPUs in `cpuset`, not in `pcpuset`.
    vcpus = len(cell.cpuset | cell.pcpuset)
    dedicated = {"shared": 0, "mixed": len(cell.pcpuset), "dedicated": vcpus}[policy]
    return GuestCell(
        memory=cell.memory,
        shared_cpus=vcpus - dedicated,
        dedicated_cpus=dedicated,
        emulator_cpus=int(hosts_emulator and policy != "shared"),
        page_size=_PAGE_SIZE_CODES.get(cell.pagesize, cell.pagesize) if cell.pagesize else None,
        cpu_policy=policy,
        thread_policy=cell.cpu_thread_policy or "prefer",
    )
