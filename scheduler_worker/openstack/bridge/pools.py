"""Reads how full each sharing provider is, for the reports of the nodes that share it.

Every report has the latest figures of its node's pools, and a worker goes by the newest that any
node has sent. So when a pool's use changes, only one of its nodes has to report again.
"""

import time
from collections.abc import Callable, Container, Mapping

from msgspec.structs import replace

from scheduler_worker.model.report import SharedPool
from scheduler_worker.model.value import LARGEST_FIGURE
from scheduler_worker.openstack.placement.api import Placement

# By each pool's UUID, its capacity of each resource class.
Sizes = Mapping[str, Mapping[str, int]]


class PoolReadings:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._by_node: Mapping[str, Sizes] = {}
        self._sizes: Sizes = {}
        self._readings: dict[str, list[SharedPool]] = {}
        # These pools have figures that no node has been asked to report yet.
        self._changed: set[str] = set()

    def follow(self, by_node: Mapping[str, Sizes]) -> None:
        """Takes the pools of each node, by the node's UUID, and reads any that are new."""
        sizes = {uuid: size for pools in by_node.values() for uuid, size in pools.items()}
        for uuid, size in sizes.items():
            if size != self._sizes.get(uuid):
                self._read(uuid, size)
        self._by_node, self._sizes = by_node, sizes
        self._readings = {uuid: self._readings[uuid] for uuid in sizes}

    def read(self) -> None:
        """Reads the use of every pool, at one call each."""
        for uuid, size in self._sizes.items():
            self._read(uuid, size)

    def of_node(self, node_uuid: str, classes: Container[str]) -> list[SharedPool]:
        uuids = sorted(self._by_node.get(node_uuid, ()))
        return [pool for x in uuids for pool in self._readings[x] if pool.resource in classes]

    def take_messengers(self, can_report: Callable[[str], bool]) -> set[str]:
        """Returns one node of each pool whose figures have changed since the last call."""
        changed, self._changed, nodes = self._changed, set(), set()
        for uuid, pools in self._by_node.items() if changed else ():
            if not changed.isdisjoint(pools) and can_report(uuid):
                changed.difference_update(pools)
                nodes.add(uuid)
        return nodes

    def _read(self, uuid: str, sizes: Mapping[str, int]) -> None:
        now = time.time()
        used = (self._placement.provider(uuid, "usages") or {}).get("usages", {})
        pools = []
        for name, capacity in sorted(sizes.items()):
            size = min(capacity, LARGEST_FIGURE)
            pools.append(SharedPool(uuid, name, size, max(size - used.get(name, 0), 0), now))
        # Figures that have not changed keep their time, so that the reports stay as they were.
        known = self._readings.setdefault(uuid, [])
        if pools != [replace(each, read_at=now) for each in known]:
            self._readings[uuid] = pools
            self._changed.add(uuid)
