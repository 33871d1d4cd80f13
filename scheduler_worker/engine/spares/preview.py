"""A small fleet of the untyped spares, as they would be with one type, for filters to judge."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from scheduler_worker.state.columns.changes import View
from scheduler_worker.state.columns.table import Rows
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.spares.pool import untyped
from scheduler_worker.state.spares.spare import Spare, spare_of


class Preview(View[HostState]):
    """Node `i` of `fleet` is a copy of the real node in row `rows[i]`."""

    on = Change.USAGE

    def __init__(self, real: Fleet, host_type: str) -> None:
        self.fleet = Fleet(real.settings)
        self.rows: Rows = np.zeros(0, np.intp)
        self._real = real
        self._type = host_type

    @classmethod
    def of(cls, real: Fleet, host_type: str) -> Self:
        return real.view((cls, host_type), lambda: cls(real, host_type))

    def _update(self, items: Sequence[HostState], rows: Rows) -> None:
        real = self._real
        self.fleet.settings = real.settings
        outdated = np.flatnonzero(np.isin(self.rows, rows) | (self.rows >= len(real))).tolist()
        fresh = rows[untyped(real)[rows]].tolist()
        if not (outdated or fresh):
            return

        copied = self.rows.tolist()
        # The fleet moves its last node into the gap, so `copied` must do the same.
        for index in reversed(outdated):
            self.fleet.remove(self.fleet.nodes[index])
            copied[index] = copied[-1]
            copied.pop()
        for node in (real.nodes[row] for row in fresh):
            if (spare := spare_of(node)) and self._type in spare.profiles:
                self._copy(node, spare.converted(self._type))
                copied.append(node.row)
        self.rows = np.array(copied, np.intp)

    def _copy(self, node: HostState, spare: Spare) -> None:
        copy = self.fleet.add(spare.report_as(self._type))
        copy.spare = spare
        copy.look_up_aggregates(self._real.aggregates.listing)
        copy.reported_at, copy.failed_at = node.reported_at, node.failed_at
        self.fleet.write(copy, Change.FACTS)
