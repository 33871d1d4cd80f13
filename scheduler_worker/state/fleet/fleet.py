"""All the nodes, as objects to look up and as numpy columns to compute on."""

import enum
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import os_resource_classes
from msgspec.structs import astuple, replace

from scheduler_worker.model.load import in_percent
from scheduler_worker.model.report import HostReport, Instance, Shape
from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.columns.derived import Categories
from scheduler_worker.state.columns.index import Index
from scheduler_worker.state.columns.store import Store
from scheduler_worker.state.columns.table import Column, Mask, Rows, Table
from scheduler_worker.state.columns.tally import Tally, Vocabulary
from scheduler_worker.state.fleet.aggregate_index import AggregateIndex
from scheduler_worker.state.fleet.charge import Charge
from scheduler_worker.state.fleet.load import Loads
from scheduler_worker.state.fleet.settings import CacheSettings
from scheduler_worker.state.fleet.state import ZONE_KEY, HostState, ResourceUsage

_STANDARD_CLASSES = frozenset(os_resource_classes.STANDARDS)
_KEPT_CUSTOM_CLASSES = 500


class Change(enum.IntEnum):
    """What changed about a node. A change of one kind counts as one of each later kind too."""

    FACTS = 0  # `report.facts`, unknown keys of the report, or aggregates
    HARDWARE = 1  # NUMA cells, PCI pools, or the rules for fitting them
    USAGE = 2  # anything


class Figures(NamedTuple):
    """The flat figures of every node, claims included, by their names on `HostState`."""

    total_usable_ram_mb: Column
    free_ram_mb: Column
    total_usable_disk_gb: Column
    free_disk_mb: Column
    vcpus_total: Column
    vcpus_used: Column
    free_vcpus: Column
    num_instances: Column
    num_io_ops: Column
    instances_left: Column
    failed_builds: Column
    failed_at: Column
    hypervisor_version: Column
    alive_at: Column
    condition: Column


# A node has an attribute of each name. One that is None counts as 0.
_figures_of = operator.attrgetter(*Figures._fields)
_ALIVE_AT = Figures._fields.index("alive_at")


def _lower_names(node: HostState) -> set[str]:
    return {name if name.islower() else name.lower() for name in node.key}  # not a needless copy


def _only_in(
    these: Mapping[str, Instance], those: Mapping[str, Instance]
) -> list[tuple[str, Instance]]:
    """Returns the entries of `these` that `those` lacks, or has as another object."""
    return [(uuid, each) for uuid, each in these.items() if those.get(uuid) is not each]


def _inventories(node: HostState) -> Iterable[str]:
    return node.report.inventories


class ResourceColumns(ResourceUsage[Column], frozen=True):
    """The usage of one resource class on every node. It is all zero where a node has none."""

    # The most that one more instance could take.
    largest: Column

    def take(self, rows: Rows) -> "ResourceColumns":
        return ResourceColumns(*(column[rows] for column in astuple(self)))

    def under(self, ratio: Column) -> "ResourceColumns":
        """Returns the usage under other allocation ratios. A node with no limit still has none."""
        changed = replace(self, ratio=np.where(np.isinf(self.usable), self.ratio, ratio))
        return replace(changed, largest=_largest(changed, np.minimum, np.maximum))


def _largest(usage: ResourceUsage[Any], at_most: Any = min, at_least: Any = max) -> Any:
    """Returns the most that one more instance could take, for one node or for a column."""
    return at_least(at_most(usage.free, usage.max_unit), 0)


def _smallest_number(
    default: float, number: Callable[[str], float], values: frozenset[str]
) -> float:
    try:
        numbers = [float(number(value)) for value in values]
    except (ValueError, OverflowError):
        return default
    return min(numbers, default=default) if all(map(math.isfinite, numbers)) else default


