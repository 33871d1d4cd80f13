"""Nova's first way to choose: deal the instances round the hosts that pass, with no weighing."""

import random

import numpy as np

from scheduler_worker.engine.catalogue import Catalogue
from scheduler_worker.engine.filter_driver import FilterDriver
from scheduler_worker.engine.funnel import Funnel
from scheduler_worker.engine.ranking import Ranking
from scheduler_worker.hosts.trial import Trial
from scheduler_worker.model.decision import Decision
from scheduler_worker.plugin import HostState, Search


class BaseDriver(FilterDriver):
    def __init__(self, catalogue: Catalogue, rng: random.Random) -> None:
        super().__init__(catalogue, rng)
        self.weighers = ()
        self._groups_by_host: bool = catalogue.conf.spread_first

    def _choose(self, ranking: Ranking, search: Search) -> HostState:
        """The next node by name after the last pick, going round."""
        fleet = search.fleet
        start = fleet.name_rank[search.picks[-1].row] + 1 if search.picks else 0
        turns = (fleet.name_rank[ranking.rows] - start) % len(fleet)
        return fleet.nodes[int(ranking.rows[np.argmin(turns)])]

    def _place(self, trial: Trial, funnel: Funnel, search: Search) -> Decision:
        decision = super()._place(trial, funnel, search)
        is_repeat = any(map(trial.earlier_node, trial.request.instance_uuids))
        if decision.refusal or is_repeat or not self._groups_by_host:
            return decision

        # The instances change places, so their claims are made again.
        grouped = sorted(decision.selections, key=lambda selections: selections[0].node_key)
        trial.start_over()
        nodes = filter(None, (search.fleet.get(first.node_key) for first, *_ in grouped))
        self._charge(nodes, trial, funnel, self.search(trial))
        return Decision(tuple(grouped), decision.steps)
