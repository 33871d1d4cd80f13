"""All the nodes, as objects to look up and as numpy columns to compute on."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from scheduler_worker.hosts.derived import Categories, Change, ChangeLog, DerivedColumn, Memo
from scheduler_worker.hosts.index import Index
from scheduler_worker.hosts.settings import CacheSettings
from scheduler_worker.hosts.state import HostState
from scheduler_worker.hosts.table import Column, Mask, Rows, Table
from scheduler_worker.model.records import Aggregate
from scheduler_worker.model.report import HostReport, Instance
from scheduler_worker.model.value import NodeKey

T = TypeVar("T")
V = TypeVar("V", bound=Hashable)

# Requests choose the keys of these caches, so both are bounded.
KEPT_COLUMNS = 128
KEPT_VERDICTS = 512


class Figures(NamedTuple):
    """The flat figures of every node, claims included. Read-only views."""

    total_usable_ram_mb: Column
    free_ram_mb: Column
    total_usable_disk_gb: Column
    free_disk_mb: Column
    vcpus_total: Column
    vcpus_used: Column
    # Overcommit included.
    free_vcpus: Column
    num_instances: Column
    num_io_ops: Column
    vacancies: Column
    failed_builds: Column
    failed_at: Column
    hypervisor_version: Column
    # When the node's report arrived; minus infinity if the node is disabled.
    alive_at: Column


def _figures_of(node: HostState) -> tuple[float, ...]:
    report, vcpus_total, vcpus_used = node.report, node.vcpus_total, node.vcpus_used
    return (
        node.total_usable_ram_mb,
        node.free_ram_mb,
        node.total_usable_disk_gb,
        node.free_disk_mb,
        vcpus_total,
        vcpus_used,
        vcpus_total * node.cpu_allocation_ratio - vcpus_used,
        node.num_instances,
        node.num_io_ops,
        node.vacancies,
        report.workload.failed_builds,
        node.failed_at,
        report.facts.hypervisor_version or 0,
        node.reported_at if report.enabled else -math.inf,
    )


def _lower_names(node: HostState) -> set[str]:
    return {name if name.islower() else name.lower() for name in node.key}  # not a needless copy


def _metadata_keys(node: HostState) -> frozenset[str]:
    return frozenset(node.report.facts.labels).union(*(each.metadata for each in node.aggregates))


class Stocks(NamedTuple):
    """One resource class of every node, as in `Stock`. All zero where a node has none."""

    max_unit: Column
    usable: Column
    ratio: Column
    used: Column
    # The most that one more instance could take.
    largest: Column


class Fleet:
    """Node `i` is row `i` of every column. Rows are dense, so removing a node moves another."""

    def __init__(self, settings: CacheSettings) -> None:
        self.settings = settings
        self.nodes: list[HostState] = []
        self.changes = ChangeLog()
        # The aggregates that list any of these names, be they of a known node or not.
        self.aggregates_listing: Callable[..., tuple[Aggregate, ...]] = lambda *names: ()
        self._by_key: dict[NodeKey, HostState] = {}
        self._by_name: Index[str, HostState] = Index()
        self._by_instance: Index[str, HostState] = Index()
        self._figures = Table(len(Figures._fields))
        self._stocks: dict[str, Table] = {}
        # Slices and the name order hold until a node comes or goes.
        self._views: dict[Hashable, Any] = {}
        self._metadata_keys: tuple[int, frozenset[str]] = (0, frozenset())
        self._columns = Memo(KEPT_COLUMNS)
        self._verdicts = Memo(KEPT_VERDICTS)

    def __len__(self) -> int:
        return len(self.nodes)

    # Look-ups

    def get(self, key: NodeKey) -> HostState | None:
        return self._by_key.get(key)

    def named(self, name: str) -> tuple[HostState, ...]:
        """The nodes with this host name or node name, in any letter case."""
        return self._by_name[name.lower()]

    def nodes_of(self, host: str) -> list[HostState]:
        return [node for node in self.named(host) if node.host == host]

    def holding(self, instance_uuid: str) -> tuple[HostState, ...]:
        """The nodes that run the instance or hold a claim for it."""
        return self._by_instance[instance_uuid]

    # Columns

    @property
    def figures(self) -> Figures:
        figures: Figures | None = self._views.get(Figures)
        if figures is None:
            figures = self._views[Figures] = Figures(*self._view(self._figures))
        return figures

    @property
    def resource_classes(self) -> Collection[str]:
        return self._stocks.keys()

    def stocks(self, resource: str) -> Stocks:
        if resource not in self._stocks:
            return Stocks(*np.zeros((len(Stocks._fields), len(self))))
        stocks: Stocks | None = self._views.get(resource)
        if stocks is None:
            stocks = self._views[resource] = Stocks(*self._view(self._stocks[resource]))
        return stocks

    @property
    def name_rank(self) -> Rows:
        """Each node's place in the order of host and node names, which breaks ties."""
        rank: Rows | None = self._views.get(NodeKey)
        if rank is None:
            order = [self._by_key[key].row for key in sorted(self._by_key)]
            rank = self._views[NodeKey] = np.argsort(order).astype(np.intp)
        return rank

    def is_up(self, now: float) -> Mask:
        """Which nodes are enabled and have reported lately."""
        return self.figures.alive_at >= now - self.settings.stale_after

    def mask_of(self, nodes: Iterable[HostState]) -> Mask:
        mask = np.zeros(len(self), np.bool_)
        mask[[node.row for node in nodes]] = True
        return mask

    def beside(self, instance_uuids: Iterable[str]) -> Mask:
        """All the nodes of the hosts that hold these instances."""
        hosts = {node.host for uuid in instance_uuids for node in self.holding(uuid)}
        return self.mask_of(node for host in hosts for node in self.nodes_of(host))

    def derive(
        self,
        key: Hashable,
        value_of: Callable[[HostState], Any],
        on: Change = Change.FACTS,
        dtype: Any = np.float64,
        width: int | None = None,
    ) -> NDArray[Any]:
        """A number for each node, computed again only after a change of the kind `on`."""
        column = self.memo((DerivedColumn, key), lambda: DerivedColumn(value_of, on, dtype, width))
        column.refresh(self.nodes, self.changes)
        return column.values

    def categories(
        self, key: Hashable, value_of: Callable[[HostState], V], on: Change = Change.FACTS
    ) -> Categories[V]:
        """The nodes sorted by a hashable property, ready to be judged."""
        found = self.memo((Categories, key), lambda: Categories(value_of, on, self._verdicts))
        found.refresh(self.nodes, self.changes)
        return found

    @property
    def by_zones(self) -> Categories[frozenset[str]]:
        return self.categories("zones", lambda node: node.zones)

    @property
    def by_traits(self) -> Categories[frozenset[str]]:
        return self.categories("traits", lambda node: node.traits)

    @property
    def by_cell(self) -> Categories[str | None]:
        return self.categories("cell_uuid", lambda node: node.cell_uuid)

    def metadata(self, key: str) -> Categories[frozenset[str]]:
        """The nodes by their values for one key of aggregate metadata or labels."""
        return self.categories(("metadata", key), lambda node: node.metadata_values(key))

    def has_metadata_key(self, key: str) -> bool:
        """False only if no node has the key. Far cheaper than `metadata` for a new key."""
        tick, keys = self._metadata_keys
        if tick != self.changes.latest[Change.FACTS]:
            keys = frozenset().union(*self.categories("metadata keys", _metadata_keys).values)
            self._metadata_keys = self.changes.latest[Change.FACTS], keys
        return key in keys

    def override(
        self, key: str, default: float, number: Callable[[str], float] = float
    ) -> Column | float:
        """Each node's smallest value for a metadata key, or `default` if it has no good one.

        A plain number where no node has the key.
        """

        def smallest(values: frozenset[str]) -> float:
            try:
                numbers = [float(number(value)) for value in values]
            except (ValueError, OverflowError):
                return default
            return min(numbers, default=default) if all(map(math.isfinite, numbers)) else default

        if not self.has_metadata_key(key):
            return default
        return self.metadata(key).judge((default, number), smallest, np.float64)

    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keep a structure that follows `changes` by itself, for as long as it is in use."""
        return self._columns.get(key, make)

    def _view(self, table: Table) -> NDArray[Any]:
        view = table.cells[:, : len(self)]
        view.flags.writeable = False
        return view

    # Changes, which only the cache makes

    def add(self, report: HostReport) -> HostState:
        """A node with empty columns and no instances indexed, until it is written."""
        node = self._by_key[report.key] = HostState(report, len(self), self.settings)
        node.instances = {}
        self.nodes.append(node)
        for name in _lower_names(node):
            self._by_name.add(name, node)
        for table in (self._figures, *self._stocks.values()):
            table.reserve(len(self))
        self._views.clear()
        return node

    def remove(self, node: HostState) -> None:
        del self._by_key[node.key]
        for name in _lower_names(node):
            self._by_name.remove(name, node)
        for instance_uuid in node.instances:
            self._by_instance.remove(instance_uuid, node)
        self._views.clear()

        last = self.nodes.pop()
        self.changes.record(last.row, Change.FACTS)
        if last is not node:
            last.row = node.row
            self.nodes[last.row] = last
            self.write(last, Change.FACTS, last.instances)

    def write(
        self, node: HostState, change: Change, instances_before: Mapping[str, Instance]
    ) -> None:
        """Bring the node's row and the instance index up to date with its state."""
        self.changes.record(node.row, change)
        self._figures.write(node.row, _figures_of(node))
        if change is Change.FACTS:  # the node may have lost a resource class
            for table in self._stocks.values():
                table.write(node.row, 0)
        for resource, (max_unit, usable, ratio, used) in node.stocks().items():
            largest = max(min(usable * ratio - used, max_unit), 0)
            self._stock_table(resource).write(node.row, (max_unit, usable, ratio, used, largest))

        if node.instances is not instances_before:
            for instance_uuid in instances_before.keys() - node.instances.keys():
                self._by_instance.remove(instance_uuid, node)
            for instance_uuid in node.instances.keys() - instances_before.keys():
                self._by_instance.add(instance_uuid, node)

    def _stock_table(self, resource: str) -> Table:
        table = self._stocks.get(resource)
        if table is None:
            table = self._stocks[resource] = Table(len(Stocks._fields))
            table.reserve(len(self))
        return table