class Fleet(Store[HostState]):
    """The nodes. Node `i` is row `i` of every column.

    Rows are dense, so removing a node moves the last one into its row.
    """

    def __init__(self, settings: CacheSettings) -> None:
        super().__init__(len(Change))
        self.settings = settings
        self.nodes = self.items
        self.aggregates = AggregateIndex()
        # This rises whenever a node comes or goes, after which rows mean other nodes.
        self.row_order = 0
        # This counts the reported instances by the shape of their request.
        self.shapes: Counter[Shape] = Counter()
        # These nodes can take no instance, however small. Most fleets have none.
        self.closed: set[HostState] = set()
        # This stays false until some node reports a shared pool, which in most fleets none does.
        self.may_have_pools = False
        self._by_key: dict[NodeKey, HostState] = {}
        self._by_name: Index[str, HostState] = Index()
        self._by_listed: Index[str, HostState] = Index()
        self._by_group: Index[str, tuple[str, HostState]] = Index()
        self._by_hold_hint: Index[str, tuple[str, HostState]] = Index()
        # Newly reported instances name these holds in their hints. Whoever acts on the set also
        # empties it.
        self.new_hold_hints: set[str] = set()
        self._by_arriving: Index[str, HostState] = Index()
        self._figures = Table(len(Figures._fields))
        self._loads = Table(len(Loads._fields))
        self._resource_tables: dict[str, Table] = {}
        self._resource_columns: dict[str, ResourceColumns] = {}
        self._metadata_keys = Vocabulary(HostState.metadata_keys, Change.FACTS)

    # Look-ups

    def get(self, key: NodeKey) -> HostState | None:
        return self._by_key.get(key)

    def has(self, node: HostState) -> bool:
        """False once the node has been removed, even if one of the same name has come since."""
        return self._by_key.get(node.key) is node

    def named(self, name: str) -> tuple[HostState, ...]:
        """The nodes with this host name or node name, in any letter case."""
        return self._by_name[name.lower()]

    def nodes_of(self, host: str) -> list[HostState]:
        return [node for node in self.named(host) if node.host == host]

    def locate(self, instance_uuid: str) -> tuple[HostState, ...]:
        """The nodes that run the instance or hold a claim for it."""
        listing, claimed = self._by_listed[instance_uuid], self._by_arriving[instance_uuid]
        return (
            tuple(dict.fromkeys(listing + claimed)) if listing and claimed else listing or claimed
        )

    def listed_in(self, group_id: str) -> tuple[tuple[str, HostState], ...]:
        """The instances that reports name as members of the group, each with its node."""
        return self._by_group[group_id]

    def listed_with_hint(self, hold_name: str) -> tuple[tuple[str, HostState], ...]:
        """The instances whose reported request names the hold, each with its node."""
        return self._by_hold_hint[hold_name]

    # Columns

    @functools.cached_property
    def figures(self) -> Figures:
        return Figures(*self._figures.head(len(self)))

    @functools.cached_property
    def loads(self) -> Loads:
        return Loads(*self._loads.head(len(self)))

    def load_in_percent(self, node: HostState, now: float) -> tuple[float | None, float | None]:
        """The node's present and expected load, for people. Both are None if it is unknown."""
        loads, row = self.loads, node.row
        if not node.load or loads.measured_at[row] < self.settings.load.oldest_known(now):
            return None, None
        return in_percent(loads.present.item(row)), in_percent(loads.expected.item(row))

    @property
    def resource_classes(self) -> Collection[str]:
        """The classes that nodes list as inventories, and perhaps some that one listed lately."""
        return self.view(_inventories, lambda: Vocabulary(_inventories, Change.FACTS)).names

    def resource_usage(self, resource: str) -> ResourceColumns:
        if resource not in self._resource_tables and resource in self.resource_classes:
            self._tabulate(resource)
        if resource not in self._resource_tables:
            return ResourceColumns(*np.zeros((len(ResourceColumns.__struct_fields__), len(self))))
        if resource not in self._resource_columns:
            self._resource_columns[resource] = ResourceColumns(
                *self._resource_tables[resource].head(len(self))
            )
        return self._resource_columns[resource]

    @functools.cached_property
    def name_rank(self) -> Rows:
        """Each node's position when sorted by host and node name, which breaks ties."""
        return np.argsort([self._by_key[key].row for key in sorted(self._by_key)]).astype(np.intp)

    def everywhere(self) -> Mask:
        """Returns a new mask in which every node is set."""
        # This is quicker than np.ones.
        return np.frombuffer(bytearray(b"\1") * len(self.nodes), np.bool_)

    def is_up(self, now: float) -> Mask:
        """Which nodes are enabled and have reported lately."""
        return self.figures.alive_at >= now - self.settings.stale_after

    def mask_of(self, nodes: Iterable[HostState]) -> Mask:
        mask = np.zeros(len(self), np.bool_)
        for node in nodes:
            mask[node.row] = True
        return mask

    def beside(self, instance_uuids: Iterable[str]) -> Mask:
        """All the nodes of the hosts that hold these instances."""
        hosts = {node.host for uuid in instance_uuids for node in self.locate(uuid)}
        return self.mask_of(node for host in hosts for node in self.nodes_of(host))

    def tally(self, tags_of: Callable[[Instance], Iterable[Hashable]]) -> Tally[HostState]:
        """Counts each node's instances by tag.

        `tags_of` is the cache key, so do not pass a lambda.
        """
        return self.view(
            (Tally, tags_of), lambda: Tally(lambda node: node.instances, tags_of, Change.USAGE)
        )

    @property
    def by_zones(self) -> Categories[HostState, frozenset[str]]:
        return self.categories("zones", lambda node: node.zones)

    @property
    def by_traits(self) -> Categories[HostState, frozenset[str]]:
        return self.categories("traits", lambda node: node.traits)

    @property
    def by_has_pcpu(self) -> Categories[HostState, bool]:
        return self.categories("has PCPU", lambda node: node.has_pcpu)

    @property
    def by_nova_cell(self) -> Categories[HostState, str | None]:
        return self.categories("cell_uuid", lambda node: node.cell_uuid)

    def metadata(self, key: str) -> Categories[HostState, frozenset[str]]:
        """The nodes by their values for one key of aggregate metadata or labels."""
        return self.categories(("metadata", key), lambda node: node.metadata_values(key))

    def has_metadata_key(self, key: str) -> bool:
        """Returns False only if no node has the key. This is far cheaper than `metadata`."""
        return key in self.metadata_keys()

    def metadata_keys(self) -> set[str]:
        """Returns the keys that any node has, and perhaps some that a node had lately.

        The caller must not change the set.
        """
        self._metadata_keys.refresh(self.nodes, self.changes)
        return self._metadata_keys.names

    def has_scope(self, key: str) -> bool:
        """Whether a group can go by the key. Every node has a zone, if only the default one."""
        return key == ZONE_KEY or self.has_metadata_key(key)

    def override(
        self, key: str, default: float, number: Callable[[str], float] = float
    ) -> Column | float:
        """Returns each node's smallest value for a metadata key, or `default` if none is valid.

        If no node has the key, the result is `default` itself and not a column.
        """
        if not self.has_metadata_key(key):
            return default
        smallest = functools.partial(_smallest_number, default, number)
        return self.metadata(key).judge((default, number), smallest, np.float64)

    # Changes, which only the cache makes

    def add(self, report: HostReport) -> HostState:
        """Adds a node. Its row of the columns means nothing until `write` is called."""
        node = self._by_key[report.key] = HostState(report, len(self), self.settings)
        node.look_up_aggregates(self.aggregates.listing)
        self._index_listed(node, {}, node.listed)
        self.nodes.append(node)
        for name in _lower_names(node):
            self._by_name.add(name, node)
        for table in (self._figures, self._loads, *self._resource_tables.values()):
            table.reserve(len(self))
        self._forget_row_order()
        return node

    def remove(self, node: HostState) -> None:
        del self._by_key[node.key]
        self.closed.discard(node)
        for name in _lower_names(node):
            self._by_name.remove(name, node)
        self.drop_charges(node)
        self._index_listed(node, node.listed, {})
        self._forget_row_order()

        last = self.nodes.pop()
        self.changes.record(last.row, Change.FACTS)
        if last is not node:
            last.row = node.row
            self.nodes[last.row] = last
            self.write(last, Change.FACTS)

    def drop_charges(self, node: HostState) -> None:
        """Resets the node to its report, which may be a new one, and updates the indexes."""
        for instance_uuid in node.arriving or ():
            self._by_arriving.remove(instance_uuid, node)
        listed_before = node.listed
        node.drop_charges()
        self._index_listed(node, listed_before, node.listed)

    def charge_instance(self, node: HostState, charge: Charge) -> None:
        node.charge_instance(charge)
        self._by_arriving.add(charge.occupant, node)

    def release_reserved(self, node: HostState, charge: Charge) -> None:
        node.release_reserved(charge)
        self._by_arriving.remove(charge.occupant, node)

    def write(self, node: HostState, change: Change) -> None:
        """Bring the node's row up to date with its state."""
        self.changes.record(node.row, change)
        self._figures.write(node.row, [figure or 0 for figure in _figures_of(node)])
        if node.instances_left:
            self.closed.discard(node)
        else:
            self.closed.add(node)
        if node.report.shared_pools:
            self.may_have_pools = True
        self.write_load(node)
        if change is Change.FACTS:  # The node may have lost a resource class.
            for table in self._resource_tables.values():
                table.write(node.row, 0)
        for resource, usage in node.resource_usage().items():
            if resource in self._resource_tables or resource in _STANDARD_CLASSES:
                self._write_resource(node, resource, usage)

    def write_sign_of_life(self, node: HostState) -> None:
        """A shorter `write`, for a node of which only the load and `reported_at` are new."""
        self.changes.record(node.row, Change.USAGE)
        self._figures.data[_ALIVE_AT, node.row] = node.alive_at
        if node.load:
            node.count_load()
            self.write_load(node)

    def write_load(self, node: HostState) -> None:
        """A reading is not logged as a change, so no cached column or verdict is computed again."""
        vcpus = node.report.usage.vcpus
        per_cpu = 1 / vcpus if vcpus and not node.is_bare_metal else 0
        if not (node.load and per_cpu):
            self._loads.write(node.row, (0, 0, node.claimed_busy_cpus * per_cpu, per_cpu))
            return
        present, expected = node.busy
        shares = map(node.share_of_vcpus, (present, expected + node.claimed_busy_cpus))
        self._loads.write(node.row, (node.load.measured_at, *shares, per_cpu))

    def _forget_row_order(self) -> None:
        """Drops the cached columns and properties that hold only until a node comes or goes."""
        self.row_order += 1
        self._resource_columns.clear()
        for name in ("figures", "loads", "name_rank"):
            vars(self).pop(name, None)

    def _index_listed(
        self, node: HostState, before: Mapping[str, Instance], after: Mapping[str, Instance]
    ) -> None:
        if after is before:
            return
        for uuid, instance in _only_in(before, after):
            self._by_listed.remove(uuid, node)
            if instance.group:
                self._by_group.remove(instance.group.id, (uuid, node))
            if shape := instance.shape:
                if hold_name := shape.hold_name:
                    self._by_hold_hint.remove(hold_name, (uuid, node))
                self.shapes[shape] -= 1
                if not self.shapes[shape]:
                    del self.shapes[shape]
        for uuid, instance in _only_in(after, before):
            self._by_listed.add(uuid, node)
            if instance.group:
                self._by_group.add(instance.group.id, (uuid, node))
            if shape := instance.shape:
                self.shapes[shape] += 1
                if hold_name := shape.hold_name:
                    self._by_hold_hint.add(hold_name, (uuid, node))
                    self.new_hold_hints.add(hold_name)

    def _tabulate(self, resource: str) -> None:
        """Builds the columns of a custom resource class.

        That is done only when a request asks for the class, since hosts may report any number of
        them.
        """
        for node in self.nodes:
            if resource in node.report.inventories:
                self._write_resource(node, resource, node.resource_usage()[resource])
        custom = [each for each in self._resource_tables if each not in _STANDARD_CLASSES]
        if len(custom) > _KEPT_CUSTOM_CLASSES:
            del self._resource_tables[custom[0]]
            self._resource_columns.pop(custom[0], None)

    def _write_resource(self, node: HostState, resource: str, usage: ResourceUsage[float]) -> None:
        table = self._resource_tables.get(resource)
        if table is None:
            table = self._resource_tables[resource] = Table(len(ResourceColumns.__struct_fields__))
            table.reserve(len(self))
        table.write(node.row, (*astuple(usage), _largest(usage)))
