"""Of the nodes that pass every step, the ones that the next instance is to choose among."""

import numpy as np

from scheduler_worker.engine.blame import blame
from scheduler_worker.engine.funnel import Funnel
from scheduler_worker.filters.base import SteeringFilter
from scheduler_worker.model.decision import Step
from scheduler_worker.plugin import Search


class Shortlist:
    """Hears the filters that have a preference, such as for typed hosts over spares."""

    def __init__(self, funnel: Funnel) -> None:
        choosy = [
            step
            for step in funnel.steps
            if isinstance(step, SteeringFilter) and step.preference_rank is not None
        ]
        self.steps = sorted(choosy, key=lambda step: step.preference_rank or 0)

    def narrow(self, search: Search) -> list[Step]:
        """Cut `search.candidates` down, but never to none. Returns the counts."""
        counts = []
        for step in self.steps:
            with blame(step):
                preferred = search.candidates & step.preference(search)
            before, after = (int(np.count_nonzero(each)) for each in (search.candidates, preferred))
            if 0 < after < before:
                search.candidates = preferred
                counts.append(Step(step.name, before, after))
        return counts
