"""Balance the load over all the hosts, or consolidate it onto few."""

import math
from collections.abc import Callable

import numpy as np

from scheduler_worker.planning.moves import balancing, consolidating, facts
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan, in_waves
from scheduler_worker.planning.moves.pursuit import of_the_goal, pursue


def balance(mover: Mover) -> Plan:
    """Takes from the fullest host, until no host has a move that gains enough.

    The distance from the goal is the hosts' loads, the highest first. A move lowers one of them,
    and raises another to less than that was.
    """

    def distance() -> tuple[float, ...]:
        return tuple(np.sort(balancing.loads(mover.fleet)[mover.open].round(9))[::-1])

    def advance() -> None:
        balancing.sweep(mover, may_harm=False)
        while balancing.sweep(mover, may_harm=True):
            pass

    left = _unknowns(mover)
    pursue(mover, advance, distance)
    if _is_cut_short(mover, balancing.relieve_any):
        left.append("The load is still uneven. A higher --max-moves would help.")
    return Plan(in_waves(mover), of_the_goal(left))


def consolidate(mover: Mover) -> Plan:
    """The distance from the goal is the number of hosts in use. Every move helps to lower it."""

    def distance() -> tuple[float, ...]:
        return (consolidating.nodes_in_use(mover).sum(),)

    left = _unknowns(mover)
    pursue(mover, lambda: consolidating.pack(mover), distance)
    if _is_cut_short(mover, consolidating.empty_any):
        left.append("More hosts can be emptied. A higher --max-moves would help.")
    return Plan(in_waves(mover), of_the_goal(left))


def _unknowns(mover: Mover) -> list[str]:
    """These goals are about the nodes that are up. One that is stale may be."""
    nodes = (n for n in mover.fleet.nodes if mover.open[n.row] or mover.outages.get(n) == "stale")
    return facts.unknown_requests(mover, nodes)


def _is_cut_short(mover: Mover, step: Callable[[Mover], bool]) -> bool:
    """Whether there is a step that only the limit on moves has kept out of the plan."""
    if mover.max_moves == math.inf:
        return False
    with mover.trial():
        mover.max_moves = math.inf
        return step(mover)
