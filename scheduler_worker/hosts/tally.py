"""Indexes for questions that requests make up, where a column each would mean a fleet scan each."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Self

import numpy as np

from scheduler_worker.hosts.derived import Change
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.hosts.state import HostState
from scheduler_worker.hosts.table import Column
from scheduler_worker.model.report import Instance

KEPT_COUNTS = 64
# Room for names that no node has any more, over and above twice those in use.
SPARE_NAMES = 1024


class _Follower:
    def __init__(self) -> None:
        self._seen = -1

    def _changed(self, fleet: Fleet, on: Change) -> Iterator[HostState]:
        """The nodes that changed since the last look."""
        if self._seen != fleet.changes.latest[on]:
            for row in fleet.changes.rows_since(self._seen, on, len(fleet)).tolist():
                yield fleet.nodes[row]
            self._seen = fleet.changes.latest[on]


class Vocabulary(_Follower):
    """The names that any node has, and perhaps some that one had lately."""

    def __init__(self) -> None:
        super().__init__()
        self._names: set[str] = set()
        self._room = -1

    @classmethod
    def of(
        cls, fleet: Fleet, names_of: Callable[[HostState], Iterable[str]], on: Change
    ) -> set[str]:
        self = fleet.memo(("vocabulary", names_of), cls)
        starts_afresh = len(self._names) > self._room
        if starts_afresh:
            self._names, self._seen = set(), -1
        for node in self._changed(fleet, on):
            self._names.update(names_of(node))
        if starts_afresh:
            self._room = 2 * len(self._names) + SPARE_NAMES
        return self._names


class Tally(_Follower):
    """How many of each node's instances bear each tag, such as a project or an image property."""

    def __init__(self, tags_of: Callable[[Instance], Iterable[Hashable]]) -> None:
        super().__init__()
        self._tags_of = tags_of
        self._counted: list[Mapping[str, Instance]] = []
        self._by_tag: dict[Hashable, dict[int, int]] = {}
        self._columns: dict[Hashable, Column] = {}

    @classmethod
    def of(cls, fleet: Fleet, tags_of: Callable[[Instance], Iterable[Hashable]]) -> Self:
        """`tags_of` also names the tally, so it must not be a lambda made for each call."""
        self = fleet.memo(("tally", tags_of), lambda: cls(tags_of))
        self._resize(len(fleet))
        for node in self._changed(fleet, Change.USAGE):
            self._recount(node.row, node.instances)
        return self

    def count(self, tag: Hashable) -> Column:
        """A column that later changes will alter: read it at once."""
        column = self._columns.pop(tag, None)
        if column is None:
            column, counts = np.zeros(len(self._counted)), self._by_tag.get(tag, {})
            column[np.fromiter(counts, np.intp)] = np.fromiter(counts.values(), np.float64)
        self._columns[tag] = column
        if len(self._columns) > KEPT_COUNTS:
            del self._columns[next(iter(self._columns))]
        return column

    def _resize(self, size: int) -> None:
        if size != len(self._counted):
            self._columns.clear()
            for row in range(size, len(self._counted)):
                self._recount(row, {})
            self._counted[size:] = [{}] * (size - len(self._counted))

    def _recount(self, row: int, instances: Mapping[str, Instance]) -> None:
        if instances is self._counted[row]:
            return
        difference = Counter(instances.values())
        difference.subtract(Counter(self._counted[row].values()))
        self._counted[row] = instances
        for instance, more in difference.items():
            for tag in self._tags_of(instance) if more else ():
                self._add(tag, row, more)

    def _add(self, tag: Hashable, row: int, more: int) -> None:
        counts = self._by_tag.setdefault(tag, {})
        if total := counts.pop(row, 0) + more:
            counts[row] = total
        elif not counts:
            del self._by_tag[tag]
        if tag in self._columns:
            self._columns[tag][row] = total
