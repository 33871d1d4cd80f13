"""Nova's first way to choose: deal the instances round the hosts that pass, with no weighing."""

import random

import numpy as np

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.catalogue import Catalogue
from scheduler_worker.engine.drivers.filter_driver import (
    SequentialDriver,
    load_filters_and_weighers,
)
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.ranking import Ranking
from scheduler_worker.model.decision import Decision
from scheduler_worker.plugin import HostState, Search


class BaseDriver(SequentialDriver):
    """Nova's BaseScheduler, which has filters but no weighers."""

    def __init__(self, catalogue: Catalogue, rng: random.Random) -> None:
        filters, _ = load_filters_and_weighers(catalogue)
        super().__init__(catalogue, filters, weighers=())
        self._groups_by_host: bool = catalogue.conf.spread_first

    def _choose(self, ranking: Ranking, search: Search) -> HostState:
        """Picks the next node by name after the last pick, wrapping round to the first."""
        fleet = search.fleet
        start = fleet.name_rank[search.picks[-1].row] + 1 if search.picks else 0
        turns = (fleet.name_rank[ranking.rows] - start) % len(fleet)
        return fleet.nodes[int(ranking.rows[np.argmin(turns)])]

    def _place(self, booking: Booking, chain: FilterChain, search: Search) -> Decision:
        decision = super()._place(booking, chain, search)
        if decision.refusal or search.earlier or not self._groups_by_host:
            return decision

        # Sorting by host gives instances other nodes, so their claims are made again.
        grouped = sorted(decision.selections, key=lambda selections: selections[0].node_key)
        booking.start_over()
        nodes = filter(None, (search.fleet.get(first.node_key) for first, *_ in grouped))
        self._claim(nodes, booking, chain, booking.search())
        return Decision(tuple(grouped), decision.steps, ranking=decision.ranking)
