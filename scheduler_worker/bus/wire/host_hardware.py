"""Reads the `numa_cells` and `pci_device_pools` of a host report.

A large fleet has few hardware models, so equal parts are interned: hosts share one copy of them.
"""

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

# Only Placement matches on these tags. They are dropped,
# so that hosts of one model have equal pools.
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
# The key is a digest of the reported JSON. An entry lasts while any host has that hardware.
_hardware_by_digest: WeakValueDictionary[bytes, HostHardware] = WeakValueDictionary()


def parse_host_hardware(numa_cells: Any, pci_device_pools: Any) -> HostHardware:
    """Returns the same object for equal input. Raises ValueError if the input is malformed."""
    if numa_cells is None and pci_device_pools is None:
        return _NO_HARDWARE
    text = msgspec.json.encode({"numa_cells": numa_cells, "pci_device_pools": pci_device_pools})
    digest = blake2b(text, digest_size=16).digest()
    hardware = _hardware_by_digest.get(digest)
    if hardware is None:
        hardware = _hardware_by_digest[digest] = _build(_decode(text))
    return hardware


def pci_properties(given: Mapping[str, PciValue]) -> PciProperties:
    """Puts a device's tags, or a request's spec, into the form in which the two are compared."""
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
    return HostHardware(cells, _interned(tuple(map(_pool, pools))))


def _checked_cell(cell: NumaCell) -> NumaCell:
    sizes = {pages.size_kb for pages in cell.mempages if pages.size_kb.bit_count() == 1}
    if len(sizes) < len(cell.mempages):
        raise ValueError(f"numa_cells: page sizes of cell {cell.id} must be distinct powers of two")
    networks = cell.network_metadata
    return replace(
        cell,
        cpuset=_interned(cell.cpuset),
        pcpuset=_interned(cell.pcpuset),
        siblings=_checked_siblings(cell.siblings),
        memory=_interned(cell.memory),
        mempages=_interned(tuple(map(_interned, cell.mempages))),
        network_metadata=None if networks == Networks() else _interned(networks),
    )


@lru_cache(maxsize=4096)
def _checked_siblings(siblings: tuple[frozenset[int], ...]) -> tuple[frozenset[int], ...]:
    cores = tuple(dict.fromkeys(filter(None, siblings)))
    if sum(map(len, cores)) > len(frozenset().union(*cores)):
        raise ValueError("numa_cells: siblings puts a CPU in two cores")
    return cores


def _pool(pool: _Pool) -> PciPool:
    given = {"vendor_id": pool.vendor_id, "product_id": pool.product_id, **(pool.tags or {})}
    return PciPool(pool.count, pool.numa_node, _interned_properties(tuple(given.items())))


@lru_cache(maxsize=4096)
def _interned_properties(items: tuple[tuple[str, PciValue], ...]) -> PciProperties:
    return _interned(pci_properties(dict(items)))


def _interned(value: T) -> T:
    """Returns an equal value that was seen lately if there is one, like `sys.intern`."""
    first: T = _first_seen(value)
    return first


@lru_cache(maxsize=16384)
def _first_seen(value: Any) -> Any:
    return value
