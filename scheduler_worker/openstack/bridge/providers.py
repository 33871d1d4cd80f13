"""Reads each compute node's resource providers from Placement, and describes them for a report.

Provider generations tell what need not be read again. `provider_cache` decides when to read.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Set
from typing import Any

import os_resource_classes as orc
import os_traits
from msgspec.structs import replace

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.engine.prefilters import marks
from scheduler_worker.model import providers as model
from scheduler_worker.model.value import LARGEST_FIGURE, Value
from scheduler_worker.openstack.bridge.pools import PoolReadings
from scheduler_worker.openstack.placement.api import Placement, allocations_of

# A node without an inventory of one of these has none of it, whatever its row in the cell says.
_BASIC_CLASSES = (orc.VCPU, orc.MEMORY_MB, orc.DISK_GB)
_INVENTORY_FIELDS = ("total", "reserved", "allocation_ratio", "max_unit")
_UNITS = ("min_unit", "max_unit", "step_size")

Inventories = dict[str, dict[str, Any]]


class Provider(Value, frozen=True):
    generation: int | None = None
    inventories: Inventories = {}
    traits: frozenset[str] = frozenset()
    # This maps each consumer's UUID to its amounts by resource class.
    allocations: dict[str, dict[str, int]] = {}
    aggregates: frozenset[str] = frozenset()
    # A summary has these totals by resource class, in place of the allocations.
    usage: dict[str, int] | None = None

    def used(self, resource_class: str) -> int:
        amounts = self.allocations.values() if self.usage is None else [self.usage]
        return sum(held.get(resource_class, 0) for held in amounts)

    def capacities(self) -> dict[str, int]:
        return {name: _capacity(inventory) for name, inventory in self.inventories.items()}

    def inventories_with_usage(self) -> Inventories:
        return {
            # Placement takes ratios up to 1e38, for which a worker would drop the report.
            name: {field: min(inventory[field], LARGEST_FIGURE) for field in _INVENTORY_FIELDS}
            | {"used": self.used(name)}
            for name, inventory in self.inventories.items()
        }

    def supplies(self, nested_classes: Set[str]) -> Iterator[model.Supply]:
        """Yields what this provider offers of each resource class.

        Amounts are given only for `nested_classes`, those that a child or sharing provider has. For
        the others, the node's inventories already say everything.
        """
        for name, inventory in sorted(self.inventories_with_usage().items()):
            if name in nested_classes:
                free = max(_pooled(inventory)["total"] - inventory["used"], 0)
                yield model.Supply(name, free, *(self.inventories[name][unit] for unit in _UNITS))
            else:
                yield model.Supply(name)


class ProviderTree(Value, frozen=True):
    """A node's root provider and all its descendants, by UUID, with the root first."""

    root_uuid: str
    providers: dict[str, Provider]
    read_at: float

    @property
    def aggregates(self) -> frozenset[str]:
        return self.providers[self.root_uuid].aggregates

    @property
    def is_summary(self) -> bool:
        return self.providers[self.root_uuid].usage is not None

    def invalidated(self) -> "ProviderTree":
        """Returns a copy without the root's generation, so that all of the root is read again."""
        root = replace(self.providers[self.root_uuid], generation=None)
        return replace(self, providers=self.providers | {self.root_uuid: root})

    @property
    def consumers(self) -> set[str]:
        return {uuid for provider in self.providers.values() for uuid in provider.allocations}


