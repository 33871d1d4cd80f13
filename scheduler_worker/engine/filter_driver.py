"""Nova's way to choose: filter, weigh, pick and charge, one instance at a time."""

import random

from scheduler_worker.engine.catalogue import Catalogue
from scheduler_worker.engine.driver import Driver
from scheduler_worker.engine.funnel import Funnel, applicable
from scheduler_worker.engine.ranking import Ranking
from scheduler_worker.hosts.trial import Trial
from scheduler_worker.model.decision import Decision, Selection, Step
from scheduler_worker.plugin import HostState, Search


class FilterDriver(Driver):
    def __init__(self, catalogue: Catalogue, rng: random.Random) -> None:
        super().__init__(catalogue, rng)
        options = catalogue.conf.filter_scheduler
        self.filters = catalogue.filters(options.enabled_filters)
        self.weighers = catalogue.weighers(options.weight_classes)
        self._subset_size: int = options.host_subset_size
        self._shuffle_ties: bool = options.shuffle_best_same_weighed_hosts

    def _place(self, trial: Trial, funnel: Funnel, search: Search) -> Decision:
        first_try = self._place_in_turn(trial, funnel, search)
        decision, ruled_out = first_try, search.fleet.mask_of([])
        # A "together" rule ties the instances to the first pick, so another start may succeed.
        while decision.refusal and search.picks:
            start, picks = search.picks[0], search.picks
            trial.start_over()
            search = self.search(trial)
            funnel.narrow(search)
            search.picks = picks
            dead_ends = funnel.dead_ends(search)
            if dead_ends is None:
                break
            ruled_out |= dead_ends
            ruled_out[start.row] = True
            search = self.search(trial)
            search.candidates = ~ruled_out
            decision = self._place_in_turn(trial, funnel, search)
        return first_try if decision.refusal else decision

    def _place_in_turn(self, trial: Trial, funnel: Funnel, search: Search) -> Decision:
        request = trial.request
        weighers = applicable(self.weighers, request)
        chosen: list[Selection] = []
        first_counts: list[Step] = []
        for _ in request.instance_uuids:
            counts = funnel.narrow(search)
            if not search.candidates.any():
                if chosen:
                    filled = Step("earlier instances", first_counts[-1].after, counts[0].before)
                    counts = [*first_counts, filled, *counts]
                return Decision(steps=tuple(counts), refusal=funnel.refusal(counts, search))
            if not chosen:
                first_counts = counts
            ranking = Ranking(weighers, search)
            node = self._earlier_node(trial, search) or self._choose(ranking, search)
            chosen.append(self._pick(node, trial, funnel, search))

        runners_up = None
        if self._wants_alternates(funnel, search):
            if len(chosen) > 1:
                funnel.narrow(search)
                ranking = Ranking(weighers, search)
            runners_up = ranking
        return Decision(
            self._with_alternates(chosen, runners_up, funnel, search), tuple(first_counts)
        )

    @staticmethod
    def _earlier_node(trial: Trial, search: Search) -> HostState | None:
        """A call that is sent twice gets the same answer, if that is still a good one."""
        node = trial.earlier_node(search.instance_uuid)
        return node if node and search.candidates[node.row] else None

    def _choose(self, ranking: Ranking, search: Search) -> HostState:
        if self._shuffle_ties and len(tied := ranking.tied_for_first()) >= self._subset_size:
            return search.fleet.nodes[int(tied[self._rng.randrange(len(tied))])]
        best = ranking.best(self._subset_size)
        return best[0] if len(best) == 1 else self._rng.choice(best)
