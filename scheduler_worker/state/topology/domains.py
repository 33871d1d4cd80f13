"""Failure domains: ways to group nodes, such as by host, by rack or by aggregate."""

from collections.abc import Callable, Hashable, Iterable
from typing import Self, TypeVar

import numpy as np

from scheduler_worker.state.columns.table import Column, Mask, Rows
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.state import ZONE_KEY, HostState, split_values

RACK_KEY = "rack"

Names = tuple[str, ...]
ByDomain = TypeVar("ByDomain", Column, Mask)


class Domains:
    """One way to divide the fleet into domains. It is valid until a node's facts change.

    A node may be in several domains, or in none. Domains are numbered from 1, and a figure "by
    domain" is an array of `size` entries in which entry 0 stands for no domain. Nodes with the same
    domains are of one *kind*.
    """

    def __init__(
        self, fleet: Fleet, noun: str, key: Hashable, of: Callable[[HostState], Names]
    ) -> None:
        self.noun = noun
        self.of = of
        kinds = fleet.categories((Domains, key), of)
        self._numbering = fleet.memo.fetch((_Numbering, key), _Numbering)
        self._numbering.extend(kinds.values)
        self.kind_of_node: Rows = kinds.codes

    @classmethod
    def hosts(cls, fleet: Fleet) -> Self:
        return cls(fleet, "host", "hosts", lambda node: (node.host,))

    @classmethod
    def by_metadata(cls, fleet: Fleet, key: str, or_host: bool = False) -> Self:
        """Has a domain for each value of a key. With `or_host`, so has each host without one."""

        def of(node: HostState) -> Names:
            values = node.zones if key == ZONE_KEY else split_values(node.metadata_values(key))
            # No value has a comma in it, so a name that starts with one cannot clash with a value.
            return tuple(sorted(values - {""})) or ((f",{node.host}",) if or_host else ())

        return cls(fleet, key, ("metadata", key, or_host), of)

    @classmethod
    def racks(cls, fleet: Fleet) -> Self:
        return cls.by_metadata(fleet, RACK_KEY)

    @classmethod
    def aggregates(cls, fleet: Fleet, with_key: str | None = None) -> Self:
        """Has a domain for each aggregate, or for each that has the metadata key `with_key`.

        A bare-metal node is only in the aggregates that list the node itself.
        """

        def of(node: HostState) -> Names:
            return tuple(
                sorted(
                    aggregate.id
                    for aggregate in node.aggregates
                    if (not with_key or with_key in aggregate.metadata)
                    and (not node.is_bare_metal or node.nodename in aggregate.hosts)
                )
            )

        return cls(fleet, "aggregate", ("aggregates", with_key), of)

    # By domain

    @property
    def size(self) -> int:
        return len(self._numbering.ids) + 1

    @property
    def name_rank(self) -> Rows:
        """Each domain's position when they are sorted by name."""
        numbering = self._numbering
        if len(numbering.name_rank) != self.size:
            numbering.name_rank = np.argsort(np.argsort(np.array(["", *numbering.ids], object)))
        return numbering.name_rank

    def ids(self, names: Iterable[str]) -> list[int]:
        """Returns the numbers of the named domains, leaving out names that no node has had."""
        known = self._numbering.ids
        return [known[name] for name in names if name in known]

    def ids_of(self, node: HostState) -> list[int]:
        """Returns the numbers of the node's domains. A node that has not reported has no row."""
        if node.row < 0:
            return self.ids(self.of(node))
        return self.ids_of_kind(self.kind_of_node[node.row])

    def ids_of_kind(self, kind: int) -> list[int]:
        return self.ids(self._numbering.kinds[kind])

    def totals(self, by_node: Column) -> Column:
        """For each domain, the sum of a figure over its nodes."""
        numbering = self._numbering
        by_link = np.repeat(self.totals_by_kind(by_node), np.maximum(numbering.counts, 1))
        totals = np.bincount(numbering.links, by_link, self.size).astype(np.float64)
        totals[0] = 0
        return totals

    def containing(self, nodes: Mask) -> Mask:
        """Which domains have one of these nodes."""
        return self.totals(nodes.astype(np.float64)) > 0

    def totals_by_kind(self, by_node: Column) -> Column:
        kinds = len(self._numbering.counts)
        return np.bincount(self.kind_of_node, by_node, kinds).astype(np.float64, copy=False)

    # By node

    @property
    def per_node(self) -> Column:
        """How many domains each node is in."""
        return self._numbering.counts.take(self.kind_of_node).astype(np.float64)

    @property
    def has_any(self) -> Mask:
        return (self._numbering.counts > 0).take(self.kind_of_node)

    @property
    def overlap(self) -> bool:
        """Whether a node may be in more than one."""
        return len(self._numbering.links) > len(self._numbering.counts)

    def gather(self, by_domain: ByDomain, combine: np.ufunc = np.add) -> ByDomain:
        """Returns, for each node, the figures of its domains combined, or else entry 0."""
        by_kind = by_domain.take(self._numbering.links)
        if self.overlap:
            by_kind = combine.reduceat(by_kind, self._numbering.starts)
        return by_kind.take(self.kind_of_node)

    def touching(self, chosen: Mask) -> Mask:
        """The nodes that are in one of the domains `chosen`."""
        return self.gather(chosen, np.logical_or)

    def within(self, chosen: Mask, or_in_none: bool = False) -> Mask:
        """Returns the nodes that are in a domain, and only in `chosen` ones.

        With `or_in_none`, the nodes that are in no domain are included.
        """
        marked = chosen.copy()
        marked[0] = or_in_none
        if marked.take(self._numbering.links).all():
            return np.ones(len(self.kind_of_node), np.bool_)
        return self.gather(marked, np.logical_and)

    def within_reach(self, by_node: Column) -> Column:
        """For each node, sums a figure over the nodes that an affinity group there could use.

        Those are the nodes that are in a domain, and in none that this node is not in.
        """
        if not self.overlap:
            return self.gather(self.totals(by_node))
        inner, outer = self._numbering.nestings()
        by_kind = self.totals_by_kind(by_node)
        sums = np.bincount(outer, by_kind[inner], len(by_kind))
        return sums.take(self.kind_of_node).astype(np.float64)


