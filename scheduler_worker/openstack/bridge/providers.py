"""A copy of what Placement holds for each compute node, kept fresh by provider generations."""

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
from scheduler_worker.openstack.placement.api import Placement, allocations_of

# A node that lacks one of these has none, whatever its flat figures say.
_BASIC_CLASSES = (orc.VCPU, orc.MEMORY_MB, orc.DISK_GB)
_INVENTORY_FIELDS = ("total", "reserved", "allocation_ratio", "max_unit")
_UNITS = ("min_unit", "max_unit", "step_size")

Inventories = dict[str, dict[str, Any]]


class Provider(Value, frozen=True):
    generation: int | None = None
    inventories: Inventories = {}
    traits: frozenset[str] = frozenset()
    # Amounts by resource class, by consumer UUID.
    allocations: dict[str, dict[str, int]] = {}
    aggregates: frozenset[str] = frozenset()

    def stocks(self) -> Inventories:
        return {
            # Placement takes ratios up to 1e38, for which a worker would drop the report.
            name: {field: min(inventory[field], LARGEST_FIGURE) for field in _INVENTORY_FIELDS}
            | {"used": sum(held.get(name, 0) for held in self.allocations.values())}
            for name, inventory in self.inventories.items()
        }

    def supplies(self, spread: Set[str]) -> Iterator[model.Supply]:
        """Only for the `spread` classes does it say more than the node's inventories do."""
        for name, stock in sorted(self.stocks().items()):
            if name in spread:
                free = max(_pooled(stock)["total"] - stock["used"], 0)
                yield model.Supply(name, free, *(self.inventories[name][unit] for unit in _UNITS))
            else:
                yield model.Supply(name)


class Tree(Value, frozen=True):
    """A node's own provider and those below it."""

    root_uuid: str
    providers: dict[str, Provider]
    read_at: float

    @property
    def aggregates(self) -> frozenset[str]:
        return self.providers[self.root_uuid].aggregates

    def doubted(self) -> "Tree":
        """A copy whose next reading does not trust the root's generation, and reads all of it."""
        root = replace(self.providers[self.root_uuid], generation=None)
        return replace(self, providers=self.providers | {self.root_uuid: root})

    @property
    def consumers(self) -> set[str]:
        return {uuid for provider in self.providers.values() for uuid in provider.allocations}


class Providers:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        # The generation of every provider, by the UUID of its root.
        self._listing: dict[str, dict[str, int]] = {}
        self._parent_of: dict[str, str | None] = {}
        # The sharing providers that each root can draw on.
        self._shared: dict[str, list[Provider]] = {}
        self.scanned_at = 0.0

    def scan(self) -> set[str]:
        """The roots of the trees that have changed since the last scan. One call, if none has."""
        started = time.time()
        listing: dict[str, dict[str, int]] = defaultdict(dict)
        found = self._placement.providers()
        parent_of = {provider["uuid"]: provider["parent_provider_uuid"] for provider in found}
        for provider in found:
            listing[provider["root_provider_uuid"]][provider["uuid"]] = provider["generation"]
        changed = _differences(self._listing, listing)
        if parent_of != self._parent_of:  # a provider keeps its generation under a new parent
            moved = _differences(self._parent_of, parent_of)
            changed.update(each["root_provider_uuid"] for each in found if each["uuid"] in moved)
        if changed:
            changed |= self.scan_shared()
            self._listing, self._parent_of = dict(listing), parent_of
        self.scanned_at = started
        return changed

    def scan_shared(self) -> set[str]:
        """The roots for which the sharing providers have changed since they were last read."""
        before, self._shared = self._shared, self._read_shared()
        return _differences(before, self._shared)

    def members_of(self, aggregate_uuid: str) -> set[str]:
        return {each["uuid"] for each in self._placement.providers(member_of=aggregate_uuid)}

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

    def describe(self, tree: Tree) -> dict[str, Any]:
        """Placement's part of a report.

        What other providers offer is added up, which is enough to rule a node out. The marks tell
        the worker when it must look at them one by one.
        """
        root, *children = tree.providers.values()
        sharers = self._shared.get(tree.root_uuid, [])
        inventories, traits = root.stocks(), set(root.traits)
        traits.update(marks.SHARED + name for each in sharers for name in each.inventories)
        for provider in (*children, *sharers):
            for name, stock in provider.stocks().items():
                inventories[name] = _pooled(stock, inventories.get(name))
                traits.add(marks.indirect(name))
        fields = {
            "inventories": {name: {"total": 0} for name in _BASIC_CLASSES} | inventories,
            "traits": sorted(traits),
            "consumers": sorted(tree.consumers),
            "placement_aggregates": sorted(root.aggregates),
        }
        if children or sharers:
            fields["placement_providers"] = plain(list(self._one_by_one(tree, sharers)))
        return fields

    def _one_by_one(self, tree: Tree, sharers: list[Provider]) -> Iterator[model.Provider]:
        positions = {uuid: at for at, uuid in enumerate(tree.providers)}
        (_, root), *children = tree.providers.items()
        others = children + [("", each) for each in sharers]
        spread = {name for _, provider in others for name in provider.inventories}
        yield model.Provider(tuple(root.supplies(spread)))
        for uuid, provider in others:
            ancestors = set()
            while (uuid := self._parent_of.get(uuid) or "") in positions:
                ancestors.add(positions[uuid])
            supplies = tuple(provider.supplies(spread))
            yield model.Provider(supplies, provider.traits, frozenset(ancestors))

    def _refresh(self, uuid: str, known: Provider, is_root: bool) -> Provider:
        found = self._placement.provider(uuid, "allocations")
        if found is None:
            return Provider()
        allocations = allocations_of(found)
        generation = found["resource_provider_generation"]
        # A new consumer accounts for one step of the generation, and then nothing else changed.
        steps = int(not allocations.keys() <= known.allocations.keys())
        if known.generation in (generation, generation - steps):
            return replace(known, generation=generation, allocations=allocations)
        aggregates = self._aspect(uuid, "aggregates") if is_root else ()
        return replace(
            self._offer(uuid),
            generation=generation,
            allocations=allocations,
            aggregates=frozenset(aggregates),
        )

    def _offer(self, uuid: str) -> Provider:
        traits = frozenset(self._aspect(uuid, "traits"))
        return Provider(inventories=self._aspect(uuid, "inventories"), traits=traits)

    def _read_shared(self) -> dict[str, list[Provider]]:
        """Usage is left out, or each claim on a shared disk would change every node's report."""
        shared = defaultdict(list)
        for sharer in self._placement.providers(required=os_traits.MISC_SHARES_VIA_AGGREGATE):
            if aggregates := self._placement.aggregates_of(sharer["uuid"]):
                offer = self._offer(sharer["uuid"])
                members = self._placement.providers(member_of="in:" + ",".join(aggregates))
                for root_uuid in {member["root_provider_uuid"] for member in members} - {
                    sharer["root_provider_uuid"]
                }:
                    shared[root_uuid].append(offer)
        return dict(shared)

    def _aspect(self, uuid: str, name: str) -> Any:
        found = self._placement.provider(uuid, name)
        return found[name] if found else {}


def _differences(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    return {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}


def _pooled(*stocks: dict[str, Any] | None) -> dict[str, Any]:
    given = [stock for stock in stocks if stock]
    total = sum(int((s["total"] - s["reserved"]) * s["allocation_ratio"]) for s in given)
    return {
        "total": min(total, LARGEST_FIGURE),
        "used": sum(stock["used"] for stock in given),
        "reserved": 0,
        "allocation_ratio": 1.0,
    }
