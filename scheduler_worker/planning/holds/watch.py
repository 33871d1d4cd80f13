"""Notices the changes in the fleet that matter to slots, so that nothing else causes any work."""

import numpy as np

from scheduler_worker.planning.holds.judging import is_overbooked
from scheduler_worker.plugin import Column, HostState, Mask
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.fleet.fleet import Change, Fleet


class FleetWatch:
    """It compares figures, since the log of changes also has every draft that was undone."""

    def __init__(self) -> None:
        # Each look is a round. For each node, this has the last one in which it gained anything.
        self.round = self.last_gain = 0
        self._gained_in = np.zeros(0)
        self._before: dict[str, Column] = {}
        self._facts_seen = -1
        self._facts_of_spares: dict[int, object] = {}

    def look(self, cache: HostCache, now: float, resources: set[str]) -> list[HostState]:
        """The nodes whose slots may have become short, or sound again, since the last look."""
        fleet = cache.fleet
        self.round += 1
        has_new_facts = np.zeros(len(fleet), np.bool_)
        for row in fleet.changes.rows_since(self._facts_seen, Change.FACTS, len(fleet)).tolist():
            has_new_facts[row] = self._has_new_facts(fleet.nodes[row])
        self._facts_seen = fleet.changes.latest[Change.FACTS]

        is_tight = fleet.derive("overbooked", is_overbooked, Change.USAGE)
        went_up, went_down = self._compare("up", fleet.is_up(now).astype(np.float64))
        overbooked, relieved = self._compare("overbooked", is_tight)
        fewer, more = self._compare("instances", -fleet.figures.num_instances)
        gained, lost = fewer, more
        for name in resources:
            rose, fell = self._compare(f"free {name}", fleet.resource_usage(name).free)
            gained, lost = gained | rose, lost | fell

        self._gained_in = np.resize(self._gained_in, len(fleet))
        if (has_gained := has_new_facts | went_up | gained).any():
            self._gained_in[has_gained] = self.last_gain = self.round
        matters = has_new_facts | went_up | went_down | overbooked | relieved
        matters |= (is_tight > 0) & (gained | lost)
        return _with_reserved_room(fleet, matters)

    def gained_since(self, round: int) -> Mask:
        """The nodes that have come up, changed their facts or got more room since that round."""
        return self._gained_in > round

    def _has_new_facts(self, node: HostState) -> bool:
        """For a node whose facts are in the log. A draft alters only those of a spare."""
        before = self._facts_of_spares.pop(node.row, None)
        if not node.spare:
            return True
        facts = node.key, node.report.facts, node.report.extra, node.aggregates, node.settings
        self._facts_of_spares[node.row] = facts
        return facts != before

    def _compare(self, name: str, column: Column) -> tuple[Mask, Mask]:
        """Where the figure has risen, and where it has fallen.

        A row that is new, or is now another node's, needs no care here: its facts have changed.
        """
        before = np.resize(self._before.get(name, column), len(column))
        self._before[name] = column.copy()
        return column > before, column < before


def _with_reserved_room(fleet: Fleet, nodes: Mask) -> list[HostState]:
    found = (fleet.nodes[row] for row in np.flatnonzero(nodes).tolist())
    return [node for node in found if node.reserved_count]