class _Numbering:
    """The domain numbers of each kind of node. Kinds are only ever added, so this only grows."""

    def __init__(self) -> None:
        self._start_afresh([])

    def _start_afresh(self, kinds: list[Names]) -> None:
        self.kinds = kinds
        self.ids: dict[str, int] = {}
        # `links` has the domain numbers of every kind, one kind after the other. `counts` says how
        # many domains each kind has, and `starts` where they begin in `links`.
        self.counts: Rows = np.zeros(0, np.intp)
        self.starts = self.links = self.name_rank = self.counts
        self._nestings: Rows | None = None

    def extend(self, kinds: list[Names]) -> None:
        if kinds is not self.kinds:
            self._start_afresh(kinds)
        if added := kinds[len(self.counts) :]:
            links = [id for names in added for id in self._number(names) or [0]]
            self.links = np.append(self.links, links)
            self.counts = np.append(self.counts, [len(names) for names in added])
            lengths = np.maximum(self.counts, 1)
            self.starts = np.cumsum(lengths) - lengths
            self._nestings = None

    def _number(self, names: Names) -> list[int]:
        return [self.ids.setdefault(name, len(self.ids) + 1) for name in names]

    def nestings(self) -> Rows:
        """Returns two rows of kinds. In each pair, the second has all the first's domains."""
        if self._nestings is None:
            kinds_in: dict[str, set[int]] = {name: set() for name in self.ids}
            for kind, names in enumerate(self.kinds):
                for name in names:
                    kinds_in[name].add(kind)
            pairs = [
                (inner, outer)
                for inner, names in enumerate(self.kinds)
                if names
                for outer in set.intersection(*sorted((kinds_in[n] for n in names), key=len))
            ]
            self._nestings = np.array(pairs, np.intp).reshape(-1, 2).T
        return self._nestings