class Providers:
    """Reads provider trees, and remembers Placement's last listing to tell which have changed."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        # This maps each root's UUID to the generations of the providers in its tree.
        self._listing: dict[str, dict[str, int]] = {}
        self._parent_of: dict[str, str | None] = {}
        # This maps each root's UUID to the sharing providers that it can use, by their UUIDs.
        self._shared: dict[str, dict[str, Provider]] = {}
        self.pools = PoolReadings(placement)
        self.scanned_at = 0.0

    def scan(self) -> set[str]:
        """Lists all providers, and returns the roots of the trees that changed since last time.

        If nothing has changed, this takes one call to Placement.
        """
        started = time.time()
        listing: dict[str, dict[str, int]] = defaultdict(dict)
        found = self._placement.providers()
        parent_of = {provider["uuid"]: provider["parent_provider_uuid"] for provider in found}
        for provider in found:
            listing[provider["root_provider_uuid"]][provider["uuid"]] = provider["generation"]
        changed = _differences(self._listing, listing)
        if parent_of != self._parent_of:  # A new parent does not raise the generation.
            moved = _differences(self._parent_of, parent_of)
            changed.update(each["root_provider_uuid"] for each in found if each["uuid"] in moved)
        # Deleting an allocation changes no generation, so the pools are read in any case.
        self.pools.read()
        if changed:
            changed |= self.scan_shared()
            self._listing, self._parent_of = dict(listing), parent_of
        self.scanned_at = started
        return changed

    def scan_shared(self) -> set[str]:
        """Reads the sharing providers again, and returns the roots for which they have changed."""
        shared = self._read_shared()
        self.pools.follow(
            {root: {x: pools[x].capacities() for x in pools} for root, pools in shared.items()}
        )
        before, self._shared = self._shared, shared
        return _differences(before, shared)

    def members_of(self, aggregate_uuid: str) -> set[str]:
        return {each["uuid"] for each in self._placement.providers(member_of=aggregate_uuid)}

    def read(self, root_uuid: str, old: ProviderTree | None) -> ProviderTree:
        """Reads a tree, reusing what is unchanged in `old`.

        Several threads may call this at once.
        """
        started = time.time()
        providers = {}
        for uuid, generation in {root_uuid: None, **self._listing.get(root_uuid, {})}.items():
            known = old.providers.get(uuid, Provider()) if old else Provider()
            # Deleting an allocation does not change the provider's generation.
            if uuid == root_uuid or known.generation != generation or known.allocations:
                known = self._refresh(uuid, known, is_root=uuid == root_uuid)
            providers[uuid] = known
        return ProviderTree(root_uuid, providers, started)

    def describe(self, tree: ProviderTree) -> dict[str, Any]:
        """Returns Placement's part of a node's report.

        The inventories of child and sharing providers are added to the root's, which is enough to
        rule a node out. Traits from `marks` tell the worker when it must check each provider.
        """
        root, *children = tree.providers.values()
        sharing = list(self._shared.get(tree.root_uuid, {}).values())
        inventories, traits = root.inventories_with_usage(), set(root.traits)
        traits.update(marks.shared(name) for each in sharing for name in each.inventories)
        for provider in (*children, *sharing):
            for name, inventory in provider.inventories_with_usage().items():
                inventories[name] = _pooled(inventory, inventories.get(name))
                traits.add(marks.indirect(name))
        fields: dict[str, Any] = {
            "inventories": {name: {"total": 0} for name in _BASIC_CLASSES} | inventories,
            "traits": sorted(traits),
            "placement_aggregates": sorted(root.aggregates),
            **({"is_summary": True} if tree.is_summary else {"consumers": sorted(tree.consumers)}),
        }
        if children or sharing:
            fields["placement_providers"] = plain(list(self._provider_list(tree, sharing)))
        return fields

    def _provider_list(
        self, tree: ProviderTree, sharing: list[Provider]
    ) -> Iterator[model.Provider]:
        positions = {uuid: at for at, uuid in enumerate(tree.providers)}
        (_, root), *children = tree.providers.items()
        others = children + [("", each) for each in sharing]
        nested_classes = {name for _, provider in others for name in provider.inventories}
        yield model.Provider(tuple(root.supplies(nested_classes)))
        for uuid, provider in others:
            ancestors = set()
            while (uuid := self._parent_of.get(uuid) or "") in positions:
                ancestors.add(positions[uuid])
            supplies = tuple(provider.supplies(nested_classes))
            yield model.Provider(supplies, provider.traits, frozenset(ancestors))

    def _refresh(self, uuid: str, known: Provider, is_root: bool) -> Provider:
        found = self._placement.provider(uuid, "allocations")
        if found is None:
            return Provider()
        allocations = allocations_of(found)
        generation = found["resource_provider_generation"]
        # A new consumer raises the generation by one. If that explains the whole difference, only
        # the allocations have changed.
        steps = int(not allocations.keys() <= known.allocations.keys())
        if known.generation in (generation, generation - steps):
            return replace(known, generation=generation, allocations=allocations)
        aggregates = self._get(uuid, "aggregates") if is_root else ()
        return replace(
            self._read_inventories_and_traits(uuid),
            generation=generation,
            allocations=allocations,
            aggregates=frozenset(aggregates),
        )

    def _read_inventories_and_traits(self, uuid: str) -> Provider:
        traits = frozenset(self._get(uuid, "traits"))
        return Provider(inventories=self._get(uuid, "inventories"), traits=traits)

    def _read_shared(self) -> dict[str, dict[str, Provider]]:
        """Returns the sharing providers of each root.

        Their usage is left to `pools`, or each claim on a shared disk would change every node.
        """
        shared = defaultdict[str, dict[str, Provider]](dict)
        for sharer in self._placement.providers(required=os_traits.MISC_SHARES_VIA_AGGREGATE):
            if aggregates := self._placement.aggregates_of(sharer["uuid"]):
                offer = self._read_inventories_and_traits(sharer["uuid"])
                members = self._placement.providers(member_of="in:" + ",".join(aggregates))
                for root_uuid in {member["root_provider_uuid"] for member in members} - {
                    sharer["root_provider_uuid"]
                }:
                    shared[root_uuid][sharer["uuid"]] = offer
        return dict(shared)

    def _get(self, uuid: str, name: str) -> Any:
        found = self._placement.provider(uuid, name)
        return found[name] if found else {}


def _differences(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    return {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}


def _capacity(inventory: dict[str, Any]) -> int:
    return int((inventory["total"] - inventory["reserved"]) * inventory["allocation_ratio"])


def _pooled(*inventories: dict[str, Any] | None) -> dict[str, Any]:
    """Adds inventories up into one, with their reserves and allocation ratios already applied."""
    given = [inventory for inventory in inventories if inventory]
    total = sum(map(_capacity, given))
    return {
        "total": min(total, LARGEST_FIGURE),
        "used": sum(inventory["used"] for inventory in given),
        "reserved": 0,
        "allocation_ratio": 1.0,
    }
