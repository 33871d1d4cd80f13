"""The `numa_cells` and `pci_device_pools` of a host report."""

from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2b
from typing import Annotated, Any, TypeVar
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace
from oslo_utils.strutils import bool_from_string

from scheduler_worker.model.hardware import (
    MAX_CELLS,
    HostHardware,
    Networks,
    NumaCell,
    PciPool,
    PciProperties,
)
from scheduler_worker.model.value import Count, Value

T = TypeVar("T")
PciValue = str | bool | int | None

# Placement matches on these, not the pools. Without them, hosts of one model have equal pools.
_PLACEMENT_TAGS = frozenset(["resource_class", "traits", "rp_uuid", "rp_uuids"])


class _Pool(Value, frozen=True):
    count: Count
    vendor_id: str | None = None
    product_id: str | None = None
    numa_node: int | None = None
    tags: dict[str, PciValue] | None = None


class _Reported(Value, frozen=True):
    numa_cells: Annotated[list[NumaCell], msgspec.Meta(max_length=MAX_CELLS)] | None
    pci_device_pools: list[_Pool] | None


_decode = msgspec.json.Decoder(_Reported, strict=False).decode
_NO_HARDWARE = HostHardware()
# By a digest of the input, for as long as any host has that hardware.
_in_use: WeakValueDictionary[bytes, HostHardware] = WeakValueDictionary()


def parse_host_hardware(numa_cells: Any, pci_device_pools: Any) -> HostHardware:
    """Equal input gives the very same object. Raises ValueError if it is malformed."""
    if numa_cells is None and pci_device_pools is None:
        return _NO_HARDWARE
    text = msgspec.json.encode({"numa_cells": numa_cells, "pci_device_pools": pci_device_pools})
    digest = blake2b(text, digest_size=16).digest()
    hardware = _in_use.get(digest)
    if hardware is None:
        hardware = _in_use[digest] = _build(_decode(text))
    return hardware


def pci_properties(given: Mapping[str, PciValue]) -> PciProperties:
    """A device's tags or a request's spec, in the form in which they are compared."""
    return tuple(
        (name, _comparable(name, given[name])) for name in sorted(given.keys() - _PLACEMENT_TAGS)
    )


def _comparable(name: str, value: PciValue) -> str | None:
    if value is None:
        return None
    if name in ("remote_managed", "live_migratable"):
        value = bool_from_string(value)
    return str(value).lower()


def _build(reported: _Reported) -> HostHardware:
    cells = tuple(map(_checked_cell, reported.numa_cells or ()))
    if len({cell.id for cell in cells}) < len(cells):
        raise ValueError("numa_cells: two cells have the same id")
    # Devices with few tags go first, so that special ones stay free for those who need them.
    pools = sorted(reported.pci_device_pools or (), key=lambda pool: len(pool.tags or ()))
    return HostHardware(cells, _shared(tuple(map(_pool, pools))))


def _checked_cell(cell: NumaCell) -> NumaCell:
    sizes = {pages.size_kb for pages in cell.mempages if pages.size_kb.bit_count() == 1}
    if len(sizes) < len(cell.mempages):
        raise ValueError(f"numa_cells: page sizes of cell {cell.id} must be distinct powers of two")
    networks = cell.network_metadata
    return replace(
        cell,
        cpuset=_shared(cell.cpuset),
        pcpuset=_shared(cell.pcpuset),
        siblings=_checked_siblings(cell.siblings),
        memory=_shared(cell.memory),
        mempages=_shared(tuple(map(_shared, cell.mempages))),
        network_metadata=None if networks == Networks() else _shared(networks),
    )


@lru_cache(maxsize=4096)
def _checked_siblings(siblings: tuple[frozenset[int], ...]) -> tuple[frozenset[int], ...]:
    cores = tuple(dict.fromkeys(filter(None, siblings)))
    if sum(map(len, cores)) > len(frozenset().union(*cores)):
        raise ValueError("numa_cells: siblings puts a CPU in two cores")
    return cores


def _pool(pool: _Pool) -> PciPool:
    given = {"vendor_id": pool.vendor_id, "product_id": pool.product_id, **(pool.tags or {})}
    return PciPool(pool.count, pool.numa_node, _shared_properties(tuple(given.items())))


@lru_cache(maxsize=4096)
def _shared_properties(items: tuple[tuple[str, PciValue], ...]) -> PciProperties:
    return _shared(pci_properties(dict(items)))


def _shared(value: T) -> T:
    """An equal value that was seen lately, so that hosts of one model hold a single copy."""
    first: T = _first_seen(value)
    return first


@lru_cache(maxsize=16384)
def _first_seen(value: Any) -> Any:
    return value
