"""Chooses the PCI devices of a host that a guest gets."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache

from msgspec.structs import replace

from scheduler_worker.model.hardware import HostHardware, PciPool, PciProperties, PciRequest

# As in Nova, these kinds of device go only to a request that names the kind.
ON_REQUEST_ONLY = (("dev_type", "type-pf"), ("dev_type", "vdpa"), ("remote_managed", "true"))


@lru_cache(maxsize=16384)
def matches(properties: PciProperties, specs: tuple[PciProperties, ...]) -> bool:
    """Return whether a device has all the properties of at least one of the specs."""
    device = dict(properties)
    return any(all(device.get(name) == value for name, value in spec) for spec in specs)


@lru_cache(maxsize=16384)
def serves(properties: PciProperties, specs: tuple[PciProperties, ...]) -> bool:
    """Return whether the device matches the specs, and they name its kind if they must."""
    unasked = (kind for kind in ON_REQUEST_ONLY if not any(kind in spec for spec in specs))
    return matches(properties, specs) and not any(kind in properties for kind in unasked)


def take_devices(
    host: HostHardware, requests: Sequence[PciRequest], cell_ids: Collection[int] = ()
) -> tuple[PciPool, ...] | None:
    """Return the pools that are left after serving the requests, or None if devices run short.

    `cell_ids` are the host cells that the guest is in. With none, NUMA policies do not apply.
    """
    pools = list(host.pools)
    for request in requests:
        missing = request.count
        for index in _pools_in_reach(host, pools, request, cell_ids):
            pool = pools[index]
            if missing and pool.count and serves(pool.properties, request.specs):
                taken = min(missing, pool.count)
                pools[index] = replace(pool, count=pool.count - taken)
                missing -= taken
        if missing:
            return None
    return tuple(pools)


def devices_by_cell(pools: Sequence[PciPool]) -> Counter[int | None]:
    """Count the free devices by NUMA cell. Devices that are in no cell count under None."""
    devices: Counter[int | None] = Counter()
    for pool in pools:
        devices[pool.numa_node] += pool.count
    return devices


def relevant_pools(
    pools: Sequence[PciPool], requests: Sequence[PciRequest], guests: int
) -> tuple[PciPool, ...]:
    """Return the pools without the devices that this many guests could never use.

    Hosts that differ only in such devices then compare equal, and can share one answer.
    """
    wanted = guests * sum(request.count for request in requests)
    specs = tuple(spec for request in requests for spec in request.specs)
    return tuple(
        replace(pool, count=wanted) if pool.count > wanted else pool
        for pool in pools
        if pool.count and matches(pool.properties, specs)
    )


def on_same_sockets(host: HostHardware, cell_ids: Collection[int]) -> set[int]:
    """Return the cells on the sockets of the given cells, or none if any socket is unknown."""
    if any(cell.socket is None for cell in host.cells):
        return set()
    sockets = {cell.socket for cell in host.cells if cell.id in cell_ids}
    return {cell.id for cell in host.cells if cell.socket in sockets}


def _pools_in_reach(
    host: HostHardware, pools: list[PciPool], request: PciRequest, cell_ids: Collection[int]
) -> list[int]:
    """Return the indexes of the matching pools that the request may take from.

    If the guest's own cells have enough devices, only their pools are used. Otherwise the request's
    NUMA policy says how much further to look.
    """
    matching = [i for i, pool in enumerate(pools) if matches(pool.properties, request.specs)]
    if not cell_ids:
        return matching

    def within(nodes: Collection[int | None]) -> list[int]:
        return [index for index in matching if pools[index].numa_node in nodes]

    def suffice(indexes: list[int]) -> bool:
        return sum(pools[index].count for index in indexes) >= request.count

    local = within(cell_ids)
    if request.numa_policy == "required" or suffice(local):
        return local
    if request.numa_policy == "socket":
        return within(on_same_sockets(host, cell_ids))
    not_remote = within({*cell_ids, None})
    if request.numa_policy == "legacy" or suffice(not_remote):
        return not_remote
    return not_remote + [index for index in matching if index not in not_remote]
