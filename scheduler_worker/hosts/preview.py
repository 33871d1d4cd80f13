"""The untyped spares as they would be with one type: a fleet of its own, for filters to judge."""

from typing import Self

import numpy as np

from scheduler_worker.hosts.derived import Change
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.hosts.pool import untyped
from scheduler_worker.hosts.spare import Spare
from scheduler_worker.hosts.state import HostState
from scheduler_worker.hosts.table import Rows


class Preview:
    """Node `i` of `fleet` is a copy of the real node in row `rows[i]`."""

    def __init__(self, real: Fleet, host_type: str) -> None:
        self.fleet = Fleet(real.settings)
        self.rows: Rows = np.zeros(0, np.intp)
        self._real = real
        self._type = host_type
        self._seen = -1

    @classmethod
    def of(cls, real: Fleet, host_type: str) -> Self:
        preview = real.memo((Preview, host_type), lambda: cls(real, host_type))
        if preview._seen != real.changes.latest[Change.USAGE]:
            preview._catch_up()
        return preview

    def _catch_up(self) -> None:
        real = self._real
        changed = real.changes.rows_since(self._seen, Change.USAGE, len(real))
        self._seen = real.changes.latest[Change.USAGE]
        self.fleet.settings = real.settings
        outdated = np.flatnonzero(np.isin(self.rows, changed) | (self.rows >= len(real))).tolist()
        fresh = changed[untyped(real)[changed]].tolist()
        if not (outdated or fresh):
            return

        rows = self.rows.tolist()
        for index in reversed(outdated):  # a removal moves the last node, as it does here
            self.fleet.remove(self.fleet.nodes[index])
            rows[index] = rows[-1]
            rows.pop()
        for node in (real.nodes[row] for row in fresh):
            if node.spare and self._type in node.spare.profiles:
                self._copy(node, node.spare.converted(self._type))
                rows.append(node.row)
        self.rows = np.array(rows, np.intp)

    def _copy(self, node: HostState, spare: Spare) -> None:
        copy = self.fleet.add(spare.report_as(self._type))
        copy.spare, copy.aggregates = spare, node.aggregates
        copy.reported_at, copy.failed_at = node.reported_at, node.failed_at
        self.fleet.write(copy, Change.FACTS, {})
