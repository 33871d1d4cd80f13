"""The goals that balance the load over all the hosts, or consolidate it onto few."""

import logging
import math
from collections.abc import Callable

import numpy as np

from scheduler_worker.planning.moves import balancing, consolidating, facts
from scheduler_worker.planning.moves.base import Distance, Goal
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan, in_waves
from scheduler_worker.planning.moves.pursuit import general_problems, pursue
from scheduler_worker.planning.moves.repacking import nodes_in_use

LOG = logging.getLogger(__name__)


def balance(mover: Mover) -> Plan:
    """Plans to move guests off the fullest hosts, until no move gains enough."""
    return _plan(_Balance(mover), balancing.level_any, "The load is still uneven.")


class _Balance(Goal):
    def advance(self) -> None:
        balancing.level_all(self.mover, allows_penalty=False)
        while balancing.level_all(self.mover, allows_penalty=True):
            pass

    def distance(self) -> Distance:
        """Returns the hosts' loads, the highest first.

        A move lowers its source's load, and raises its target's to less than the source had. So
        every move makes this tuple smaller.
        """
        loads = balancing.loads(self.mover.fleet)[self.mover.usable]
        return tuple(np.sort(loads.round(9))[::-1])


def consolidate(mover: Mover) -> Plan:
    """Plans to empty as many hosts as possible. Every move helps to empty one."""
    in_use = nodes_in_use(mover)
    # The operator may switch off the hosts that are emptied, so the reserve must not count on them.
    with mover.withholding(lambda: in_use & (mover.fleet.figures.num_instances == 0)):
        return _plan(_Consolidate(mover), consolidating.empty_any, "More hosts can be emptied.")


class _Consolidate(Goal):
    def advance(self) -> None:
        consolidating.pack(self.mover)

    def distance(self) -> Distance:
        return (nodes_in_use(self.mover).sum(),)


def _plan(goal: Goal, take_step: Callable[[Mover], bool], if_cut_short: str) -> Plan:
    """Pursues the goal among the hosts that it is about."""
    mover = goal.mover
    problems, mover.spares_reserve = _missing_facts(mover), True
    # A host that these goals made hot would only be relieved again.
    with mover.with_limits(
        usable=mover.usable & mover.scope, max_load=mover.fleet.settings.load.hot
    ):
        pursue(goal)
        if _is_cut_short(mover, take_step):
            problems.append(f"{if_cut_short} A higher --max-moves would help.")
    if mover.has_met_reserve:
        LOG.warning(
            "Some moves were left out, as they would take room that is kept for a failure, if only "
            "while they are under way."
        )
    return Plan(in_waves(mover), general_problems(problems))


def _missing_facts(mover: Mover) -> list[str]:
    """Says what is not known of the nodes that are up, or are stale and so may be up."""
    nodes = mover.nodes_in_scope
    may_be_up = (n for n in nodes if mover.usable[n.row] or mover.outages.get(n) == "stale")
    return facts.unknown_requests(mover, may_be_up)


def _is_cut_short(mover: Mover, take_step: Callable[[Mover], bool]) -> bool:
    """Tells whether the goal could take another step if there were no limit on moves."""
    if mover.max_moves == math.inf:
        return False
    with mover.trial(), mover.with_limits(max_moves=math.inf):
        return take_step(mover)
