"""A copy of what Placement holds for each compute node, kept fresh by provider generations."""

import time
from collections import defaultdict
from typing import Any

import os_resource_classes as orc
import os_traits

from scheduler_worker.model.value import Value
from scheduler_worker.openstack import marks
from scheduler_worker.openstack.placement import Placement, allocations_of

# A node that lacks one of these has none, whatever its flat figures say.
_BASIC_CLASSES = (orc.VCPU, orc.MEMORY_MB, orc.DISK_GB)
_INVENTORY_FIELDS = ("total", "reserved", "allocation_ratio", "max_unit")

Inventories = dict[str, dict[str, Any]]


class Provider(Value, frozen=True):
    generation: int | None = None
    inventories: Inventories = {}
    traits: frozenset[str] = frozenset()
    # Amounts by resource class, by consumer UUID.
    allocations: dict[str, dict[str, int]] = {}

    def stocks(self) -> Inventories:
        return {
            name: {field: inventory[field] for field in _INVENTORY_FIELDS}
            | {"used": sum(held.get(name, 0) for held in self.allocations.values())}
            for name, inventory in self.inventories.items()
        }


class Tree(Value, frozen=True):
    """A node's own provider and those below it."""

    root_uuid: str
    providers: dict[str, Provider]
    read_at: float

    @property
    def consumers(self) -> set[str]:
        return {uuid for provider in self.providers.values() for uuid in provider.allocations}


class Providers:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        # The generation of every provider, by the UUID of its root.
        self._listing: dict[str, dict[str, int]] = {}
        # The inventories that sharing providers offer to each root.
        self._shared: dict[str, list[Inventories]] = {}
        self.scanned_at = 0.0

    def scan(self) -> set[str]:
        """The roots of the trees that have changed since the last scan. One call, if none has."""
        started = time.time()
        listing: dict[str, dict[str, int]] = defaultdict(dict)
        for provider in self._placement.providers():
            listing[provider["root_provider_uuid"]][provider["uuid"]] = provider["generation"]
        changed = _differences(self._listing, listing)
        if changed:
            shared = self._read_shared()
            changed |= _differences(self._shared, shared)
            self._listing, self._shared = dict(listing), shared
        self.scanned_at = started
        return changed

    def read(self, root_uuid: str, old: Tree | None) -> Tree:
        """Safe to call from several threads at once."""
        started = time.time()
        providers = {}
        for uuid, generation in {root_uuid: None, **self._listing.get(root_uuid, {})}.items():
            known = old.providers.get(uuid, Provider()) if old else Provider()
            # Deleting an allocation does not change the provider's generation.
            if uuid == root_uuid or known.generation != generation or known.allocations:
                known = self._refresh(uuid, known, is_root=uuid == root_uuid)
            providers[uuid] = known
        return Tree(root_uuid, providers, started)

    def describe(self, tree: Tree) -> tuple[Inventories, set[str]]:
        """A report's inventories and traits.

        What other providers offer is added up, which is enough to rule a node out. Whether it
        really fits is for Placement to say, and the marks tell the worker when to ask.
        """
        root = tree.providers[tree.root_uuid]
        inventories, traits = root.stocks(), set(root.traits)
        children = [each.stocks() for each in tree.providers.values() if each is not root]
        for offer in (*children, *self._shared.get(tree.root_uuid, ())):
            for name, stock in offer.items():
                inventories[name] = _pooled(stock, inventories.get(name))
                traits.add(marks.indirect(name))
        return {name: {"total": 0} for name in _BASIC_CLASSES} | inventories, traits

    def _refresh(self, uuid: str, known: Provider, is_root: bool) -> Provider:
        found = self._placement.provider(uuid, "allocations")
        if found is None:
            return Provider()
        allocations = allocations_of(found)
        generation = found["resource_provider_generation"]
        if generation == known.generation:
            return Provider(generation, known.inventories, known.traits, allocations)
        traits = self._aspect(uuid, "traits") if is_root else ()
        inventories = self._aspect(uuid, "inventories")
        return Provider(generation, inventories, frozenset(traits), allocations)

    def _read_shared(self) -> dict[str, list[Inventories]]:
        """Usage is left out, or each claim on a shared disk would change every node's report."""
        shared = defaultdict(list)
        for sharer in self._placement.providers(required=os_traits.MISC_SHARES_VIA_AGGREGATE):
            if aggregates := self._placement.aggregates_of(sharer["uuid"]):
                offer = Provider(inventories=self._aspect(sharer["uuid"], "inventories")).stocks()
                members = self._placement.providers(member_of="in:" + ",".join(aggregates))
                for root_uuid in {member["root_provider_uuid"] for member in members}:
                    shared[root_uuid].append(offer)
        return dict(shared)

    def _aspect(self, uuid: str, name: str) -> Any:
        found = self._placement.provider(uuid, name)
        return found[name] if found else {}


def _differences(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    return {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}


def _pooled(*stocks: dict[str, Any] | None) -> dict[str, Any]:
    given = [stock for stock in stocks if stock]
    return {
        "total": sum(int((s["total"] - s["reserved"]) * s["allocation_ratio"]) for s in given),
        "used": sum(stock["used"] for stock in given),
        "reserved": 0,
        "allocation_ratio": 1.0,
    }
