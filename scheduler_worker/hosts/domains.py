"""Failure domains: ways to group nodes, such as by host or by rack."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from scheduler_worker.hosts.derived import Categories
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.hosts.state import HostState, split_values
from scheduler_worker.hosts.table import Column


class Domains:
    """A node may be in several domains, or in none."""

    def __init__(self, fleet: Fleet, key: Hashable, of: Callable[[HostState], tuple[str, ...]]):
        self.of = of
        categories = fleet.categories((Domains, key), of)
        self._links = fleet.memo((_Links, key), _Links)
        self._links.refresh(categories)

    @classmethod
    def hosts(cls, fleet: Fleet) -> "Domains":
        return cls(fleet, None, lambda node: (node.host,))

    @classmethod
    def by_metadata(cls, fleet: Fleet, key: str) -> "Domains":
        return cls(fleet, key, lambda node: tuple(sorted(split_values(node.metadata_values(key)))))

    @property
    def per_node(self) -> Column:
        """How many domains each node is in."""
        return self._links.per_node

    def spread(self, by_domain: Mapping[str, float]) -> Column:
        """For each node, the sum of the figures of its domains."""
        links = self._links
        column = np.zeros(len(links.per_node))
        for name, figure in by_domain.items():
            if (domain := links.ids.get(name)) is not None:
                column[links.rows[links.starts[domain] : links.starts[domain + 1]]] += figure
        return column

    def pool(self, by_node: Column) -> Column:
        """For each node, the sum of a figure over all the nodes of each of its domains."""
        links = self._links
        totals = np.bincount(links.domains, by_node[links.rows], len(links.ids))
        return np.bincount(links.rows, totals[links.domains], len(by_node)).astype(np.float64)


class _Links:
    """Every (domain, row) pair, sorted by domain."""

    def __init__(self) -> None:
        self._built_from: tuple[object, int] | None = None

    def refresh(self, categories: Categories[tuple[str, ...]]) -> None:
        if self._built_from == (categories, categories.version):
            return
        self._built_from = categories, categories.version
        self.ids: dict[str, int] = {}
        ids_by_code = [
            [self.ids.setdefault(name, len(self.ids)) for name in names]
            for names in categories.values
        ]
        codes = categories.codes.tolist()
        counts = np.array([len(ids_by_code[code]) for code in codes], np.intp)
        domains = np.array([each for code in codes for each in ids_by_code[code]], np.intp)
        order = np.argsort(domains, kind="stable")
        self.per_node: Column = counts.astype(np.float64)
        self.domains = domains[order]
        self.rows = np.repeat(np.arange(len(codes)), counts)[order]
        self.starts = np.searchsorted(self.domains, np.arange(len(self.ids) + 1))
